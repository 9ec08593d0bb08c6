"""What a run has produced on one node."""

from __future__ import annotations

import os
from typing import NamedTuple

from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import copy_files, require_space
from ec2ddp.core.files.documents import read_listing
from ec2ddp.core.files.listing import Listing, changed, list_files, list_path, total_size
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.plan import PLAN
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.node.machine.scratch import MOUNT
from ec2ddp.node.runs import format1, records
from ec2ddp.node.runs.workspace import given, named_from_work
from ec2ddp.node.saves import outside
from ec2ddp.node.saves.manifests import read_saves
from ec2ddp.node.saves.places import ASIDE, SET_ASIDE, fetched_name, is_within, name_of_setting, path_of
from ec2ddp.node.saves.scanning import FOLDER, walk


class Part(NamedTuple):
    """A folder to fetch from, and where in a fetched copy its files go."""

    folder: str
    listing: Listing
    to: str


def list_outputs(caller: Caller, run: str, as_they_are: bool = False) -> list[Part] | None:
    """List a run's outputs here. While it goes on, its checkpoint is left out unless `as_they_are`."""
    paths = caller.root.run(run)
    return _parts(paths, as_they_are or not locks.is_held(paths.lock)) if os.path.exists(paths.plan) else None


def checkpoint_place(checkpoint: str) -> str:
    """The folder of a node's fetched outputs that holds the checkpoint."""
    name = name_of_setting(checkpoint)
    return os.path.dirname(fetched_name(name, name))


def _parts(paths: RunPaths, is_over: bool) -> list[Part]:
    plan = PLAN.read_cache(paths.plan)
    checkpoint = name_of_setting(plan.job.checkpoint_path) if plan and plan.job.checkpoint_path else ""
    listing: Listing = {}
    live = path_of(paths, checkpoint)
    now = outside.place_of(paths, live) if checkpoint.startswith("/") else live
    if not (plan and plan.uses_head_folder):
        walk(paths.work, "", listing)
        listing.update(written_through_links(paths))
        if checkpoint.startswith("/"):
            walk(now, checkpoint + now[len(live) :], listing)
    for folder in SET_ASIDE:
        walk(path_of(paths, ASIDE + folder), ASIDE + folder, listing)
    for save in read_saves(LocalFolder(paths.root.path), paths.id)[:1]:
        for file in save.files:
            is_elsewhere = file.name.startswith("/") and not is_within(file.name, checkpoint)
            if plan and file.writer == plan.node_rank and is_elsewhere and file.entry != FOLDER:
                walk(path_of(paths, file.name), file.name, listing)
    checkpoint += now[len(live) :]
    by_folder: dict[tuple[str, str], Listing] = {(paths.work, ""): {}}
    for name, entry in changed(listing, given(paths)).items():
        if entry != FOLDER and (is_over or not is_within(name, checkpoint)):
            is_outside, to = name.startswith(("/", ASIDE)), os.path.dirname(fetched_name(name, checkpoint))
            folder, base = os.path.split(path_of(paths, name)) if is_outside else (paths.work, name)
            by_folder.setdefault((folder, to * is_outside), {})[base] = entry
    by_folder[paths.rescued, ""] = {n: e for n, e in list_files(paths.rescued).items() if n not in listing}
    if checkpoint and not is_over:
        folder, spare = format1.kept_checkpoint(paths)
        by_folder[folder, os.path.dirname(fetched_name(checkpoint, checkpoint))] = spare
    return [Part(folder, found, to) for (folder, to), found in by_folder.items()]


def rescue(paths: RunPaths) -> None:
    """Copy to the durable disk what the run has written into data that lies on the NVMe disks."""
    written_there = written_through_links(paths)
    at_risk = {
        n: e for n, e in written_there.items() if os.path.realpath(f"{paths.work}/{n}").startswith(MOUNT)
    }
    if wanted := changed(at_risk, list_files(paths.rescued)):
        require_space(paths.folder, total_size(wanted))
        copy_files(paths.work, wanted, paths.rescued)


def written_through_links(paths: RunPaths) -> Listing:
    """What changed in shared, linked folders while this run went on."""
    state, found = records.read_state(paths), {}
    start_ns, end_ns = (int((state.get(key) or 1e11) * 1e9) for key in ("linked", "ended"))
    for name in read_listing(paths.inputs):
        if os.path.islink(path := os.path.join(paths.work, name)):
            inside = {n: e for n, e in list_path(path).items() if start_ns < e.modified_ns <= end_ns}
            found.update(named_from_work(paths, os.path.dirname(path), inside))
    return found
