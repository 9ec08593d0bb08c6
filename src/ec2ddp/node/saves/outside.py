"""Keeps apart the runs whose --checkpoint is one absolute path. A mark beside it names its holder."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, List

from ec2ddp.core.files import locks
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.files.listing import PARTIAL
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.plan import Plan
from ec2ddp.errors import NodeError
from ec2ddp.node.saves.places import is_within


def _mark(path: str) -> str:
    return f"{os.path.dirname(path)}/.{os.path.basename(path)}.run{PARTIAL}"


def place_of(paths: RunPaths, path: str) -> str:
    """Where the run's checkpoint is now, which is aside once another run has taken the path."""
    holder = read_cache(_mark(path), List[str])
    return f"{path}.{paths.id}" if holder and holder[0] != paths.id else path


def claim(paths: RunPaths, plan: Plan, path: str, note: Callable[[str], None]) -> None:
    """Take the path for this run. An earlier run's checkpoint is renamed, and with --fresh anything there."""
    holder, lock = read_cache(_mark(path), List[str]) or ["", ""]
    if holder == paths.id:
        return
    if holder and locks.is_held(lock):
        raise NodeError(
            f"run {holder} is writing to {path}. Give each run its own --checkpoint, or --enqueue."
        )
    is_data = any(is_within(path, paths.root.data_path(name)) for name in plan.job.downloads)
    is_empty = not os.path.lexists(path) or (os.path.isdir(path) and not os.listdir(path))
    if not (is_empty or is_data) and (holder or (plan.job.fresh and not plan.is_resumed)):
        aside = f"{path}.{holder or 'before-' + paths.id}"
        if os.path.lexists(aside):  # That run has had the path twice.
            os.rename(aside, f"{aside}.before-{paths.id}")
        try:
            os.rename(path, aside)
        except OSError as error:
            raise NodeError(
                f"{path} holds an earlier checkpoint, and cannot be renamed: {error.strerror}. "
                "Give --checkpoint a folder inside it."
            ) from None
        note(f"{path} held an earlier checkpoint, which is now {aside}")
    with contextlib.suppress(OSError):  # Where nothing can be written beside it, it cannot be renamed either.
        write_json(_mark(path), [paths.id, paths.lock])
