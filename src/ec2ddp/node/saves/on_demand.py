"""The head's requests for a checkpoint: when one is due by the clock, and how far it has got."""

from __future__ import annotations

import math
import threading
import time

from ec2ddp.core.run.plan import Plan

# Early, so that a save's cost is known before the first notice.
FIRST_AFTER_S, LEAST_APART_S = 120, 60
# How often a spot node is taken to go without a notice in which a save fits.
NODE_LIFE_S = 12 * 3600


def best_interval_s(pause_s: float, commit_s: float, nodes: int) -> float:
    """Young's interval, which makes the least of the pauses and the repeated work together."""
    return max(LEAST_APART_S, 2 * commit_s, math.sqrt(2 * pause_s * NODE_LIFE_S / nodes))


class Demand:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._checkpoint_at = plan, time.monotonic()
        # A request is wanted, then put to the ranks at a step, and then done.
        self.is_wanted, self.step, self.done = False, 0, threading.Event()
        self.hold_s, self.is_saved = 0.0, False
        self._asked_at = 0.0
        # From the last request until its files had been taken.
        self.took_s: float | None = None

    def want(self, hold_s: float = 0) -> None:
        """Ask for a checkpoint, after which the ranks wait for so long."""
        self.done.clear()
        self.is_wanted, self.hold_s, self.is_saved, self.step = True, hold_s, False, 0

    def is_due(self, commit_s: float) -> bool:
        every_s = self._plan.job.save_every_s
        if every_s is None and self._plan.cluster.get("spot"):
            nodes, took_s = len(self._plan.peers), self.took_s
            every_s = FIRST_AFTER_S if took_s is None else round(best_interval_s(took_s, commit_s, nodes))
        is_idle = not (self.is_wanted or self.step or self.hold_s)
        return is_idle and time.monotonic() - self._checkpoint_at >= (every_s or math.inf)

    def note_asked(self, step: int) -> None:
        self.is_wanted, self.step, self._asked_at, self.is_saved = False, step, time.monotonic(), False

    def note_checkpoint(self) -> None:
        self._checkpoint_at, self.is_saved = time.monotonic(), True

    def finish(self) -> None:
        self.step, self._checkpoint_at = 0, time.monotonic()
        self.took_s = self._checkpoint_at - self._asked_at
        self.done.set()

    def cancel(self) -> None:
        self.is_wanted, self.step, self.hold_s = False, 0, 0
