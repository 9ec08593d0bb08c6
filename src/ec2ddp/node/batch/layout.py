"""Laying out a run's folder, so that each node finds there what it would on a disk of its own."""

from __future__ import annotations

import contextlib
import os
import shutil

from ec2ddp.core.files.copying import copy_tree, require_space
from ec2ddp.core.files.documents import write_json, write_text
from ec2ddp.core.files.listing import list_files, total_size
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.node.batch import format1
from ec2ddp.node.batch.run_folder import FOLDER_FORMAT, BatchSpec, RunFolder
from ec2ddp.node.saves.manifests import read_saves


def file_run(caller: Caller, path: str, project: str, script: str, secrets: dict[str, str]) -> None:
    """Make a run's folder, with a copy of the code that later edits do not reach."""
    folder, code = RunFolder(path), caller.root.code(project)
    listing = list_files(code)
    require_space(folder.workdir, total_size(listing))
    os.mkdir(path)
    copy_tree(code, folder.work)
    write_json(folder.node(0).deployed, listing)
    write_text(folder.format, str(FOLDER_FORMAT.version))
    with open(folder.script, "wb") as file:
        file.write(os.fsencode(script))
    if secrets:
        write_json(folder.secrets, secrets)


def claim_workdir(caller: Caller, workdir: str) -> str:
    """Return the workdir's whole path, and keep a new one out of git."""
    path = os.path.normpath(os.path.expanduser(workdir))
    if len(os.listdir(path)) == 1:
        write_text(f"{path}/.gitignore", "*\n")
    return path


def lay_out(folder: RunFolder, spec: BatchSpec) -> None:
    """Give each node its root at the first start. A script submitted by hand has no code yet."""
    if not os.path.lexists(folder.work):
        source = spec.source or os.environ.get("SLURM_SUBMIT_DIR") or os.environ["PBS_O_WORKDIR"]
        (copy_tree if spec.job.is_built_in else os.symlink)(source, folder.work)
        write_json(folder.node(0).deployed, list_files(folder.work))
        write_text(folder.format, str(FOLDER_FORMAT.version))
    os.makedirs(folder.common(spec.project).path, exist_ok=True)
    for rank in range(spec.about.nodes):
        paths = folder.node(rank)
        _link(folder.common(spec.project).path, f"{paths.root.path}/common")
        _link(paths.log, folder.log(rank))
        if rank and spec.job.per_node:  # Files of one name on each node need a folder for each.
            os.makedirs(paths.folder, exist_ok=True)
            copy_tree(f"{folder.work}/.", paths.work)
        else:
            _link(folder.work, paths.work)
        if rank:
            shutil.copy(folder.node(0).deployed, paths.deployed)


def take_origin(folder: RunFolder, spec: BatchSpec) -> str | None:
    """The run whose save this one starts from. It is chosen late, so that it can be one that was queued."""
    run, origin = spec.about, spec.origin
    if os.path.islink(folder.work):
        return None
    if run.lineage:
        with open(folder.lineage(run), "a+", errors="surrogateescape") as lineage:
            lineage.seek(0)
            earlier = [RunFolder(os.path.dirname(work)) for work in lineage.read().splitlines()]
            print(folder.work, file=lineage)
        if not (spec.job.needs_save or spec.job.fresh):
            usable = [one for one in earlier if one.id != run.id and _has_save(one, spec)]
            origin = usable[-1].id if usable else None
    if origin:
        other, root = RunFolder(f"{folder.workdir}/{origin}"), folder.node(0).root
        theirs, ours = other.node(0), root.run(origin)
        _link(theirs.saves, ours.saves)
        _link(theirs.folder if os.path.exists(theirs.plan) else other.path, ours.folder)
    return origin


def _has_save(folder: RunFolder, spec: BatchSpec) -> bool:
    if os.path.exists(folder.node(0).plan):
        return any(
            save.latest or save.count for save in read_saves(LocalFolder(folder.node(0).root.path), folder.id)
        )
    return format1.has_checkpoint(folder, str(spec.job.checkpoint_path))


def _link(target: str, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(os.path.relpath(target, os.path.dirname(path)), path)
