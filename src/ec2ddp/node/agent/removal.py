"""Deletes runs from a host or a store. A run's record goes last, so one that is half gone is still listed."""

from __future__ import annotations

import glob
import os
import shutil

from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import discard, move_file
from ec2ddp.core.files.listing import list_files
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.store import pool
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import Store, copy_key, saves_key
from ec2ddp.errors import NodeError
from ec2ddp.node.machine import scratch
from ec2ddp.node.saves.run_index import CLAIMS

_RECORDS = ("plan.json", "state.json")


def remove_stored(store: Store, run: RunInfo) -> None:
    copies = [copy_key(f"node{rank}", run.id) for rank in reversed(range(max(2, run.nodes)))]
    for folder in (saves_key(run.id), f"{CLAIMS}/{run.id}", *copies):
        names = store.listing(folder)
        store.remove(folder, sorted((n for n in names if n not in _RECORDS), key=lambda name: "/" in name))
        parent, base = os.path.split(folder)  # From above, so that a disk loses the folder too.
        store.remove(parent, [f"{base}/{name}" for name in (*_RECORDS, "-")] if names else [])


def remove_runs(caller: Caller, runs: list[RunInfo]) -> None:
    root = caller.root
    for run in runs:
        paths = root.run(run.id)
        if locks.is_held(paths.lock):
            raise NodeError(f"run {run.id} is going. Stop it first.")
        for home in _homes(root):
            for view in glob.glob(f"{glob.escape(home)}/views/*/{glob.escape(run.id)}.*"):
                delete_folder(view)
        for entry in list(os.scandir(paths.folder)) if os.path.isdir(paths.folder) else ():
            if entry.name not in _RECORDS:
                delete_folder(entry.path)
        delete_folder(os.path.realpath(paths.blobs) if os.path.islink(paths.blobs) else paths.blobs)
        delete_folder(paths.saves)
        remove_stored(LocalFolder(root.path), run)
        discard(*glob.glob(f"{glob.escape(root.queue)}/ended/*-{glob.escape(run.id)}.json"))
        delete_folder(paths.folder)


def hand_on(caller: Caller, run: RunInfo, user: str) -> None:
    """Remove a run that has only prepared for others, and give them its pins."""
    uses = f"{caller.root.common}/{pool.USES}"
    for key in list_files(f"{uses}/{run.id}"):
        move_file(f"{uses}/{run.id}/{key}", f"{uses}/{user}/{key}")
    delete_folder(f"{uses}/{run.id}")
    remove_runs(caller, [run])


def sweep_pools(caller: Caller, removed: list[str], kept: list[str], keeps_unpinned: bool) -> None:
    """Delete the code and data on this host that no run has a use for any more."""
    discard(*map(caller.root.variables, removed))
    for home in _homes(caller.root):
        pool.sweep(LocalFolder(home), set(removed), set(kept).__contains__, keeps_unpinned)


def _homes(root: Root) -> list[str]:
    return list(filter(os.path.isdir, [root.common, scratch.folder_of(root) or ""]))


def delete_folder(path: str) -> None:
    """Delete a file or a folder, even if a job has made parts of it read-only. No link is followed."""
    if os.path.islink(path) or not os.path.isdir(path):
        return discard(path)
    for folder, inner, _ in os.walk(path):
        for one in (f"{folder}/{name}" for name in inner):
            if not (os.path.islink(one) or os.access(one, os.R_OK | os.W_OK | os.X_OK)):
                os.chmod(one, 0o700)
    return shutil.rmtree(path)
