"""A run's working folder: a private copy of the code, links to shared inputs, and what the job wrote."""

from __future__ import annotations

import contextlib
import os

from ec2ddp.core.files.copying import copy_tree, require_space
from ec2ddp.core.files.documents import read_listing, write_json
from ec2ddp.core.files.listing import PARTIAL, Listing, list_files, signature, total_size
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.runs import code_cache


def create(paths: RunPaths, project: str) -> None:
    """Give a run a copy of the code, which neither a deploy nor another job can alter."""
    os.makedirs(paths.folder, exist_ok=True)
    code = paths.root.code(project)
    listing = list_files(code)
    if not code_cache.claim(paths.root, project, listing, paths.work):
        require_space(paths.folder, total_size(listing))
        copy_tree(code, paths.work)
    write_json(paths.deployed, listing)


def link_inputs(paths: RunPaths, source: str, plan: Plan) -> None:
    """Make what is in `source` appear in the working folder, wherever that has nothing of the name.

    The checkpoint is never a link, through which the job would write into what other runs share.
    """
    links: Listing = {}
    checkpoint = plan.job.checkpoint_path
    pending = [""] if os.path.isdir(source) and not plan.uses_head_folder else []
    while pending:
        prefix = pending.pop()
        for entry in list(os.scandir(os.path.join(source, prefix))):
            name = prefix + entry.name
            target = os.path.join(paths.work, name)
            if name == os.path.normpath(checkpoint or "."):
                continue
            if entry.is_dir() and os.path.normpath(checkpoint or ".").startswith(f"{name}/"):
                os.makedirs(target, exist_ok=True)
                pending.append(f"{name}/")
            elif entry.is_dir() and not os.listdir(entry.path):
                # An empty folder awaits outputs, and those must belong to the run.
                with contextlib.suppress(FileExistsError):
                    os.mkdir(target)
            elif not os.path.exists(target) and not entry.name.endswith(PARTIAL):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(target)  # The project's own link to data on the laptop.
                os.symlink(entry.path, target)
                links[name] = signature(os.lstat(target))
            elif entry.is_dir() and os.path.isdir(target) and not os.path.islink(target):
                pending.append(f"{name}/")
    mark_inputs(paths, links)


def mark_inputs(paths: RunPaths, listing: Listing) -> None:
    if listing:
        write_json(paths.inputs, {**read_listing(paths.inputs), **listing})


def mark_copies(paths: RunPaths, listing: Listing) -> None:
    if listing:
        write_json(paths.copies, {**read_listing(paths.copies), **listing})


def named_from_work(paths: RunPaths, folder: str, listing: Listing) -> Listing:
    prefix = os.path.relpath(folder, paths.work)
    return {os.path.normpath(f"{prefix}/{name}"): entry for name, entry in listing.items()}


def given(paths: RunPaths) -> Listing:
    """What was put in the working folder for the job."""
    return {**read_listing(paths.deployed), **read_listing(paths.inputs), **read_listing(paths.copies)}
