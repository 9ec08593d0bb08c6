"""What a node does once before a job: install its packages, and run its setup commands."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import pathlib
import shutil
from typing import IO, Dict

from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import copy_files, copy_tree, discard, remove_files
from ec2ddp.core.files.documents import read_cache, read_listing, write_json, write_text
from ec2ddp.core.files.listing import changed, list_files, signature
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.streaming import make_parent
from ec2ddp.core.run.job import PROJECT_FOLDER
from ec2ddp.core.run.plan import PLAN, Plan, Setup
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.errors import NodeError
from ec2ddp.node.environment import editables, reuse
from ec2ddp.node.environment.installers import (
    Installer,
    RunCommand,
    has_own_torch,
    installed,
    is_conda,
    is_uv,
)
from ec2ddp.node.environment.packs import Packs
from ec2ddp.node.environment.reads import noting_reads
from ec2ddp.node.machine import scratch
from ec2ddp.node.output.logbook import Logbook
from ec2ddp.node.runs import records, run_code, workspace

OTHER_RUN_WAIT_S = 6 * 3600
FIRST_BOOT_WAIT_S = 300
KEPT_BUILDS = 3
_DPKG_LOCK = "/var/lib/dpkg/lock-frontend"


def turn(paths: RunPaths, logbook: Logbook) -> IO[str]:
    """Take the lock under which one run at a time changes what a node's runs share."""
    waiting = functools.partial(logbook.note, "waiting for another run's setup to end")
    if not (lock := locks.acquire(f"{paths.root.common}/setup.lock", OTHER_RUN_WAIT_S, waiting)):
        raise NodeError("another run's setup has not ended in 6 hours. Stop that run.")
    return lock


def prepare(
    paths: RunPaths,
    plan: Plan,
    views: list[str],
    env: dict[str, str],
    run: RunCommand,
    logbook: Logbook,
    packs: Packs,
) -> dict[str, str]:
    """Install what the job needs, and return the variables that it runs with."""
    assert plan.setup
    prefix = paths.root.environment(plan.setup.key)
    with turn(paths, logbook):
        # Its commands may have unpacked data or filled a cache, on disks that a stop has since wiped.
        mark = (
            plan.setup.commands and scratch.folder_of(paths.root) and f"{paths.root.scratch}/{plan.setup.key}"
        )
        if mark and not os.path.exists(mark):
            discard(f"{prefix}.done")
        if read_cache(f"{prefix}.done", object) is None:
            _make_room(paths, plan)
            try:
                _install(paths, plan, views, env, run, logbook, packs)
            except NodeError as error:
                _delete(prefix)  # The mended project will get another.
                if "No such file" in str(error):
                    raise NodeError(f"{error}\nA file that git ignores is not deployed.") from None
                raise
            if mark:
                write_json(mark, True)
        write_json(f"{prefix}.used", plan.setup.digest.partition("-")[0])
        editables.redirect(prefix, f"{prefix}.made")
    if not plan.uses_head_folder:
        _apply_edits(paths, prefix, logbook)
    records.update_state(paths, packages=plan.about.packages or installed(prefix))
    return job_variables(paths, plan, env)


def _delete(prefix: str) -> None:
    discard(f"{prefix}.done", f"{prefix}.used")
    for folder in (prefix, f"{prefix}.made", f"{prefix}.python"):
        shutil.rmtree(folder, ignore_errors=True)


def _make_room(paths: RunPaths, plan: Plan) -> None:
    """Delete this setup's builds that were used longest ago. A run that is resumed makes its own again."""
    if plan.about.batch or not plan.setup:  # A scheduler's jobs cannot all be seen, and may have no internet.
        return
    root, digest = paths.root, plan.setup.digest.partition("-")[0]
    going = (PLAN.read_cache(root.run(run).plan) for run in records.going(root))
    in_use = {root.environment(one.setup.key) for one in going if one and one.setup}
    marks = [
        mark
        for mark in glob.glob(f"{glob.escape(root.environment(''))}*.used")
        if read_cache(mark, str) == digest
    ]
    for mark in sorted(marks, key=os.path.getmtime, reverse=True)[KEPT_BUILDS - 1 :]:
        if (prefix := os.path.splitext(mark)[0]) not in in_use:
            _delete(prefix)


def _activated(prefix: str, setup: Setup, env: dict[str, str]) -> dict[str, str]:
    kind = "CONDA_PREFIX" if is_conda(setup) else "VIRTUAL_ENV"
    return {**env, "PATH": f"{prefix}/bin:{env['PATH']}", kind: prefix}


def job_variables(paths: RunPaths, plan: Plan, env: dict[str, str]) -> dict[str, str]:
    """Add the variables that put a job in its environment."""
    assert plan.setup
    prefix = paths.root.environment(plan.setup.key)
    activated = {**_activated(prefix, plan.setup, env), PROJECT_FOLDER: paths.work}
    if is_uv(plan):  # So `uv run` uses it as it is.
        activated.update(UV_PROJECT_ENVIRONMENT=prefix, UV_NO_SYNC="1")
    if env.get("LD_LIBRARY_PATH") and "LD_LIBRARY_PATH" not in plan.job.env and has_own_torch(prefix):
        activated["LD_LIBRARY_PATH"] = ":".join([*_own_libraries(prefix), env["LD_LIBRARY_PATH"]])
    return activated


def _own_libraries(prefix: str) -> list[str]:
    """The CUDA and cuDNN that a PyTorch has brought along, which must come before the image's."""
    packages = f"{glob.escape(prefix)}/lib/*/site-packages"
    return [*glob.glob(f"{packages}/torch/lib"), *sorted(glob.glob(f"{packages}/nvidia/*/lib"))]


def _apply_edits(paths: RunPaths, prefix: str, logbook: Logbook) -> None:
    """Copy in the project files that setup edited, unless the project has changed them since."""
    deployed = read_listing(paths.deployed)
    for name, original in read_listing(f"{prefix}.done").items():
        if deployed.get(name) == original:
            copy_files(f"{prefix}.made", [name], paths.work)
            workspace.mark_inputs(paths, {name: signature(os.lstat(os.path.join(paths.work, name)))})
        elif name in deployed:
            logbook.note(f"{name} has changed since setup edited it, so that edit is left out")


def _install(
    paths: RunPaths,
    plan: Plan,
    views: list[str],
    base: dict[str, str],
    run: RunCommand,
    logbook: Logbook,
    packs: Packs,
) -> None:
    assert plan.setup
    setup, prefix = plan.setup, paths.root.environment(plan.setup.key)
    # Setup runs in a copy of the code. What it adds there appears in every run that shares it.
    folder = f"{prefix}.made"
    shutil.rmtree(prefix, ignore_errors=True)
    os.makedirs(os.path.dirname(prefix), exist_ok=True)
    copy_tree(paths.work, folder)
    linked = [*read_listing(paths.inputs), *(name for name in plan.job.downloads if name[0] not in "/~")]
    discard(*filter(os.path.islink, (os.path.normpath(f"{folder}/{name}") for name in linked)))
    for view in (
        views if setup.commands else ()
    ):  # Folder by folder, since setup may unpack data beside itself.
        for name in list_files(view):
            make_parent(folder, path := f"{folder}/{name}")
            discard(path)
            os.symlink(f"{view}/{name}", path)
    workspace.link_inputs(paths, plan, folder, [])
    before, pins = list_files(folder), {}
    if plan.about.packages:  # A later attempt gets the versions that the first had.
        write_text(
            f"{prefix}.pins", "".join(f"{name}=={version}\n" for name, version in plan.about.packages.items())
        )
        pins = {"PIP_CONSTRAINT": pathlib.Path(f"{prefix}.pins").as_uri()}  # pip splits a path at spaces.
    activated, tree = {**pins, **_activated(prefix, setup, base)}, run_code.tree_of(paths)[1]
    names = reuse.fingerprints(tree)
    read: set[str] = set()

    def run_there(argv: list[str], env: dict[str, str], what: str) -> None:
        with noting_reads(folder, names, read):
            run(argv, folder, env, what)

    installer, installers_record = Installer(plan, paths.root, run_there), f"{prefix}/ec2ddp-read.json"
    if not setup.requirements:
        installer.lay_over(base)
    elif not packs.unpack():
        logbook.note(f"installing {setup.requirements}")
        installer.install(base, activated)
        write_json(installers_record, reuse.record_of(tree, read))  # It goes with the pack.
        packs.pack(list(changed(list_files(folder), before)))
    packs.settled.set()  # Commands may change the system too, so every node runs its own.
    if setup.commands:
        _wait_for_first_boot(logbook)
    for command in setup.commands:
        logbook.note(f"setup: {command}")
        run_there(["bash", "-eo", "pipefail", "-c", command], activated, f"setup `{command}`")
    record = {**(read_cache(installers_record, Dict[str, str]) or {}), **reuse.record_of(tree, read)}
    reuse.publish(LocalFolder(paths.root.common), setup.digest, record)
    packs.publish(record)
    edited = set(changed(list_files(folder), before)) & set(before)
    remove_files(folder, set(before) - edited)
    write_json(f"{prefix}.done", {name: before[name] for name in edited})


def _wait_for_first_boot(logbook: Logbook) -> None:
    """Wait until cloud-init and automatic upgrades have let go of the package manager."""
    if _is_booting():
        logbook.note("waiting for the first boot to release the package manager")
    if not wait_until(lambda: not _is_booting(), FIRST_BOOT_WAIT_S, 0.2):
        raise NodeError(
            f"cloud-init or apt is still busy after {FIRST_BOOT_WAIT_S} s, so setup has not run. Retry."
        )


def _is_booting() -> bool:
    if os.path.exists("/run/cloud-init/status.json") and not os.path.exists("/run/cloud-init/result.json"):
        return True
    # Only root may open the lock, but anyone may see that it is held.
    with contextlib.suppress(OSError), open("/proc/locks") as held:
        return f":{os.stat(_DPKG_LOCK).st_ino} " in held.read()
    return False
