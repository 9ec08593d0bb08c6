"""Finds a checkpoint that is there before a run's first save: in its data, or left by an earlier run."""

from __future__ import annotations

import os
import shutil

from ec2ddp.core.files.copying import copy_files, remove_files, require_space
from ec2ddp.core.files.listing import list_path, total_size
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.runs import format1
from ec2ddp.node.saves.checkpoint_formats import is_complete


def gather(paths: RunPaths, plan: Plan) -> None:
    """Copy such a checkpoint into the run's own folder. `--fresh` removes it instead."""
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
