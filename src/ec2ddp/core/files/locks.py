"""File locks. The kernel frees one when its holder dies, so a held lock also proves a live process."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from typing import IO, Callable


def acquire(path: str, wait_s: float, on_wait: Callable[[], object] | None = None) -> IO[str] | None:
    """The locked file, which holds the lock until it is closed, or None if time ran out."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    file = open(path, "a")  # noqa: SIM115
    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                return None
            if on_wait:
                on_wait()
            on_wait = None
            time.sleep(0.05)


def sign(lock: IO[str]) -> None:
    """Write this host's name in a lock, which a shared disk may show to no other host."""
    lock.truncate(0)
    print(os.uname().nodename, end="", file=lock, flush=True)


def is_held_elsewhere(path: str) -> bool:
    """Whether another host has signed the lock. That holds until someone deletes it."""
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return file.read() not in ("", os.uname().nodename)
    return False


def is_held(path: str) -> bool:
    try:
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return is_held_elsewhere(path)


def when_released(path: str) -> threading.Event:
    released = threading.Event()

    def wait() -> None:
        with contextlib.suppress(FileNotFoundError), open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
        released.set()

    threading.Thread(target=wait, daemon=True).start()
    return released
