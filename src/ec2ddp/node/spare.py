"""A copy of a large project that is made ahead of time, so that the next run need not wait for its own."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys

from . import files, locks
from .paths import Root
from .wire import NodeError

# A spare must never be what fills the disk.
MAX_SHARE_OF_FREE_SPACE = 0.05


def claim(root: Root, project: str, listing: files.Listing, destination: str) -> bool:
    """Turn the spare into a copy of the project as `listing` describes it. False if there is none to use."""
    try:
        os.rename(root.spare(project), destination)
        present = files.list_files(destination)
        files.remove_files(destination, present.keys() - listing.keys())
        files.copy_files(root.code(project), files.changed(listing, present), destination)
    except OSError:
        return False
    return True


def make(root: Root, project: str) -> None:
    """A deploy may change the project meanwhile. That is harmless, because `claim` compares every file."""
    code, spare = root.code(project), root.spare(project)
    if not (lock := locks.acquire(f"{spare}.lock", 0)):
        return
    with lock:
        room = MAX_SHARE_OF_FREE_SPACE * shutil.disk_usage(code).free
        if os.path.exists(spare) or files.total_size(files.list_files(code)) > room:
            return
        draft = spare + files.PARTIAL
        with contextlib.suppress(NodeError):
            files.copy_tree(code, draft)
            os.rename(draft, spare)
        shutil.rmtree(draft, ignore_errors=True)


def main() -> None:
    make(Root(sys.argv[1]), sys.argv[2])
