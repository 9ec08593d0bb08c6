"""A project's latest deploy, and a ready copy of a large one, which the next run takes as its own."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys

from ec2ddp.core import entry
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import copy_files, copy_tree, remove_files
from ec2ddp.core.files.documents import read_cache, write_json, write_text
from ec2ddp.core.files.listing import PARTIAL, Listing, changed, is_same, list_files, total_size
from ec2ddp.core.files.trees import Tree
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.store.pool import dump_tree, parse_tree
from ec2ddp.errors import DamagedError, NodeError

# The next copy must never be what fills the disk.
MAX_SHARE_OF_FREE_SPACE = 0.05


def code_version(caller: Caller, project: str) -> str | None:
    return read_cache(caller.root.code_version(project), str)


def deployed_tree(root: Root, project: str) -> Tree:
    with contextlib.suppress(FileNotFoundError, DamagedError), open(root.code_tree(project)) as file:
        return parse_tree(file.read(), file.name)
    return {}


def list_deployed(caller: Caller, project: str) -> Tree:
    """The deployed files whose contents are known. Any others are deleted."""
    tree, present = deployed_tree(caller.root, project), list_files(caller.root.code(project))
    known = {name: file for name, file in tree.items() if is_same(present.get(name), file.entry)}
    remove_files(caller.root.code(project), present.keys() - known.keys())
    write_text(caller.root.code_tree(project), dump_tree(known))
    return known


def begin_deploy(caller: Caller, project: str, removed: list[str], coming: Tree) -> None:
    """Delete the files that are gone or about to change, and list what is to come in their place."""
    root, gone = caller.root, set(removed)
    write_json(root.code_version(project), None)  # So that a deploy which is cut off is not trusted.
    os.makedirs(root.code(project), exist_ok=True)  # A project may have no files.
    remove_files(
        root.code(project),
        [*removed, *(name for name in coming if os.path.lexists(f"{root.code(project)}/{name}"))],
    )
    tree = {name: file for name, file in deployed_tree(root, project).items() if name not in gone}
    if any(name in tree and tree[name].entry == file.entry for name, file in coming.items()):
        shutil.rmtree(root.next_copy(project), ignore_errors=True)  # `claim` would not notice the change.
    write_text(root.code_tree(project), dump_tree({**tree, **coming}))


def end_deploy(caller: Caller, project: str, version: str) -> None:
    write_json(caller.root.code_version(project), version)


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
