"""Pure: what has become of an attempt, from what its nodes say."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.queue import Ticket


def verdict(ticket: Ticket, reports: Sequence[RunInfo], absent: Sequence[str]) -> RunInfo | None:
    """None if the attempt that is due has not begun. `absent` are its nodes that are silent or replaced."""
    least = ticket.about.attempts + (not ticket.is_begun)
    if not (reports := [run for run in reports if run.attempts >= least]) and not ticket.is_begun:
        return None
    # A runner that was killed cannot know why the others ended.
    run = max(
        reports, key=lambda run: (run.attempts, run.state != "interrupted", bool(run.lost)), default=None
    )
    if absent and not ((run and run.state in ("succeeded", "stopped")) or (run and run.lost)):
        return replace(
            run or ticket.about,
            state="interrupted",
            reason=f"{absent[0]} was lost",
            lost=absent[0],
            vanished=True,
        )
    # Where a supervisor was killed while it started the runners, those that had started miss the others.
    if not run or (run.state == "failed" and not (ticket.is_begun or run.cause or run.launched_at)):
        return replace(run or ticket.about, state="interrupted", reason="its start was cut short")
    return run


def is_final(run: RunInfo) -> bool:
    return run.over and run.state != "interrupted" and run.cause != "hardware"
