"""Brings a job that must stop to a last save: how much time there is, and how the head spends it."""

from __future__ import annotations

import calendar
import contextlib
import math
import threading
import time
from typing import Callable

from ec2ddp.core.files.documents import Document, read_cache
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.info import StopReason
from ec2ddp.core.run.plan import Plan
from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.machine import guard
from ec2ddp.node.runner.messages import StepReport
from ec2ddp.node.runs import records
from ec2ddp.node.saves.saver import Saver

# How long a job has to begin its save, by the reason for stopping it.
STOP_GRACE_S = {"user": 10, "deadline": 30, "spot": 60, "shutdown": 10, "walltime": 60, "scheduler": 120}
# The longest that a save may take where nothing else sets a limit.
LONGEST_S = 600
# For a last save that is slower than the first, and for the runners to end.
SPARE_S, SLOWER = 10, 1.5
# A job that cannot be asked waits this long for its next step, before it is signalled anyway.
LEVEL_WAIT_S = 2


def until_power_off_s() -> float:
    deadline = (read_cache(guard.STATUS_FILE, Document) or {}).get("deadline") or math.inf
    return float(deadline + guard.GRACE_S - time.time())


def time_to_stop_s(why: StopReason, save_s: float) -> float:
    if why == "spot":
        with contextlib.suppress(ValueError, TypeError):  # An earlier release's guard notes no time.
            ends = time.strptime(guard.read(guard.NOTICE_FILE), "%Y-%m-%dT%H:%M:%SZ")
            return calendar.timegm(ends) - time.time()
        return guard.NOTICE_S - 5
    if why == "walltime":
        return max(STOP_GRACE_S[why] + SPARE_S, 2 * save_s)
    return min(LONGEST_S, until_power_off_s() if why == "deadline" else math.inf)


class WindDown:
    """One launch's stop. It may be asked for by several nodes, for several reasons."""

    def __init__(
        self,
        paths: RunPaths,
        plan: Plan,
        saver: Saver,
        note: Callable[[str], None],
        then: Callable[[], object],
    ) -> None:
        self._paths, self._plan, self._saver, self._note, self._then = paths, plan, saver, note, then
        self._ends_at, self._hurry = math.inf, threading.Event()
        self.node = ""
        self.why: StopReason | None = None
        self.leaving: list[int] = []
        # Whether the ranks stand still after a save of their last step.
        self.is_saved = self._is_over = False
        # One is held to set `why`, and the other by whoever has the job save.
        self._deciding, self._saving = threading.Lock(), threading.Lock()

    def left_s(self) -> float:
        return self._ends_at - time.monotonic()

    def add(self, node: str, report: StepReport) -> None:
        with self._deciding:
            is_first, names = not self.why, [peer.name for peer in self._plan.peers]
            self._ends_at = min(self._ends_at, time.monotonic() + report.left_s)
            if is_first or report.why == "user":
                self.node, self.why = node, report.why
        if report.why == "spot":
            self.leaving = sorted({*self.leaving, names.index(node)})
            with contextlib.suppress(OSError):
                records.update_state(self._paths, leaving=[names[rank] for rank in self.leaving])
        if report.why != "spot" or report.is_replaced:
            self._hurry.set()
        if is_first:
            threading.Thread(target=self._run, daemon=True).start()

    def switch(self, patience_s: float) -> bool:
        """End the attempt for a change of nodes, but only at a saved step. Returns whether it ends."""
        began, saver = time.monotonic(), self._saver
        if not self.why:
            with self._saving:
                is_saved = False
                with contextlib.suppress(Ec2ddpError, OSError):
                    if saver.can_be_asked:
                        is_saved = saver.save_and_hold(
                            patience_s, lambda: began + LONGEST_S - time.monotonic()
                        )
                    else:
                        is_saved = saver.hold_at_own_checkpoint(
                            LONGEST_S, lambda: not self.why and time.monotonic() < began + patience_s
                        )
                with self._deciding:
                    if is_saved and not self.why:
                        self.node, self.why, self.is_saved = self._plan.node, "market", True
                        self._then()
                        return True
                with contextlib.suppress(Ec2ddpError, OSError):
                    saver.release()
        if self.why:  # It is ending already, and need not train on.
            self._hurry.set()
        return bool(self.why or self._is_over)

    def abandon(self) -> None:
        self._is_over = True
        self._hurry.set()

    def _run(self) -> None:
        try:
            with self._saving, contextlib.suppress(Ec2ddpError, OSError):
                self.is_saved = self._save() and (not self._train_on() or self._save())
                if not (self.is_saved or self._is_over):
                    self._saver.hold(LEVEL_WAIT_S)
        finally:
            self._then()

    def _save(self) -> bool:
        self._began, step_s = time.monotonic(), records.read_state(self._paths).get("step_seconds") or 0
        patience_s = min(STOP_GRACE_S[self.why or "user"] + 2 * step_s, self.left_s() / 2)
        return not self._is_over and self._saver.save_and_hold(patience_s, self.left_s)

    def _train_on(self) -> bool:
        """After a notice's first save, let the job go on for as long as another fits. False if none does."""
        if self._hurry.is_set():
            return False
        self._saver.secure(self.leaving)
        took_s = time.monotonic() - self._began
        if (spare_s := self.left_s() - SLOWER * took_s - SPARE_S) < took_s or self._hurry.is_set():
            return False
        self._note(
            f"{self.node} has a spot notice. The job is saved, and trains on for up to {spare_s:.0f} s"
        )
        self._saver.release()
        self._hurry.wait(spare_s)
        return True
