"""The signals that a runner gets, and those that it passes on to its ranks."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time

from ec2ddp.core import interrupts
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.info import StopReason
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.runner.workload import Workload
from ec2ddp.node.runs import records

# Scripts have a scheduler send these some time before the end, and act on them in their own way.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
# A scheduler that signals every process has reached them all by then. PBS takes the nodes one by one.
DELIVERY_S, PBS_DELIVERY_S = 0.3, 2
SAME_SIGNAL_S = 3


class Signals:
    def __init__(self, paths: RunPaths, plan: Plan, workload: Workload) -> None:
        self._paths, self._is_batch, self._workload = paths, bool(plan.about.batch), workload
        self._sender: StopReason = "scheduler" if self._is_batch else "shutdown"
        self._got: dict[int, float] = {}
        self._passed: dict[int, float] = {}
        self._passing = threading.Lock()
        is_pbs = plan.about.batch and plan.about.batch.scheduler == "pbs"
        self._delivery_s = PBS_DELIVERY_S if is_pbs else DELIVERY_S

    def has_told(self, pid: int) -> bool:
        """Whether the scheduler has sent this rank SIGTERM. PBS reaches only the job's own session."""
        with contextlib.suppress(OSError):
            is_within = self._delivery_s != PBS_DELIVERY_S or os.getsid(pid) == os.getsid(0)
            return self._is_batch and signal.SIGTERM in self._got and is_within
        return False

    @property
    def why_terminated(self) -> StopReason | None:
        """Why the run is to stop, once the runner has had a SIGTERM."""
        if signal.SIGTERM not in self._got:
            return None
        return records.why_to_stop(self._paths) or self._sender

    def listen(self) -> None:
        interrupts.handle((signal.SIGTERM, *(WARNINGS if self._is_batch else ())), self._take)

    def _take(self, number: int, frame: object) -> None:
        self._got[number] = time.monotonic()
        if number == signal.SIGTERM:
            records.ask_to_stop(self._paths, self._sender)

    def await_own(self, number: int) -> bool:
        """Whether a signal that the job has been sent reaches this runner too, and so the ranks beside it."""
        began = time.monotonic()
        while self._got.get(number, -math.inf) < began - SAME_SIGNAL_S:
            if time.monotonic() > began + self._delivery_s:
                return False
            time.sleep(0.02)
        return True

    def pass_on(self, number: int) -> None:
        """Give the ranks a signal once, though several may ask and they may have had it."""
        with self._passing:
            if time.monotonic() - self._passed.get(number, -math.inf) < SAME_SIGNAL_S:
                return
            self._passed[number] = time.monotonic()
        is_known = self.await_own(number)
        for _, pid in self._workload.rank_processes():
            with contextlib.suppress(OSError):
                if not (is_known and os.getsid(pid) == os.getsid(0)):
                    os.kill(pid, number)
