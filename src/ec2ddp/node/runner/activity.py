"""What a node's ranks are doing: their stacks, their network, and whether a silent job still works."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from typing import Callable, Iterator

from ec2ddp.core import parallel
from ec2ddp.core.entry import job_modules
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.files.listing import Listing, list_files
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.machine import efa, processes
from ec2ddp.node.output.logbook import Logbook
from ec2ddp.node.output.stacks import Stack, frames_of
from ec2ddp.node.runner.workload import Workload
from ec2ddp.node.runs import records
from ec2ddp.node.saves.probes import Probes

ANSWER_WAIT_S = 1
# For this long before the time-out, the ranks are watched for signs of work.
WATCH_S, MIN_LOOKS = 10, 3
BUSY_SHARE_OF_A_CORE = 0.1

LOOK_EVERY_S = 2


class Activity:
    def __init__(
        self,
        paths: RunPaths,
        plan: Plan,
        workload: Workload,
        logbook: Logbook,
        probes: Probes,
        has_gpus: bool,
    ) -> None:
        self._paths, self._plan, self._workload, self._logbook = paths, plan, workload, logbook
        self._has_gpus, self._asking = has_gpus, threading.Lock()
        self._files: Listing = {}
        self._sample: tuple[float, dict[int, float], list[Stack]] | None = None
        self._looks, self.is_launched = 0, False
        self._probes, self._steps = probes, 0
        write_text(paths.stacks, "")
        for name, text in job_modules().items():
            write_text(f"{paths.library}/{name}", text)

    def hooked(self, env: dict[str, str]) -> dict[str, str]:
        folders = [self._paths.site, env.get("PYTHONPATH"), self._paths.library]
        return {**env, "PYTHONPATH": ":".join(filter(None, folders))}

    def begin(self) -> None:
        self._files = list_files(self._paths.work) if self._plan.job.hang_timeout_s else {}
        self._logbook.last_output, self._sample, self.is_launched = time.monotonic(), None, True

    def stacks(self) -> list[Stack]:
        with self._asking:
            found = [(rank, self._frames(pid)) for rank, pid in self._workload.rank_processes()]
        # A script that spawns its ranks also has a helper of multiprocessing's among its children.
        ranks = [(rank, frames) for rank, frames in found if "resource_tracker.py" not in "".join(frames)]
        if len(ranks) > self._plan.nproc and ranks[0][0] is None:  # Nor is the script that spawned them one.
            del ranks[0]
        first = self._plan.node_rank * self._plan.nproc
        return [
            Stack(self._plan.node, first + index if rank is None else rank, frames)
            for index, (rank, frames) in enumerate(ranks)
        ]

    def _frames(self, pid: int) -> list[str]:
        dump, give_up_at = "", time.monotonic() + ANSWER_WAIT_S
        with contextlib.suppress(OSError), open(self._paths.stacks, "r+") as file:
            file.truncate()
            os.kill(pid, signal.SIGURG)
            while time.monotonic() < give_up_at:
                time.sleep(0.03)
                if not (more := file.read()) and dump.endswith("\n"):
                    break
                dump += more
        return frames_of(dump, os.path.realpath(self._paths.work))

    def quiet_s(self) -> float:
        """Seconds since the job last printed, took a step, changed a file, or was seen to work."""
        if self._plan.job.hang_timeout_s:
            ranks, steps_before = self._probes.ranks(), self._steps
            self._steps = sum(ranks.steps)
            if (
                self._steps != steps_before
                or ranks.is_at_barrier
                or ranks.is_in_debugger
                or any(ranks.standing)
            ):
                self._logbook.last_output = time.monotonic()
        quiet_s = time.monotonic() - self._logbook.last_output if self.is_launched else 0
        timeout_s = self._plan.job.hang_timeout_s or math.inf
        if quiet_s <= timeout_s / 2:
            self._sample, self._looks = None, 0
            return quiet_s
        before, self._files = self._files, list_files(self._paths.work)
        if self._files != before or (quiet_s > timeout_s - WATCH_S and self._has_worked()):
            self._logbook.last_output, quiet_s = time.monotonic(), 0
        return quiet_s if self._looks >= MIN_LOOKS else min(quiet_s, timeout_s)

    def _has_worked(self) -> bool:
        pids = processes.of_run(self._paths.folder, os.getpid())
        before, self._sample = self._sample, (time.monotonic(), processes.cpu_seconds(pids), self.stacks())
        self._looks += 1
        if not before:
            return False
        (then, used_then, stacks_then), (now, used, stacks) = before, self._sample
        most_s = max((seconds - used_then.get(pid, 0) for pid, seconds in used.items()), default=0)
        # A rank that waits for its GPU spins, so there a busy processor proves nothing.
        return stacks != stacks_then or (not self._has_gpus and most_s > BUSY_SHARE_OF_A_CORE * (now - then))


@contextlib.contextmanager
def watching_efa(paths: RunPaths, note: Callable[[str], None]) -> Iterator[None]:
    """Note which network NCCL chooses during one launch, from its own files or the run's log."""
    discard(*efa.logs(paths.hooks))
    start, over = os.path.getsize(paths.log), threading.Event()

    def watch() -> None:
        is_last = False
        while not is_last:
            is_last = over.wait(LOOK_EVERY_S)
            found = {efa.chosen_network(paths.log, start), *map(efa.chosen_network, efa.logs(paths.hooks))}
            if found - {None}:
                records.update_state(paths, network="sockets" if "sockets" in found else "efa")
                return note(f"warning: {efa.FALLBACK}" if "sockets" in found else "NCCL uses EFA")
        return None

    watcher = parallel.background(watch)
    try:
        yield
    finally:
        over.set()
        watcher.exception()
