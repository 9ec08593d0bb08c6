"""The head's view of all ranks, and the bar with which it has them stand before one step.

The bar adds no collective. Each node first keeps its ranks from their next step, whichever that is.
The bar then moves to the highest of those.
"""

from __future__ import annotations

import contextlib
import time
from typing import Callable, Sequence

from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.saves.keeper import Pulse
from ec2ddp.node.saves.ledger import Ledger
from ec2ddp.node.saves.probes import Event

ANY_STEP = 1
POLL_S = 0.002
# How long ranks wait for one that stands still, for one that is catching up, and for an asynchronous save.
STRAGGLER_S, CATCH_UP_S, WRITER_S = 3, 20, 600
# A bar that has failed this often in a row is not tried for this long.
MAX_FAILURES, RETRY_S = 2, 600
BARRIER_S = 2


class Bar:
    def __init__(self, ledger: Ledger, on_event: Callable[[Event], None]) -> None:
        self._ledger, self._on_event = ledger, on_event
        self._pulses: list[Pulse] = []
        self._step, self._failures, self._failed_at = 0, 0, 0.0

    def pulse(self, step: int | None = None) -> None:
        """Hear from every node, and move the bar if a step is given."""
        self._step = self._step if step is None else step
        self._pulses = self._ledger.each(lambda _, keeper: keeper.pulse(step))
        for event in (event for pulse in self._pulses for event in pulse.events):
            self._on_event(event)

    def lift(self) -> None:
        if self._step:
            self.pulse(0)

    def let_go(self) -> None:
        """Lift the bar and end any wait at a barrier, on the nodes that answer."""
        with contextlib.suppress(Ec2ddpError, OSError):
            self._ledger.each(lambda _, keeper: keeper.pass_barrier())
        with contextlib.suppress(Ec2ddpError, OSError):
            self.pulse(0)

    def stand(self, patience_s: float, earliest: int = ANY_STEP) -> bool:
        """Have all ranks stand before one step. If none has come to the bar in this time, it stays set."""
        woken = self._ledger.keepers[0].probes.woken
        began = moved = time.monotonic()
        self.pulse(earliest)
        while self._steps and not (self.has_failed or self.has_lost_one):
            standing, now = (
                [step for pulse in self._pulses for step in pulse.ranks.standing],
                time.monotonic(),
            )
            is_level = len(set(standing)) == 1 and standing[0] >= self._step
            if is_level and not self.is_writing:
                self._step, self._failures = standing[0], 0
                return True
            if not any(standing) and now - began > patience_s:
                return False
            if self.is_writing and not is_level and now - began > patience_s:
                break
            if now - began > (WRITER_S if is_level else CATCH_UP_S) or (
                now - moved > STRAGGLER_S and not is_level
            ):
                self._failures, self._failed_at = self._failures + 1, now
                break
            lowest, highest = (
                self.lowest_step,
                max(earliest, *(at or steps + 1 for at, steps in zip(standing, self._steps))),
            )
            if highest == self._step or not any(standing):
                woken.wait(POLL_S + (now - began) / 10 if any(standing) else patience_s / 5)
                woken.clear()
            self.pulse(highest if any(standing) else self._step)
            moved = time.monotonic() if self.lowest_step > lowest else moved
        self.lift()
        return False

    def is_standing(self, lift: bool) -> bool:
        """Whether every rank has stood until now."""
        step = self._step
        self.pulse(0 if lift else None)
        return all(set(pulse.ranks.standing) <= {step} for pulse in self._pulses) and not self.has_lost_one

    def ask(self, wants_checkpoint: bool, hold_s: float) -> int:
        """Tell ranks that stand at the bar what is wanted, and let it go. Returns their step."""
        step = self._step
        self._ledger.each(lambda _, keeper: keeper.ask(step if wants_checkpoint else 0, hold_s))
        self.lift()
        return step

    def have_answered(self, step: int) -> bool:
        return bool(step) and all(pulse.ranks.answered >= step for pulse in self._pulses)

    @property
    def can_save(self) -> bool:
        return self.is_usable and all(pulse.ranks.can_save for pulse in self._pulses)

    def await_barrier(self) -> None:
        give_up_at = time.monotonic() + BARRIER_S
        while not all(pulse.ranks.is_at_barrier for pulse in self._pulses) and time.monotonic() < give_up_at:
            time.sleep(POLL_S)
            self.pulse()

    def have_all_written(self, wrote: Sequence[Event]) -> bool:
        """Whether every rank has returned from the framework's call that wrote the newest checkpoint."""
        calls = [event for event in wrote if event.detail.startswith("fit")]
        return len([call for call in calls if call[:4] == calls[-1][:4]]) >= max(1, len(self._steps))

    @property
    def _steps(self) -> list[int]:
        return [step for pulse in self._pulses for step in pulse.ranks.steps]

    @property
    def lowest_step(self) -> int:
        return min(self._steps, default=0)

    @property
    def highest_step(self) -> int:
        return max(self._steps, default=0)

    @property
    def offset(self) -> int:
        return next((pulse.offset for pulse in self._pulses if any(pulse.ranks.steps)), 0)

    @property
    def work_folders(self) -> list[str]:
        return [pulse.work for pulse in self._pulses]

    @property
    def parameters(self) -> int:
        return max((pulse.ranks.parameters for pulse in self._pulses), default=0)

    @property
    def is_broken(self) -> bool:
        return self._failures >= MAX_FAILURES and time.monotonic() - self._failed_at < RETRY_S

    @property
    def is_usable(self) -> bool:
        is_stopped = any(pulse.ranks.is_in_debugger for pulse in self._pulses)
        return bool(self.highest_step) and not (self.is_broken or is_stopped)

    @property
    def is_writing(self) -> bool:
        return any(pulse.ranks.is_writing for pulse in self._pulses)

    @property
    def is_at_barrier(self) -> bool:
        return any(pulse.ranks.is_at_barrier for pulse in self._pulses)

    @property
    def has_lost_one(self) -> bool:
        return any(pulse.ranks.has_lost_one for pulse in self._pulses)

    @property
    def has_failed(self) -> bool:
        return any(pulse.failed_for_s is not None for pulse in self._pulses)

    @property
    def failed_for_s(self) -> float:
        """The time since the first process failed, as of the last pulse."""
        return max((pulse.failed_for_s or 0 for pulse in self._pulses), default=0)

    @property
    def ended_well(self) -> bool:
        return all(pulse.worst_status == 0 for pulse in self._pulses)

    @property
    def ended_by_itself(self) -> bool:
        """Whether all ranks have ended, and none by a signal."""
        return all(pulse.worst_status in range(128) for pulse in self._pulses)
