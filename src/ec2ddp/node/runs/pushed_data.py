"""Which data has been pushed to a node, for all of its runs."""

from __future__ import annotations

import os
from typing import Any, Dict

from ec2ddp.core.files.documents import read_json, write_json
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller


def read_index(root: Root) -> dict[str, str | None]:
    """Each destination. One with a URL was not pushed, but downloaded by an earlier release."""
    return read_json(root.data_index, Dict[str, Any], "Delete it, and push the data again.") or {}


def note_pushed(caller: Caller, pushed: list[str]) -> dict[str, str | None]:
    index = {**read_index(caller.root), **dict.fromkeys(pushed)}
    if pushed:
        write_json(caller.root.data_index, index)
    return index


def forget_downloads(caller: Caller, destination: str) -> None:
    """Forget downloads that overlap a destination. They may lie on NVMe disks, which a stop wipes."""
    root = caller.root
    wanted, index = root.data_path(destination), read_index(root)
    for name, path in [(name, root.data_path(name)) for name, url in index.items() if url]:
        if os.path.commonpath([path, wanted]) in (path, wanted) and os.path.islink(path):
            os.unlink(path)
            del index[name]
            write_json(root.data_index, index)
