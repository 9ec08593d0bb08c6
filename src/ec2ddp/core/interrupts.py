"""Signal handlers that run when the signal comes.

Python runs a handler in the main thread, but the kernel may give the signal to any other. The main thread
then sleeps on, and the handler waits with it, perhaps until the run ends.
"""

from __future__ import annotations

import functools
import os
import signal
import threading
import time
from typing import Any, Callable, Iterable

# It does nothing by default, and nobody else here has a use for it.
NUDGE = signal.SIGURG
NUDGE_EVERY_S = 0.05


class _Waker:
    def __init__(self) -> None:
        self._is_awake = True
        self._main = threading.get_ident()
        self._arrivals, writing = os.pipe()
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        signal.signal(NUDGE, self._wake)
        threading.Thread(target=self._listen, daemon=True).start()

    def _wake(self, number: int, frame: object) -> None:
        self._is_awake = True

    def _listen(self) -> None:
        while numbers := set(os.read(self._arrivals, 256)):
            self._is_awake = numbers == {NUDGE}
            while not self._is_awake:  # One that comes just before the main thread blocks is missed too.
                signal.pthread_kill(self._main, NUDGE)
                time.sleep(NUDGE_EVERY_S)


_start_waker = functools.lru_cache(maxsize=None)(_Waker)


def handle(numbers: Iterable[int], handler: Callable[[int, Any], object]) -> None:
    """Set a handler for some signals. Like `signal.signal`, it needs the main thread."""
    _start_waker()
    for number in numbers:
        signal.signal(number, handler)
