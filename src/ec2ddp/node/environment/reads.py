"""Sees which of a project's files a command reads, by asking the kernel and not by parsing the command."""

from __future__ import annotations

import contextlib
import os
import select
import struct
import sys
import threading
from typing import Collection, Iterator

# Stands for every file, where the kernel could not keep count.
EVERYTHING = "*/"
_IN_OPEN, _IN_Q_OVERFLOW, _IN_ISDIR = 0x20, 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")


def noting_reads(top: str, names: Collection[str], read: set[str]) -> contextlib.AbstractContextManager[None]:
    """Within a `with`, add to `read` what is opened below `top`. A folder's name ends in a slash."""
    return (by_inotify if sys.platform == "linux" else by_access_times)(top, names, read)


@contextlib.contextmanager
def by_inotify(top: str, names: Collection[str], read: set[str]) -> Iterator[None]:
    """Linux's disks are often mounted so that they keep no access times."""
    import ctypes

    libc, is_over = ctypes.CDLL(None), threading.Event()
    events = libc.inotify_init1(os.O_CLOEXEC)
    folders = {
        libc.inotify_add_watch(events, os.fsencode(f"{top}/{name}"), _IN_OPEN): name
        for name in ("", *names)
        if name[-1:] in "/" and os.path.isdir(f"{top}/{name}")
    }

    def gather() -> None:
        while -1 not in folders:
            is_last = is_over.is_set()
            if not select.select([events], [], [], 0 if is_last else 0.02)[0]:
                if is_last:
                    return
                continue
            data, at = os.read(events, 1 << 20), 0
            while at < len(data):
                watch, kind, _, size = _EVENT.unpack_from(data, at)
                at += _EVENT.size + size
                name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
                if kind & _IN_Q_OVERFLOW:
                    read.add(EVERYTHING)
                elif name:
                    read.add(folders[watch] + name + ("/" if kind & _IN_ISDIR else ""))
        read.add(EVERYTHING)

    (gatherer := threading.Thread(target=gather, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        gatherer.join()
        with contextlib.suppress(OSError):
            os.close(events)


@contextlib.contextmanager
def by_access_times(top: str, names: Collection[str], read: set[str]) -> Iterator[None]:
    for name in names:
        with contextlib.suppress(OSError):
            os.utime(f"{top}/{name}", ns=(0, os.stat(f"{top}/{name}").st_mtime_ns))
    yield
    read.update(
        name for name in names if not os.path.exists(f"{top}/{name}") or os.stat(f"{top}/{name}").st_atime
    )
