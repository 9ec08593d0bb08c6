"""Telling the user when a run on nodes with EFA does not use it."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Callable, Iterator

from ec2ddp.core import parallel
from ec2ddp.core.files.copying import discard
from ec2ddp.core.paths import RunPaths
from ec2ddp.node.machine import efa
from ec2ddp.node.runs import records

LOOK_EVERY_S = 2


@contextlib.contextmanager
def watching(paths: RunPaths, note: Callable[[str], None]) -> Iterator[None]:
    """Note which network NCCL chooses during one launch, from its own files or the run's log."""
    discard(*efa.logs(paths.hooks))
    start, over = os.path.getsize(paths.log), threading.Event()

    def watch() -> None:
        is_last = False
        while not is_last:
            is_last = over.wait(LOOK_EVERY_S)
            found = {efa.chosen_network(paths.log, start), *map(efa.chosen_network, efa.logs(paths.hooks))}
            if found - {None}:
                records.update_state(paths, network="sockets" if "sockets" in found else "efa")
                return note(f"warning: {efa.FALLBACK}" if "sockets" in found else "NCCL uses EFA")
        return None

    watcher = parallel.background(watch)
    try:
        yield
    finally:
        over.set()
        watcher.exception()
