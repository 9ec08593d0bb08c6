"""A run's working folder: a private copy of the code, links to shared inputs, and the job's outputs."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess

from . import files
from .paths import RunPaths
from .wire import NodeError


def create(paths: RunPaths, project: str, inherit: str | None, checkpoint: str | None) -> None:
    """A copy, not links, so that neither a later deploy nor the job itself can alter another run."""
    os.makedirs(paths.folder, exist_ok=True)
    code = paths.root.code(project)
    listing = files.list_files(code)
    files.require_space(paths.folder, files.total_size(listing))
    copy_tree(code, paths.work)
    files.write_json(paths.deployed, listing)
    if inherit and checkpoint:
        from . import checkpoints

        checkpoints.inherit(paths.root.run(inherit), paths, checkpoint)


def copy_tree(source: str, destination: str) -> None:
    shutil.rmtree(destination, ignore_errors=True)
    copied = subprocess.run(["cp", "-RPp", source, destination], capture_output=True, text=True)
    if copied.returncode:
        raise NodeError(f"the code could not be copied: {copied.stderr.strip()[:300]}")


def link_inputs(paths: RunPaths, source: str) -> None:
    """Make what is in `source` appear in the working folder, wherever that has nothing of the name."""
    links: files.Listing = {}
    pending = [""] if os.path.isdir(source) else []
    while pending:
        prefix = pending.pop()
        for entry in list(os.scandir(os.path.join(source, prefix))):
            name = prefix + entry.name
            target = os.path.join(paths.work, name)
            if entry.is_dir() and not os.listdir(entry.path):
                # An empty folder awaits outputs, and those must belong to the run.
                with contextlib.suppress(FileExistsError):
                    os.mkdir(target)
            elif not os.path.exists(target) and not entry.name.endswith(files.PARTIAL):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(target)  # The project's own link to data on the laptop.
                os.symlink(entry.path, target)
                links[name] = files.signature(os.lstat(target))
            elif entry.is_dir() and os.path.isdir(target) and not os.path.islink(target):
                pending.append(f"{name}/")
    mark_inputs(paths, links)


def mark_inputs(paths: RunPaths, listing: files.Listing) -> None:
    if listing:
        files.write_json(paths.inputs, {**files.read_json(paths.inputs, {}), **listing})


def outputs(paths: RunPaths) -> files.Listing:
    """What the job has written or changed."""
    given = {**files.read_json(paths.deployed, {}), **files.read_json(paths.inputs, {})}
    return files.changed(files.list_files(paths.work), given)
