"""A view is a tree of data laid out as files. One run has it at a time, and the next takes it over."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import shutil
import stat
from typing import Dict

from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import discard, inside, require_space, stamp
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.files.listing import PARTIAL, Listing, checksum, list_within
from ec2ddp.core.files.trees import UNTOUCHED_NS, Content, Tree
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store.protocol import POOL
from ec2ddp.errors import DamagedError, NodeError
from ec2ddp.node.runs.pushed_data import read_index

# This much of a view is copies, the smallest files first, and the rest is hard links into the pool. So what
# a job rewrites in place is nearly always its own, and a large data set takes its room once.
COPIED_BYTES = 256 << 20


def claim(home: str, paths: RunPaths, plan: Plan, destination: str, key: str, tree: Tree) -> str:
    """Give the run a view of a tree that the pool in `home` has. Returns the folder that holds it."""
    parent = f"{home}/views/{key}-{hashlib.sha256(os.fsencode(destination)).hexdigest()[:8]}"
    view, is_ready = f"{parent}/{paths.id}.{plan.part}", False
    for lock in [] if os.path.exists(view) else glob.glob(f"{glob.escape(parent)}/*.lock"):
        if not (is_ready or locks.is_held(os.path.realpath(lock))):
            os.unlink(lock)  # One that its run has written to stays with that run, whose outputs it holds.
            other = lock[: -len(".lock")]
            present = list_within(f"{other}/{destination}")
            if (
                is_ready := os.path.isdir(other)
                and present.keys() == tree.keys()
                and not _stale(present, tree)
            ):
                os.rename(other, view)
    if not is_ready:
        _lay_out(home, tree, f"{view}/{destination}")
    discard(f"{view}.lock")
    os.symlink(paths.lock, f"{view}.lock")
    return view


def place(home: str, paths: RunPaths, destination: str, key: str, tree: Tree) -> None:
    """Lay a tree out at an absolute path, in place of what an earlier run had there."""
    path = os.path.expanduser(destination)
    record = f"{paths.root.common}/views/{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.json"
    users = {
        lock: one for lock, one in (read_cache(record, Dict[str, str]) or {}).items() if locks.is_held(lock)
    }
    if other := next((lock for lock, one in users.items() if one != key and lock != paths.lock), None):
        raise NodeError(
            f"run {os.path.basename(other)[: -len('.lock')]} has other data at {destination} just now. "
            "Queue this run with --enqueue, or give the data a relative path."
        )
    write_json(record, {**users, paths.lock: key})
    is_pushed = destination in read_index(paths.root)
    untouched = [n for n, entry in list_within(path).items() if entry.modified_ns == UNTOUCHED_NS]
    before = read_cache(f"{record}.files", Dict[str, str]) or {}
    outdated = [
        name for name in untouched if name in before and (name not in tree or tree[name].blob != before[name])
    ]
    discard(*(_path(path, name) for name in outdated))
    wanted = dict(tree)
    for name, entry in list_within(path).items():
        is_ours = name in before or is_pushed or entry.modified_ns == UNTOUCHED_NS
        if name in tree and not (name in before and entry.modified_ns == UNTOUCHED_NS):
            if checksum(_path(path, name)) == tree[name].blob:
                del wanted[name]
            elif is_ours:
                discard(_path(path, name))
            else:
                raise NodeError(
                    f"{_path(path, name)} is not what --data has, nor ec2ddp's to replace. Move it."
                )
    write_json(f"{record}.files", {n: f.blob for n, f in tree.items() if n in wanted or n in before})
    _lay_out(home, wanted, path)


def _path(top: str, name: str) -> str:
    return inside(top, name) if name else top


def _stale(present: Listing, tree: Tree) -> list[str]:
    return [name for name, file in tree.items() if present.get(name, ())[:2] != file[:2]]


def _lay_out(home: str, tree: Tree, top: str) -> None:
    """Write the files that are missing or have been changed. What else is there stays."""
    stale, allowance = set(_stale(list_within(top), tree)), COPIED_BYTES
    require_space(top, min(COPIED_BYTES, sum(tree[name].size for name in stale)))
    for folder in {os.path.dirname(_path(top, name)) for name in stale} if tree else [top]:
        os.makedirs(folder, exist_ok=True)
    for name, file in sorted(tree.items(), key=lambda pair: pair[1].size) if stale else ():
        allowance -= file.size
        if name in stale:
            _write(f"{home}/{POOL}/{file.blob}", file, _path(top, name), is_copied=allowance >= 0)


def _write(blob: str, file: Content, path: str, is_copied: bool) -> None:
    # Local nodes may be writing one absolute path together.
    draft = f"{os.path.dirname(path)}/.{os.getpid()}{PARTIAL}"
    discard(draft)
    if file.link:
        os.symlink(file.link, draft)
    elif not os.path.exists(blob) or (len(file.blob) == 64 and os.stat(blob).st_mtime_ns != UNTOUCHED_NS):
        raise DamagedError(f"this node's copy of {path} is gone, or a job has written to it.")
    else:
        with contextlib.suppress(OSError):
            if not (is_copied or file.mode & stat.S_IXUSR):
                os.link(blob, draft)
        if not os.path.exists(draft):
            shutil.copyfile(blob, draft)
    stamp(draft, file.entry)
    os.replace(draft, path)
