"""A run's steps in one node's record, and the sign of whether a script has read its checkpoint."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import replace

from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run import goodput
from ec2ddp.core.run.info import Timing
from ec2ddp.node.runs import records
from ec2ddp.node.saves.manifests import File, Save
from ec2ddp.node.saves.places import Places, path_of
from ec2ddp.node.saves.probes import Pace

MAX_WATCHED = 500
# These are not timed, for they compile. The pace is a mean over about this long, with its evaluations.
WARM_UP_STEPS, TIMED_S = 2, 3600


class StepRecord:
    def __init__(self, paths: RunPaths, total: int | None) -> None:
        """`total` is the number of steps that the user has given."""
        self._total = total
        self._timed: Pace | None = None
        self._timing: Timing | None = None
        self._paths, self._first, self._lock = paths, 0, threading.Lock()
        self._recorded: tuple[object, ...] = ()

    def begin(self, save: Save) -> None:
        self._first, self._recorded, self._timed = save.step, (), None
        records.account(self._paths, lambda run: goodput.restored(run, save.step, save.saved_at))

    def start_over(self, progress: Pace | None) -> None:
        """Count from 0 or a framework's own first step, for the script has not gone on from its save."""
        with self._lock:
            first = self._first
            self._first = step = min(first, max(0, (progress and progress.offset) or 0))
        records.account(self._paths, lambda run: goodput.started_over(run, first, step))

    def offset(self, progress: Pace | None) -> int:
        return self._first if not progress or progress.offset is None else progress.offset

    def record(self, progress: Pace | None) -> None:
        if progress and 0 < (progress.offset or 0) < self._first:  # It has chosen an older checkpoint.
            self.start_over(progress)
        if progress and (now := (progress, self._first)) != self._recorded:
            self._recorded, step = now, progress.steps + self.offset(progress)
            pace = {"total_steps": self._total or progress.total, "step_seconds": progress.step_seconds}
            timing = {"timing": self._time(progress)} if progress.steps > WARM_UP_STEPS else {}
            with contextlib.suppress(OSError):
                records.update_state(self._paths, step=step, **pace, **timing)

    def _time(self, progress: Pace) -> Timing:
        """Add the steps since the last call to what the run has measured, of which the oldest fades."""
        last, self._timed = self._timed, progress
        if not (last and self._timing):
            run = records.describe(self._paths)
            stepping_since = progress.began - progress.steps * (progress.step_seconds or 0)
            start_s = max(0, stepping_since - ((run and run.launched_at) or stepping_since))
            self._timing = replace((run and run.timing) or Timing(0, 0, 0, False), start_s=round(start_s, 3))
        elif progress.steps > last.steps and progress.began > last.began:
            old = self._timing
            kept = min(1, TIMED_S / (old.seconds or TIMED_S))
            steps, seconds = progress.steps - last.steps, progress.began - last.began
            self._timing = replace(old, steps=kept * old.steps + steps, seconds=kept * old.seconds + seconds)
        return replace(self._timing, can_save=progress.can_save, stepped_at=progress.began)


def watch_reading(places: Places, files: list[File]) -> list[tuple[str, int, int]]:
    """Set files' times of access so that any reader moves them. Returns each path, inode and that time.

    Nothing is returned on a disk that keeps no such times.
    """
    watched: list[tuple[str, int, int]] = []
    # Of many, the newest: those are what a script resumes from.
    for file in sorted(files, key=lambda file: -file.entry.modified_ns)[:MAX_WATCHED]:
        with contextlib.suppress(OSError):
            if file.chunks and places.is_mine(file.name):
                path = places.path(file.name)
                modified_ns = os.stat(path).st_mtime_ns
                times = (min(modified_ns, time.time_ns()) - 10**10, modified_ns)
                os.utime(path, ns=times)
                status = os.stat(path)
                if not watched and not _shows_reading(path, status.st_atime_ns, times):
                    return []
                watched.append((path_of(places.paths, file.name), status.st_ino, status.st_atime_ns))
    return watched


def _shows_reading(path: str, accessed_ns: int, times: tuple[int, int]) -> bool:
    with open(path, "rb") as file:
        file.read(1)
    has_moved = os.stat(path).st_atime_ns != accessed_ns
    os.utime(path, ns=times)
    return has_moved
