"""What a running job asks of its scheduler: how long it has left, and to be started again."""

from __future__ import annotations

import math
import os
import re
import signal
import subprocess
import time
from typing import Callable

from ec2ddp.errors import NodeError
from ec2ddp.node.batch.run_folder import RunFolder
from ec2ddp.node.machine import facts
from ec2ddp.node.runner.signals import WARNINGS

# This long before the end, or a quarter of a short walltime, the job is asked to save.
MARGIN_S = 90
# An administrator can change a limit, and a suspended job's clock stands still.
ASK_EVERY_S = 300
# A SIGTERM this close to the end is for the walltime, and no cancel.
CLOCK_ERROR_S = 5


def seconds(clock: str) -> int | None:
    """Parse `[[[days-]hours:]minutes:]seconds`. None for anything else, such as UNLIMITED."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", clock):
        return None
    return sum(int(part) * unit for part, unit in zip(re.split("[-:]", clock)[::-1], (1, 60, 3600, 86400)))


class Walltime:
    def __init__(self, is_slurm: bool, job_id: str, requested_s: int | None) -> None:
        self._is_slurm, self._job_id, self._limit_s = is_slurm, job_id, requested_s or math.inf
        self._began = time.monotonic()

    def _attributes(self) -> dict[str, str]:
        ask = ["scontrol", "show", "job"] if self._is_slurm else ["qstat", "-f"]
        return dict(re.findall(r"([\w.]+) ?= ?(\S+)", facts.tool(*ask, self._job_id) or ""))

    def watch(self, on_time: Callable[[], object], save_s: Callable[[], float] = float) -> None:
        """Call `on_time` shortly before the end. Where a node may not ask, the request counts."""
        while True:
            told = self._attributes()
            if limit := told.get("TimeLimit") or told.get("Resource_List.walltime"):
                self._limit_s = seconds(limit) or math.inf
            # PBS brings its own count up to date only now and then.
            if used_s := seconds(told.get("RunTime", "")):
                self._began = time.monotonic() - used_s
            elif used_s := seconds(told.get("resources_used.walltime", "")):
                self._began = min(self._began, time.monotonic() - used_s)
            if (left_s := self._left_s - min(max(MARGIN_S, 2 * save_s() + 20), self._limit_s / 4)) < 1:
                on_time()
                return
            time.sleep(min(left_s, ASK_EVERY_S))

    @property
    def _left_s(self) -> float:
        return self._limit_s - (time.monotonic() - self._began)

    def may_go_on(self, is_wanted: bool, is_terminated: bool) -> bool:
        """Whether to requeue: not after a cancel, and not if Slurm has done so by itself."""
        told = self._attributes() if self._is_slurm else {}
        is_preempted = told.get("PreemptTime", "None") != "None" and told.get("JobState") != "PENDING"
        is_late = (
            self._left_s < CLOCK_ERROR_S or "TIMEOUT" in told.values() or told.get("Reason") == "TimeLimit"
        )
        return is_preempted or is_late or (is_wanted and not is_terminated)

    def requeue(self, folder: RunFolder) -> str:
        """Queue the job again, and return its id. Under PBS only a manager may rerun the same job."""
        # The job is signalled just now, by Slurm for this very request. Children inherit SIG_IGN.
        for number in (signal.SIGTERM, *WARNINGS):
            signal.signal(number, signal.SIG_IGN)
        os.chdir(folder.path)
        said = ""
        if self._is_slurm:
            if facts.tool("scontrol", "requeue", self._job_id) is not None or self._is_queued_again():
                return self._job_id
        else:
            again = ["qsub", "-W", f"depend=afterany:{self._job_id}", "-o", folder.output, folder.script]
            try:
                done = facts.capture(
                    again, facts.TOOL_WAIT_S, start_new_session=True
                )  # PBS kills by session.
                if not done.returncode and done.stdout.split():
                    return done.stdout.split()[-1]
                said = f" ({done.stderr.strip()[:200]})"
            except (OSError, subprocess.TimeoutExpired) as error:
                said = f" ({type(error).__name__})"
            if "Bad UID" in said:
                said += ", as a server without flatuid does for a job's own qsub"
        raise NodeError(f"the scheduler refused to queue it again{said}. `ec2ddp resume {folder.id}` goes on")

    def _is_queued_again(self) -> bool:
        """Whether Slurm has requeued the job, though its answer was lost or a refusal."""
        return int(self._attributes().get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0))
