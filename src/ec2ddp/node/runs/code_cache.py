"""A project's latest deploy, and a ready copy of a large one, which the next run takes as its own."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys

from ec2ddp.core import entry
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import copy_files, copy_tree, remove_files
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.files.listing import PARTIAL, Listing, changed, list_files, total_size
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.errors import NodeError

# The next copy must never be what fills the disk.
MAX_SHARE_OF_FREE_SPACE = 0.05


def code_version(caller: Caller, project: str) -> str | None:
    return read_cache(caller.root.code_version(project), str)


def set_code_version(caller: Caller, project: str, version: str | None, remove: list[str]) -> None:
    """Label the deployed tree. None marks it as changing, so a cut deploy is not trusted."""
    write_json(caller.root.code_version(project), version)
    os.makedirs(caller.root.code(project), exist_ok=True)  # A project may have no files.
    remove_files(caller.root.code(project), remove)


def forget_code(caller: Caller, project: str) -> None:
    write_json(caller.root.code_version(project), None)
    shutil.rmtree(caller.root.code(project), ignore_errors=True)


def make_next_copy(caller: Caller, project: str) -> None:
    entry.in_background("runs.code_cache", caller.root.path, project)


def claim(root: Root, project: str, listing: Listing, destination: str) -> bool:
    """Turn the ready copy into the project as `listing` describes it. False if there is none to use."""
    try:
        os.rename(root.next_copy(project), destination)
        present = list_files(destination)
        remove_files(destination, present.keys() - listing.keys())
        copy_files(root.code(project), changed(listing, present), destination)
    except OSError:
        return False
    return True


def make(root: Root, project: str) -> None:
    """Make the ready copy. A deploy meanwhile is harmless, for `claim` compares every file."""
    code, ready = root.code(project), root.next_copy(project)
    if not (lock := locks.acquire(f"{ready}.lock", 0)):
        return
    with lock:
        room = MAX_SHARE_OF_FREE_SPACE * shutil.disk_usage(code).free
        if os.path.exists(ready) or total_size(list_files(code)) > room:
            return
        draft = ready + PARTIAL
        with contextlib.suppress(NodeError):
            copy_tree(code, draft)
            os.rename(draft, ready)
        shutil.rmtree(draft, ignore_errors=True)


def main() -> None:
    make(Root(sys.argv[1]), sys.argv[2])
