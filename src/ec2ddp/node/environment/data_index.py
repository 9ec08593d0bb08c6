"""Which data a node holds for its runs."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import Any, Dict

from ec2ddp.core.files.copying import require_space
from ec2ddp.core.files.documents import read_json, write_json
from ec2ddp.core.files.listing import PARTIAL, list_path, total_size
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.node.machine import scratch

# Before the URL of a folder that is there, but holds only what was pushed into it since a stop.
WIPED = "wiped:"


def read_index(root: Root) -> dict[str, str | None]:
    """Each destination, and the URL that it came from, or None if it was pushed."""
    return read_json(root.data_index, Dict[str, Any], "Delete it, and push the data again.") or {}


def note_pushed(caller: Caller, pushed: list[str]) -> dict[str, str | None]:
    index = {**read_index(caller.root), **dict.fromkeys(pushed)}
    if pushed:
        write_json(caller.root.data_index, index)
    return index


def make_durable(caller: Caller, destination: str) -> None:
    """Move a destination off the NVMe disks, since pushed data has no source to return from."""
    root = caller.root
    wanted, fast = root.data_path(destination), scratch.folder_of(root)
    for name, url in read_index(root).items() if fast else ():
        path = root.data_path(name)
        overlaps = os.path.commonpath([path, wanted]) in (path, wanted)
        if not (overlaps and os.path.islink(path) and (real := os.readlink(path)).startswith(scratch.MOUNT)):
            continue
        if os.path.exists(real):
            require_space(root.data, total_size(list_path(real)))
            shutil.move(real, path + PARTIAL)
        elif wanted.startswith(f"{path}/"):
            write_json(root.data_index, {**read_index(root), name: f"{WIPED}{url}"})
        os.unlink(path)
        with contextlib.suppress(FileNotFoundError):
            os.rename(path + PARTIAL, path)
