"""What a run has produced, and how much of it has been fetched."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import copy_files, require_space
from ec2ddp.core.files.documents import read_listing, write_json
from ec2ddp.core.files.listing import Listing, changed, list_files, list_path, total_size
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.plan import PLAN
from ec2ddp.node.machine.scratch import MOUNT
from ec2ddp.node.runs import format1, records
from ec2ddp.node.runs.workspace import named_from_work, own_part, without_checkpoint, written


class Part(NamedTuple):
    """A folder to fetch from, and where in a fetched copy its files go."""

    folder: str
    listing: Listing
    to: str
    unfetched: Listing


def list_outputs(caller: Caller, run: str) -> list[Part] | None:
    """List a run's outputs here, if any. While it goes on, its checkpoint is left out."""
    paths = caller.root.run(run)
    if not os.path.exists(paths.plan):
        return None
    return with_unfetched(output_parts(paths, not locks.is_held(paths.lock)), read_listing(paths.fetched))


def with_unfetched(parts: list[Part], fetched: Listing) -> list[Part]:
    def unfetched(part: Part) -> Listing:
        return {n: e for n, e in part.listing.items() if fetched.get(os.path.join(part.to, n)) != e}

    return [part._replace(unfetched=unfetched(part)) for part in parts]


def mark_fetched(caller: Caller, run: str, listing: Listing) -> None:
    path = caller.root.run(run).fetched
    with contextlib.suppress(OSError):  # On a full disk, `down` will only warn without need.
        write_json(path, {**read_listing(path), **listing})


def checkpoint_place(checkpoint: str) -> str:
    """The folder of a node's fetched outputs that holds the checkpoint."""
    return (
        "checkpoint" if checkpoint.startswith(("/", "~")) else os.path.dirname(os.path.normpath(checkpoint))
    )


def output_parts(paths: RunPaths, with_checkpoint: bool, through_links: bool = True) -> list[Part]:
    plan = PLAN.read_cache(paths.plan)
    if plan and plan.uses_head_folder:
        return [Part(paths.work, {}, "", {})]
    checkpoint = plan.job.checkpoint_path if plan else None
    in_work = {**written(paths), **(_written_through_links(paths) if through_links else {})}
    listing = in_work if with_checkpoint else without_checkpoint(paths, in_work, checkpoint)
    parts = [Part(paths.work, listing, "", {})]
    if through_links and (rescued := list_files(paths.rescued)):
        parts.append(Part(paths.rescued, {n: e for n, e in rescued.items() if n not in in_work}, "", {}))
    if not checkpoint:
        return parts
    live, to = paths.checkpoint(checkpoint), checkpoint_place(checkpoint)
    if not with_checkpoint:
        folder, saved = format1.kept_checkpoint(paths)
    else:
        folder, saved = os.path.dirname(live), {} if live.startswith(paths.work + "/") else list_path(live)
    aside = [
        Part(place, list_files(place), f"{os.path.basename(place)}-checkpoint", {})
        for place in (paths.incomplete, paths.replaced)
    ]
    return [*parts, Part(folder, own_part(paths, os.path.dirname(live), saved), to, {}), *aside]


def rescue(paths: RunPaths) -> None:
    """Copy to the durable disk what the run has written into data that lies on the NVMe disks."""
    written_there = _written_through_links(paths)
    at_risk = {
        n: e for n, e in written_there.items() if os.path.realpath(f"{paths.work}/{n}").startswith(MOUNT)
    }
    if wanted := changed(at_risk, list_files(paths.rescued)):
        require_space(paths.folder, total_size(wanted))
        copy_files(paths.work, wanted, paths.rescued)


def _written_through_links(paths: RunPaths) -> Listing:
    """What changed in shared, linked folders while this run went on."""
    state, found = records.read_state(paths), {}
    start_ns, end_ns = (int((state.get(key) or 1e11) * 1e9) for key in ("linked", "ended"))
    for name in read_listing(paths.inputs):
        if os.path.islink(path := os.path.join(paths.work, name)):
            inside = named_from_work(paths, os.path.dirname(path), list_path(path))
            found.update(
                {inner: entry for inner, entry in inside.items() if start_ns < entry.modified_ns <= end_ns}
            )
    return found
