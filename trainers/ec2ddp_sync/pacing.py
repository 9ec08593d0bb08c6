"""Pure: when each fragment is sent and blended, and how that is fitted to a link."""

from __future__ import annotations

import math
from typing import NamedTuple

from ec2ddp_sync.settings import Settings

# The steps that are timed. The schedule is then fixed for good.
MEASURED_STEPS = 10
# The steps that a fragment is given to arrive. More cost accuracy, and fewer let nodes hold each other up.
SHORT_DELAY = 3
SHORTEST_AUTO_PERIOD = 10
# Each message has a cost of its own, and thin slices of a matrix gain little from the outer step.
SMALLEST_FRAGMENT, MOST_FRAGMENTS = 65_536, 32
# Room for a transfer that takes longer than usual.
MARGIN = 1.25
# The share of the time that outer steps and compressing may take from training.
MOST_OVERHEAD = 0.03
# The share that the fragments' latencies may add to the time of a link that is full.
MOST_LATENCY = 0.1
# Transfers this short never change a fixed period's schedule, so that its runs repeat bit for bit.
NEGLIGIBLE_S = 0.01


class Schedule(NamedTuple):
    """The delay is at most a period over the fragments, so that one is in flight at a time."""

    period: int
    fragments: int
    delay: int

    def sent_after(self, step: int) -> int | None:
        """Which fragment leaves after this step, counted from the schedule's start."""
        turn = step * self.fragments // self.period
        return (turn - 1) % self.fragments if turn > (step - 1) * self.fragments // self.period else None


class Costs(NamedTuple):
    """In seconds. `transfer` and `overhead` are for the whole model, and `latency` is for each message."""

    step: float
    latency: float
    transfer: float
    overhead: float


def first_schedule(settings: Settings, length: int) -> Schedule:
    """For a model of `length` numbers, before anything is measured."""
    period = SHORTEST_AUTO_PERIOD if settings.period == "auto" else settings.period
    delay = min(period, SHORT_DELAY) if settings.delay is None else settings.delay
    most = min(period // (delay or period), length // SMALLEST_FRAGMENT, MOST_FRAGMENTS)
    return Schedule(period, 1 if settings.blend == "published" else max(1, most), delay)


def depends_on_link(settings: Settings) -> bool:
    return settings.period == "auto" or (settings.delay is None and settings.period > SHORT_DELAY)


def fitted(settings: Settings, length: int, costs: Costs) -> Schedule:
    """Fragments that each arrive within a short delay, or else the shortest delay that the link allows."""

    def steps_for_one_of(fragments: int) -> int:
        return math.ceil(MARGIN * (costs.latency + costs.transfer / fragments) / costs.step)

    is_auto = settings.period == "auto"
    if is_auto:
        affordable = math.ceil(costs.overhead / MOST_OVERHEAD / costs.step)
        settings = settings._replace(period=max(SHORTEST_AUTO_PERIOD, affordable, steps_for_one_of(1)))
    period, fewest, delay = first = first_schedule(settings, length)
    is_negligible = not is_auto and costs.latency + costs.transfer / fewest < NEGLIGIBLE_S
    if is_negligible or steps_for_one_of(fewest) <= delay:
        return first
    spare = max(period * costs.step / MARGIN - costs.transfer, MOST_LATENCY * costs.transfer)
    room = MOST_FRAGMENTS if is_auto else period // delay  # A measured period stretches to hold them.
    most = max(1, min(int(spare / costs.latency), room, MOST_FRAGMENTS))
    fragments = next((count for count in range(fewest, most) if steps_for_one_of(count) <= delay), most)
    delay = max(delay, steps_for_one_of(fragments))
    if is_auto:
        return Schedule(max(period, fragments * delay), fragments, delay)
    return Schedule(period, fragments, min(delay, period // fragments))
