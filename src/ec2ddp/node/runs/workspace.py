"""A run's working folder: a private copy of the code, links to shared inputs, and what the job wrote."""

from __future__ import annotations

import os

from ec2ddp.core.files.copying import copy_tree, require_space
from ec2ddp.core.files.documents import read_listing, write_json
from ec2ddp.core.files.listing import PARTIAL, Listing, list_files, signature, total_size
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.runs import code_cache, run_code
from ec2ddp.node.runs.pushed_data import read_index


def create(paths: RunPaths, project: str) -> None:
    """Give a run a copy of the code, which neither a deploy nor another job can alter."""
    os.makedirs(paths.folder, exist_ok=True)
    code = paths.root.code(project)
    listing = list_files(code)
    if not code_cache.claim(paths.root, project, listing, paths.work):
        require_space(paths.folder, total_size(listing))
        copy_tree(code, paths.work)
    write_json(paths.deployed, listing)
    run_code.keep_deployed(paths, paths.root, project, paths.id)


def link_inputs(
    paths: RunPaths, plan: Plan, folder: str, views: list[str], made: str | None = None
) -> Listing:
    """Make the run's --data, what setup has `made` and pushed data appear in a folder. Returns the links.

    Where they overlap they count in that order, and only --data takes the place of a project's file. The
    checkpoint is never a link, through which the job would write into what other runs share.
    """
    links: Listing = {}
    checkpoint, index = os.path.normpath(plan.job.checkpoint_path or "."), read_index(paths.root)
    own = [os.path.normpath(destination) for destination in plan.job.downloads]
    # Pushed data does not blend into a run's own. Nor does what an earlier release downloaded for some run.
    hidden = {*own, *(name for name, url in index.items() if url)}
    hidden = {name for name in hidden if not any(n.startswith(f"{name}/") and not index[n] for n in index)}
    given = {**read_listing(paths.deployed), **read_listing(paths.inputs)}
    pending = [("", [*views, *filter(None, [made]), paths.root.data])]
    while pending:
        prefix, sources = pending.pop()
        found: dict[str, list[str]] = {}
        for source in sources:
            for base in os.listdir(f"{source}/{prefix}") if os.path.isdir(f"{source}/{prefix}") else ():
                if not (base.endswith(PARTIAL) or (source == paths.root.data and prefix + base in hidden)):
                    found.setdefault(prefix + base, []).append(source)
        for name, holders in found.items():
            path, target = f"{holders[0]}/{name}", f"{folder}/{name}"
            is_folder = os.path.isdir(path)
            if name == checkpoint:
                continue
            is_replaced = holders[0] in views and not is_folder and os.path.isfile(target)
            if os.path.lexists(target) and (os.path.islink(target) or is_replaced):
                is_given = given.get(name) == signature(os.lstat(target))
                # A link of an earlier attempt, or the project's own to data on the laptop.
                if not os.path.exists(target) or (
                    is_given and (holders[0] in views or os.path.isabs(os.readlink(target)))
                ):
                    os.unlink(target)
            is_mixed = holders[1:] or any(one.startswith(f"{name}/") for one in (checkpoint, *hidden))
            # An empty folder awaits outputs, and those must belong to the run.
            if is_folder and not os.path.lexists(target) and (is_mixed or not os.listdir(path)):
                os.mkdir(target)
            if not os.path.lexists(target):
                os.symlink(path, target)
                links[name] = signature(os.lstat(target))
            elif is_folder and os.path.isdir(target) and not os.path.islink(target):
                pending.append((f"{name}/", holders))
    return links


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
