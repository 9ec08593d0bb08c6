"""Pure: a run's account of its attempts, and of the time that it has lost between them."""

from __future__ import annotations

from dataclasses import replace

from ec2ddp.core.files.documents import Document
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.lifecycle import is_own_failure, is_unexplained
from ec2ddp.core.run.outcomes import Gap

KINDS = ("detection", "capacity", "setup", "repeated")
# What one attempt hands to the next.
CARRIED = (
    "started",
    "paused_s",
    "attempts",
    "barren",
    "unexplained",
    "lost_s",
    "halted_at",
    "launched_at",
    "saves",
    "saved_at",
    "image",
    "step",
    "total_steps",
    "step_seconds",
    "lost_steps",
    "data",
    "packages",
    "stored_bytes",
    "save_seconds",
    "finish_by",
    "timing",
    "save_gap_s",
    "market_use",
)


def after_failure(run: RunInfo, gap: Gap) -> RunInfo:
    """The run's account as an attempt begins that follows a failure by itself."""
    broke = gap.broke or run.halted_at or run.ended or gap.noticed
    waits = {"detection": gap.noticed - broke, "capacity": gap.ready - max(broke, gap.noticed)}
    barren = run.barren if is_own_failure(run) else max(0, run.barren - 1)
    counted = replace(run, barren=barren, unexplained=run.unexplained + is_unexplained(run))
    return _again(counted, broke, max(broke, gap.ready), waits)


def after_pause(run: RunInfo, now: float) -> RunInfo:
    """The run's account as a person starts it. The time until then is not the run's."""
    ended = run.ended or now
    paused_s = run.paused_s + (max(0, now - ended) if run.started else 0)
    return _again(replace(run, barren=0, unexplained=0, paused_s=paused_s), run.halted_at or ended, now, {})


def without_past_finish(run: RunInfo, now: float) -> RunInfo:
    """A person who resumes a run after its finish time knows that it is late."""
    return replace(run, finish_by=None) if run.finish_by and run.finish_by < now else run


def launched(run: RunInfo, now: float) -> RunInfo:
    since = max(run.halted_at or 0, run.started or now)
    return replace(run, lost_s=_plus(run, {"setup": now - since}), launched_at=now, halted_at=None)


def restored(run: RunInfo, step: int, saved_at: float) -> RunInfo:
    """The run's account as an attempt starts from the checkpoint of this step and time."""
    run = replace(
        run, step=step or (run.step and 0), lost_steps=run.lost_steps + max(0, (run.step or 0) - step)
    )
    if not (run.saved_at and run.saved_at > saved_at and run.lost_s):
        return run
    older_s = run.saved_at - max(saved_at, run.started or 0)  # The newest save could not be used.
    return replace(run, lost_s=_plus(run, {"repeated": older_s}))


def started_over(run: RunInfo, step: int, from_step: int = 0) -> RunInfo:
    """The run's account once its script has ignored the checkpoint of this step."""
    share = 1 - from_step / step if step else 0
    lost_s = _plus(run, {"repeated": _kept_s(run, run.launched_at or 0) * share})
    return replace(run, lost_steps=run.lost_steps + step - from_step, lost_s=lost_s)


def _kept_s(run: RunInfo, until: float) -> float:
    return until - (run.started or until) - run.paused_s - sum(run.lost_s.values())


def carried(run: RunInfo) -> Document:
    return {key: getattr(run, key) for key in CARRIED}


def _again(run: RunInfo, broke: float, ready: float, waits: dict[str, float]) -> RunInfo:
    repeated = broke - max(run.launched_at or broke, run.saved_at or 0)
    return replace(
        run,
        attempts=run.attempts + 1,
        barren=run.barren + 1,
        lost_s=_plus(run, {**waits, "repeated": repeated}) if run.started else {},
        launched_at=None,
        halted_at=ready,
    )


def _plus(run: RunInfo, more: dict[str, float]) -> dict[str, float]:
    return {kind: round(run.lost_s.get(kind, 0) + max(0, more.get(kind, 0)), 3) for kind in KINDS}
