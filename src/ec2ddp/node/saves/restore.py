"""Puts a checkpoint in place before an attempt. What the job wrote and no save holds is set aside."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from typing import Callable

from ec2ddp.core.files.copying import copy_files, inside, move_file, remove_files, require_space, room_in
from ec2ddp.core.files.documents import read_listing, write_json
from ec2ddp.core.files.listing import Listing, list_path, signature, total_size
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.runs import format1, workspace
from ec2ddp.node.saves import blobs, manifests
from ec2ddp.node.saves.checkpoint_formats import is_complete, is_named_as_side_file, stays_at_restart
from ec2ddp.node.saves.manifests import Known, Save, Saved


def lay_out(
    paths: RunPaths,
    plan: Plan,
    save: Save | None,
    known: Known,
    note: Callable[[str], None],
    own_part: bool = False,
) -> None:
    """Put a save's files in place, or with `own_part` only those that this node wrote."""
    live, rank = paths.checkpoint(str(plan.job.checkpoint_path)), plan.node_rank
    wanted = {
        live if save.is_file else inside(live, file.name): file
        for file in (save.files if save else ())
        if save and (file.writer == rank or not file.own)
    }
    present = {os.path.join(os.path.dirname(live), name): entry for name, entry in list_path(live).items()}
    known = {path: saved for path, saved in known.items() if present.get(path) == saved.entry}
    sources = manifests.blob_paths(paths, save) if save else {}
    torn, deployed = [], read_listing(paths.deployed) if present else {}
    for path in present:
        file, name = wanted.get(path), os.path.relpath(path, os.path.dirname(live))
        is_side_file = (
            file.rider if file else path != live and is_named_as_side_file(os.path.relpath(path, live))
        )
        is_contested = path in known and bool(
            save and file and file.name in save.contested and file.writer != rank
        )
        was_given = deployed.get(os.path.relpath(path, paths.work)) == present[path]
        stays = is_side_file and (
            (own_part and file) or stays_at_restart(os.path.relpath(path, live), bool(file))
        )
        if stays or (path in known and (own_part or (file and known[path].hash == (file.link or file.hash)))):
            wanted.pop(path, None)
        elif is_contested or (path not in known and not was_given):
            torn += [] if path in known or is_side_file else [name]
            move_file(path, os.path.join(paths.replaced if path in known else paths.incomplete, name))
        elif path in known and sources.get(blob := known[path].hash) == path:
            # It is the only copy here of what another name needs.
            sources[blob] = f"{paths.blobs}/{blob}"
            move_file(path, sources[blob])
        else:
            os.unlink(path)
        if not os.path.lexists(path):
            known.pop(path, None)
            remove_files(live, [name.partition("/")[2]] if path != live else [])  # The folders left empty.
    if torn:
        note(f"a save was half written; set aside {', '.join(sorted(torn)[:5])}")
    given: Listing = {}
    uses = Counter(file.hash for file in wanted.values())
    try:
        for path, file in wanted.items():
            if own_part and (file.writer != rank or not (file.link or file.hash in sources)):
                continue
            uses[file.hash] -= 1
            source = sources.get(file.hash, "")
            may_move = not uses[file.hash] and source.startswith(paths.blobs)
            blobs.place(source, file, path, may_move and file.entry.size > room_in(path))
            known[path] = Saved(signature(os.lstat(path)), file.link or file.hash)
            if save and (file.writer != rank or not save.count):
                given[os.path.relpath(path, paths.work)] = known[path].entry
    finally:
        workspace.mark_inputs(paths, given)
        write_json(paths.known, known)


def take_initial_checkpoint(paths: RunPaths, plan: Plan) -> None:
    """Copy in a checkpoint from the run's data, or one that no save holds. `--fresh` removes it."""
    checkpoint = str(plan.job.checkpoint_path)
    live = paths.checkpoint(checkpoint)
    if not os.path.realpath(os.path.dirname(live)).startswith(os.path.realpath(paths.work)):
        return  # It is shared by all runs, as it is.
    folder, name = os.path.split(live)
    if plan.job.fresh:
        shutil.rmtree(live, ignore_errors=True)
        remove_files(folder, [name])
        return
    run = paths.root.run(plan.origin or paths.id)
    source = os.path.dirname(run.checkpoint(checkpoint))
    listing = {} if os.path.exists(run.known) else list_path(run.checkpoint(checkpoint))
    source, listing = format1.whole_checkpoint(run, source, listing, is_complete)
    if not listing:
        seed = paths.root.data_path(checkpoint)
        source, listing = os.path.dirname(seed), list_path(seed)
    if listing and source != folder:
        require_space(folder, total_size(listing))
        copy_files(source, listing, folder)
