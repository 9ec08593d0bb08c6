"""Pure: how much work each unfinished run has left with those ahead of it, and whether that is too much."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, Sequence

from ec2ddp.core.formatting import format_duration, format_usd
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.queue import Ticket

# A run's pace is trusted once this share of its work has been timed, or else this long.
MEASURED_SHARE, MEASURED_S = 0.02, 1800
# Until then, or where the pace is another run's, only a part of the work calls a run late, and at first none.
GUESSED_SHARE, GUESSED_S = 0.5, 10


class Due(NamedTuple):
    """The work until a run has ended, and the time that there is for it."""

    work_s: float
    # Infinite for a run with no finish time.
    left_s: float
    # False where `work_s` is a guess, or leaves out a run of which nothing is known.
    is_known: bool
    # The part of `work_s` that is not to be counted on.
    doubtful_s: float = 0


class Bounds(NamedTuple):
    """What a cluster gives its runs."""

    nodes: int = 1
    deadline: float | None = None
    # The most that it can cost an hour.
    hourly_usd: float | None = None


def _own_work(run: RunInfo, like: RunInfo, stopped: float) -> Due:
    """What a run needs by itself, at the pace of one `like` it."""
    total = run.total_steps or like.total_steps
    if not (total and like.timing and like.pace_s):
        return Due(0, math.inf, False)
    work_s = max(0, total - (run.step or 0)) * like.pace_s
    if run.state != "running" or not run.launched_at:
        work_s += like.timing.start_s
    if run.state != "running" and run.launched_at:  # What came after its last save is done again.
        work_s += max(0, stopped - max(run.launched_at, run.saved_at or 0))
    is_measured = like.timing.seconds >= min(MEASURED_S, MEASURED_SHARE * total * like.pace_s)
    if is_measured and like.group == run.group:
        return Due(work_s, math.inf, True)
    return Due(
        work_s, math.inf, False, work_s * (1 - GUESSED_SHARE if like.timing.seconds >= GUESSED_S else 1)
    )


def _plus(first: Due, then: Due, share: float) -> Due:
    """The work of both, where the second takes only a share of the cluster."""
    doubtful_s = first.doubtful_s + share * then.doubtful_s
    return Due(first.work_s + share * then.work_s, math.inf, first.is_known and then.is_known, doubtful_s)


def dues(tickets: Sequence[Ticket], bounds: Bounds, now: float) -> dict[str, Due]:
    """By run, for a queue in its order. Each ticket's `about` is the run as it stands."""
    timed = [ticket.about for ticket in tickets if ticket.about.timing]
    alike = {key: run for run in timed for key in (run.name, run.group, run.id)}
    found: dict[str, Due] = {}
    ahead = Due(0, math.inf, True)
    for ticket in tickets:
        run = ticket.about
        like = alike.get(run.id) or alike.get(run.group) or alike.get(run.name) or run
        own = _own_work(run, like, run.halted_at or run.ended or (ticket.gap.noticed if ticket.gap else now))
        first = max([ahead, *(found[one] for one in ticket.after if one in found)])
        due = own if run.state == "running" else _plus(first._replace(is_known=ahead.is_known), own, 1)
        left_s = min(run.finish_by, bounds.deadline or math.inf) - now if run.finish_by else math.inf
        found[run.id] = due._replace(left_s=left_s)
        taken, of = ticket.share or (1, 1)
        ahead = _plus(ahead, own, taken / of * run.nodes / max(1, bounds.nodes) if ticket.share else 1)
    return found


def with_forecast(run: RunInfo, due: Due, bounds: Bounds, now: float) -> RunInfo:
    end, certain_s = now + due.work_s, due.work_s - due.doubtful_s
    needed_usd = None if bounds.hourly_usd is None else bounds.hourly_usd * due.work_s / 3600
    limits = {
        "the cluster's deadline": bounds.deadline or math.inf,
        "its finish time": run.finish_by or math.inf,
    }
    late = "its finish time has passed" if now > limits["its finish time"] else None
    if certain_s >= 1 and now + certain_s > min(limits.values()):
        price = f" and up to {format_usd(needed_usd)}" if needed_usd else ""
        missed = " and ".join(
            f"{format_duration(end - at)} past {name}" for name, at in limits.items() if end > at
        )
        late = f"it needs about {format_duration(due.work_s)} more{price}, which ends {missed}"
        late = late if due.is_known else f"by a first estimate {late}"
        if bounds.deadline and end > bounds.deadline:
            more = format_duration(60 * math.ceil((end - bounds.deadline + due.work_s / 10) / 60))
            late += f". `ec2ddp extend {more}` gives it that time, and says if the budget must rise"
    if not due.is_known:
        return replace(run, late=late)
    return replace(run, expected_end=end, needed_usd=needed_usd, late=late)


def with_forecasts(
    runs: Sequence[RunInfo], tickets: Sequence[Ticket], bounds: Bounds, now: float
) -> list[RunInfo]:
    """The runs, each unfinished one with its forecast. Those outside the queue have none ahead of them."""
    by_id = {run.id: run for run in runs}
    queued = [
        replace(one, about=by_id.get(one.id, one.about)) for one in sorted(tickets, key=lambda t: t.number)
    ]
    found = dues(queued, bounds, now)
    for run in (run for run in runs if run.state == "running" and run.id not in found):
        found.update(dues([Ticket(run)], bounds, now))
    return [
        with_forecast(run, found[run.id], bounds, now) if run.active and run.id in found else run
        for run in runs
    ]
