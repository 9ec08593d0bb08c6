"""Laying out a run's folder, so that each node finds there what it would on a disk of its own."""

from __future__ import annotations

import contextlib
import os
import shutil

from ec2ddp.core.files.copying import copy_tree, require_space
from ec2ddp.core.files.documents import write_json, write_text
from ec2ddp.core.files.listing import list_files, total_size
from ec2ddp.core.rpc.server import Caller
from ec2ddp.node.batch.run_folder import FOLDER_FORMAT, BatchSpec, RunFolder
from ec2ddp.node.runs import records, run_code


def file_run(caller: Caller, path: str, project: str, script: str, secrets: dict[str, str]) -> None:
    """Make a run's folder, with a copy of the code that later edits do not reach."""
    folder, code = RunFolder(path), caller.root.code(project)
    listing = list_files(code)
    require_space(folder.workdir, total_size(listing))
    os.mkdir(path)
    copy_tree(code, folder.work)
    write_json(folder.node(0).deployed, listing)
    run_code.keep_deployed(folder.node(0), caller.root, project, folder.id)
    _link(caller.root.path, f"{folder.node(0).root.path}/common")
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
            write_json(paths.code, spec.job.code)


def take_origin(folder: RunFolder, spec: BatchSpec) -> str | None:
    """The run whose save this one starts from. It is chosen late, so that it can be one that was queued."""
    run, origin = spec.about, spec.origin
    if os.path.islink(folder.work):
        return None
    if run.inputs:
        with open(folder.lineage(run), "a+", errors="surrogateescape") as lineage:
            lineage.seek(0)
            earlier = [RunFolder(os.path.dirname(work)) for work in lineage.read().splitlines()]
            print(folder.work, file=lineage)
        same = [one for other in earlier if other.id != run.id and (one := records.describe(other.node(0)))]
        same = [one for one in same if one.saves or one.state == "succeeded"]
        if same and same[-1].state != "succeeded" and not (spec.job.needs_save or spec.job.fresh):
            origin = same[-1].id
    for needed in {*run.needs, *filter(None, [origin])}:
        other, root = RunFolder(f"{folder.workdir}/{needed}"), folder.node(0).root
        theirs, ours = other.node(0), root.run(needed)
        _link(theirs.saves, ours.saves)
        _link(theirs.folder if os.path.exists(theirs.plan) else other.path, ours.folder)
    return origin


def _link(target: str, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(os.path.relpath(target, os.path.dirname(path)), path)
