"""A run's state on one node: written by its runner, and read by whoever asks."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import replace
from typing import Any, Callable, cast

from ec2ddp.core.codec import decode
from ec2ddp.core.files import locks
from ec2ddp.core.files.documents import Document, Format, read_cache, write_json
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.run import goodput, lifecycle
from ec2ddp.core.run.info import RunInfo, StopReason
from ec2ddp.core.run.plan import PLAN
from ec2ddp.errors import DamagedError
from ec2ddp.node.machine import guard


def _with_vanished(state: Document) -> Document:
    """Migrate format 1, which told a vanished node from a reclaimed one by the wording."""
    return {**state, "vanished": state.get("reason") == f"{state.get('lost')} was lost"}


def _with_copied(state: Document) -> Document:
    """Migrate format 2, in which `stored` was the time of the copy."""
    is_stored = bool(state.get("ended")) and not state.get("store_problem")
    return {**state, "copied": state.get("stored"), "stored": is_stored}


# Fields of `RunInfo`, with `linked` (when shared data was linked into the working folder), `launched`
# (whether the job has ever been), `parts` (the ranks whose parts of the last save this node stores,
# after a hand-over) and in a store `copied` (when this copy was made).
STATE = Format(Document, "The run's outputs can still be fetched.", _with_vanished, _with_copied)
_updating = threading.Lock()


def read_state(paths: RunPaths) -> Document:
    return STATE.read_cache(paths.state) or {}


def begin(paths: RunPaths, about: RunInfo) -> None:
    """Record the start of an attempt, and forget how the last one ended."""
    old = read_state(paths)
    kept = {key: old.get(key) for key in ("linked", "launched")}
    STATE.write(paths.state, {"state": "running", **kept, **goodput.carried(about)})


def account(paths: RunPaths, change: Callable[[RunInfo], RunInfo]) -> None:
    with _updating, contextlib.suppress(OSError):  # A full disk must not keep a job from halting.
        if run := describe(paths):
            STATE.write(paths.state, {**read_state(paths), **goodput.carried(change(run))})


def note_save(paths: RunPaths, count: int, saved_at: float) -> None:
    state = read_state(paths)
    anew: Document = {"barren": 0, "unexplained": 0} if count and saved_at != state.get("saved_at") else {}
    if anew and saved_at > (launched_at := state.get("launched_at") or saved_at):
        anew["save_gap_s"] = round(saved_at - max(launched_at, state.get("saved_at") or 0), 3)
    update_state(paths, saves=count, saved_at=saved_at if count else None, **anew)


def update_state(paths: RunPaths, **changes: Any) -> None:
    with _updating:
        STATE.write(paths.state, {**read_state(paths), **changes})


def describe(paths: RunPaths) -> RunInfo | None:
    """The run as this node knows it, or None if it has no such run."""
    # Asked before the state is read: a runner writes its last state, then lets go of the lock.
    alive = locks.is_held(paths.lock)
    run = RunInfo(paths.id, paths.id, "", "running" if alive else "interrupted", 0, 0, 0)
    try:
        if not (plan := PLAN.read(paths.plan)):
            return None
        run = replace(plan.about, state=run.state)
        if not (state := STATE.read(paths.state)):
            return None
    except DamagedError as damage:  # It stays listed, so that its outputs are fetched and not thrown away.
        return replace(run, exit_code=1, reason=str(damage))
    written = max(os.path.getmtime(path) for path in (paths.state, paths.log) if os.path.exists(path))
    record = decode(RunInfo, {**vars(run), **state})
    return lifecycle.on_node(record, plan.node, alive, why_to_stop(paths), written)


def describe_all(root: Root) -> list[RunInfo]:
    names = os.listdir(root.runs) if os.path.isdir(root.runs) else []
    return [run for run in (describe(root.run(name)) for name in names) if run]


def ask_to_stop(paths: RunPaths, why: StopReason) -> None:
    """Ask the runner to stop the run. The first reason stands, unless a person asks."""
    try:
        if why == "user" or not os.path.exists(paths.stop):
            write_json(paths.stop, why)
    except OSError:  # An empty file needs no room.
        open(paths.stop, "w").close()


def why_to_stop(paths: RunPaths) -> StopReason | None:
    if not os.path.exists(paths.stop):
        return None
    # On a full disk, the user's request is an empty file.
    return cast(StopReason, read_cache(paths.stop, str) or "user")


def going(root: Root) -> list[str]:
    names = (os.path.basename(lock)[: -len(".lock")] for lock in guard.active_runs(root.path))
    return sorted(name for name in names if not name.endswith(".storing"))
