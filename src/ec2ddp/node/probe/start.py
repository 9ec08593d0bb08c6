"""What the probe sets up in every Python process of a job."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would load enum in every process.
import faulthandler
import os
import sys

from . import hooks
from .rank import probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def start(folder: str) -> None:
    os.environ["EC2DDP_LAUNCHER_PYTHON"] = sys.executable
    if os.environ.pop("EC2DDP_IS_LAUNCHER", None):
        _leave_signals_to_ranks()
    # A process without this ignores SIGURG, so asking it does no harm. Only the signalled thread is shown,
    # because reading the stack of one that runs on can crash it.
    faulthandler.register(_signal.SIGURG, os.open(f"{folder}/stacks", os.O_WRONLY | os.O_APPEND), False)
    probe.begin(folder)
    sys.meta_path.insert(0, hooks.Finder())
    os.register_at_fork(after_in_child=probe.forget)
    sys.addaudithook(hooks.audit)


def _leave_signals_to_ranks() -> None:
    """Make a scheduler's launcher ignore signals, and keep its ranks in the session that PBS knows."""
    import signal
    import subprocess

    ignored = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    handle, launch = signal.signal, subprocess.Popen.__init__
    for number in ignored:
        handle(number, lambda *_: None)

    def unless_ignored(number: int, handler: Any) -> Any:
        return signal.getsignal(number) if number in ignored else handle(number, handler)

    def in_session(self: Any, *args: Any, start_new_session: bool = False, **options: Any) -> None:
        launch(self, *args, **dict(options, preexec_fn=os.setpgrp) if start_new_session else options)

    signal.signal = unless_ignored  # type: ignore[assignment]
    subprocess.Popen.__init__ = in_session  # type: ignore[method-assign]
