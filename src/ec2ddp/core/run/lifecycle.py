"""Says what state a run is in, and what happens next. Every function is pure.

Nodes, the store, the queue and a scheduler each know a part. The commands, the coordinator, the supervisor
and the batch head gather those parts, and ask here. docs/architecture.md has the table of states.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Literal, NamedTuple, Sequence

from ec2ddp.core.run import outcomes
from ec2ddp.core.run.info import Cause, RunInfo, State, StopReason
from ec2ddp.core.run.job import REGISTRY_LOGIN
from ec2ddp.core.run.queue import QueueView, SupervisorStatus, Ticket

Action = Literal["wait", "finish", "give_up", "restart", "replace_node", "await_node", "await_deadline"]

MAX_ATTEMPTS_WITHOUT_SAVE = 3
# A job can freeze or restart its own node, which looks like bad luck. So that must end some time too.
MAX_UNEXPLAINED = 30
# A node that has been silent for this long is replaced, even if its provider lists it as running.
NODE_SILENCE_S = 180
# A run whose copy in the store is older than this, and whose nodes cannot be asked, has been cut off.
STALE_COPY_S = 300
# How much a cause explains. Peers see a dead runner as a lost node, and any other cause beats both.
_DETAIL: dict[Cause | None, int] = {None: 0, "lost": 1, "crash": 2}


# What happens next


def what_next(run: RunInfo, restarts_left: int = 0) -> Action:
    """What to do about a run. `restarts_left` is what remains of its --restarts."""
    if run.active:
        return "wait"
    if run.state in ("succeeded", "stopped"):
        return "finish"
    if run.state == "failed" and run.cause != "hardware" and not (run.cause == "script" and restarts_left):
        return "finish"
    if run.cause == "deadline":
        return "await_deadline"
    if unfit_node(run):
        return "replace_node"
    # A job with no --checkpoint may never save, so it gets all the restarts that were asked for.
    is_limited = is_own_failure(run) and (run.state == "interrupted" or run.lineage)
    if is_limited and run.barren >= MAX_ATTEMPTS_WITHOUT_SAVE:
        return "give_up"
    if is_unexplained(run) and run.unexplained + 1 >= MAX_UNEXPLAINED:
        return "give_up"
    return "await_node" if run.vanished else "restart"


def is_final(run: RunInfo) -> bool:
    """Whether only a person would start the run again."""
    return what_next(run) == "finish"


def is_own_failure(run: RunInfo) -> bool:
    """Whether the attempt's end counts against the job. A node dies of a job that takes all its memory."""
    return run.cause in ("script", "walltime", "crash")


def is_unexplained(run: RunInfo) -> bool:
    """Whether the attempt's end could be the job's doing, or anyone else's."""
    return run.cause in (None, "lost", "shutdown")


def unfit_node(run: RunInfo) -> str | None:
    """The node that must not be used again, though it may still answer."""
    if run.cause == "hardware":
        return run.node
    return None if run.vanished else run.lost


def is_node_gone(silent_s: float, is_listed: bool) -> bool:
    """Whether a node that does not answer is to be replaced."""
    return not is_listed or silent_s > NODE_SILENCE_S


def turn_after(earlier: RunInfo) -> Literal["go", "wait", "never"]:
    """What a run that must follow this one's success does now."""
    if earlier.state == "succeeded":
        return "go"
    return "never" if is_final(earlier) else "wait"


def why_not_started(earlier_id: str, state: State | None) -> str:
    end = "is gone" if state is None else "has failed" if state == "failed" else f"was {state}"
    return f"it was not started, because run {earlier_id} {end}"


def why_given_up(run: RunInfo) -> str:
    limit = MAX_UNEXPLAINED if is_unexplained(run) else MAX_ATTEMPTS_WITHOUT_SAVE
    return f"{run.reason}. {limit} attempts in a row committed no new save, so it is not started again"


# What state a run is in


def ended(run: RunInfo, state: State, reason: str | None, cause: Cause | None = None) -> RunInfo:
    """The run, ended short of success by something that its runner could not record."""
    return replace(run, state=state, exit_code=1, reason=reason, cause=cause or run.cause)


def with_lost_node(run: RunInfo, node: str) -> RunInfo:
    """The run, given that a node of it is gone. Its ranks' failures only followed from that."""
    if run.state in ("succeeded", "stopped") or run.lost or run.cause == "market":
        return run
    cause = run.cause if run.cause in ("deadline", "hardware") else "lost"
    return replace(ended(run, "interrupted", f"{node} was lost", cause), lost=node, vanished=True)


def on_node(record: RunInfo, node: str, has_runner: bool, asked: StopReason | None, at: float) -> RunInfo:
    """A run by one node's record, last written `at`. `asked` is why its runner was told to stop."""
    if record.over or has_runner:
        return record
    if asked == "user":
        return replace(ended(record, "stopped", outcomes.stopped(node, asked).reason), ended=at)
    cause: Cause = asked or ("lost" if record.batch else "crash")  # A scheduler has its own reasons to kill.
    reason = f"{node} went down, or its runner was killed"
    if asked in ("scheduler", "walltime"):
        reason = f"{outcomes.stopped(node, asked).reason}, and it was killed before its last save had ended"
    return replace(ended(record, "interrupted", reason, cause if record.attempts else None), ended=at)


def in_store(copy: RunInfo, can_ask_nodes: bool, now: float) -> RunInfo:
    """A run by its copy in the store, whose `ended` is when the copy was made."""
    if copy.over:
        return copy
    if not can_ask_nodes and now - (copy.ended or 0) < STALE_COPY_S:
        return replace(copy, ended=None)
    return ended(copy, "interrupted", "its nodes went down, or were lost")


def reconcile(reports: Sequence[RunInfo]) -> RunInfo:
    """One run from several reports of it. The one that knows most counts, and among equals the first."""

    def knowledge(run: RunInfo) -> tuple[int, ...]:
        is_readable, has_outcome = run.nodes > 0, run.state not in ("queued", "interrupted")
        progress = (run.attempts, run.state == "running", bool(run.started), bool(run.launched_at))
        return (
            is_readable,
            run.state == "succeeded",
            *progress,
            has_outcome,
            _DETAIL.get(run.cause, 3),
            bool(run.lost),
        )

    best = max(reports, key=knowledge)
    furthest = max(best, *reports, key=lambda run: run.saves)
    # A node that records a success has seen all of the run stored.
    latest = (
        [best] if best.state == "succeeded" else [run for run in reports if run.attempts == best.attempts]
    )
    problem = next((run.store_problem for run in latest if run.store_problem), None)
    best = replace(
        best,
        saves=furthest.saves,
        saved_at=furthest.saved_at,
        store_problem=problem,
        risk=next((run.risk for run in latest if run.risk), None),
        stored=best.over and not problem and any(run.stored for run in latest),
        stored_bytes=next(
            (run.stored_bytes for run in (best, *reports) if run.stored_bytes is not None), None
        ),
    )
    step = max((run.step for run in reports if run.attempts == best.attempts and run.step), default=best.step)
    return replace(best, step=step, barren=furthest.barren, unexplained=furthest.unexplained)


def reconcile_all(reports: Iterable[RunInfo]) -> list[RunInfo]:
    """Each run once, oldest first."""
    by_run: dict[str, list[RunInfo]] = {}
    for run in reports:
        by_run.setdefault(run.id, []).append(run)
    return sorted((reconcile(of) if of[1:] else of[0] for of in by_run.values()), key=lambda run: run.created)


def of_ticket(ticket: Ticket, reports: Sequence[RunInfo], absent: Sequence[str]) -> RunInfo | None:
    """A queued run's attempt, or None if that has not begun. `absent` nodes are gone or silent."""
    current = [run for run in reports if run.attempts >= ticket.due_attempt]
    if not (current or ticket.is_begun):
        return None
    run = reconcile(current) if current else ticket.about
    if absent:
        return with_lost_node(run, absent[0])
    # Where a supervisor was killed while it started the runners, those that had started miss the others.
    if not current or (run.state == "failed" and not (ticket.is_begun or run.cause or run.launched_at)):
        return ended(run, "interrupted", "its start was cut short")
    return run


def with_queue(known: Sequence[RunInfo], queue: QueueView, can_run: bool, can_replace: bool) -> list[RunInfo]:
    """All runs, oldest first. The queue knows of more, and that an interrupted one is not over."""
    runs = {run.id: run for run in known}
    for last in sorted(queue.ended, key=lambda run: (run.attempts, run.ended)):
        run = runs.get(last.id, last)
        is_unsettled = run is last or (run.over and not (run.attempts and is_final(run)))
        if run.attempts <= last.attempts and is_unsettled:
            runs[last.id] = replace(ended(run, last.state, last.reason), ended=run.ended or last.ended)
    for ticket in queue.tickets:
        run = runs.get(ticket.id, ticket.about)
        if run.attempts >= ticket.due_attempt and (run.state == "running" or is_final(run)):
            continue
        why, needs_person = waits_for(ticket, queue.status, can_run, can_replace)
        if not (run.attempts and run.over and needs_person) or _lacks_secrets(ticket, queue.status):
            run = replace(run, state="queued", exit_code=None, ended=None, reason=why, store_problem=None)
        elif run.state == "interrupted" and why:
            run = replace(run, reason=f"{run.reason}; {why}")
        runs[ticket.id] = run
    return sorted(runs.values(), key=lambda run: run.created)


def with_chains(known: Sequence[RunInfo]) -> list[RunInfo]:
    """The runs, oldest first, with the reason why one that follows others has not started."""
    runs = {run.id: run for run in known}
    for run in (run for run in known if run.after and not run.attempts):
        earlier = [runs[one] for one in run.after if one in runs and runs[one].state != "succeeded"]
        if run.state == "interrupted" and (short := next((one for one in earlier if one.over), None)):
            runs[run.id] = ended(run, "failed", why_not_started(short.id, short.state))
        elif run.state == "queued" and earlier and (run.batch or not run.reason):
            runs[run.id] = replace(run, reason=f"run {earlier[0].id} has yet to succeed")
    return list(runs.values())


def waits_for(
    ticket: Ticket, status: SupervisorStatus | None, can_run: bool, can_replace: bool
) -> tuple[str | None, bool]:
    """Why a run in the queue is not going, and whether that takes a person.

    The cluster `can_run` if all of its hosts do, and `can_replace` nodes if it is unattended.
    """
    if not status:
        return "the queue is at rest. `ec2ddp up` lets it go on", True
    if _lacks_secrets(ticket, status):
        names = ", ".join(name for name in ticket.secrets if name != REGISTRY_LOGIN)
        first = f"Export {names}, and run" if names else "Run"
        return f"a restart has lost its secrets. {first} `ec2ddp resume {ticket.id}`", True
    return status.note, status.is_stuck or (bool(status.doomed or not can_run) and not can_replace)


def _lacks_secrets(ticket: Ticket, status: SupervisorStatus | None) -> bool:
    return bool(status and ticket.secrets and ticket.group not in status.groups)


class BatchSigns(NamedTuple):
    """What a scheduler and a run's folder show of its job, apart from what its runners have recorded."""

    # How the scheduler lists the job, and why it waits. A job that is about to be listed is "queued".
    listed: Literal["queued", "running", "suspended"] | None = None
    why: str | None = None
    has_started: bool = False
    is_stopped: bool = False
    # Why the batch script has started no runner, or will start none again.
    problem: str | None = None


def under_scheduler(filed: RunInfo, record: RunInfo | None, signs: BatchSigns) -> RunInfo:
    """A run that was `filed` with a scheduler, by node0's record and the other signs."""
    run = replace(record or filed, batch=filed.batch, created=filed.created)
    if run.state == "succeeded":
        return run
    has_ended = signs.problem or (run.over if record else signs.is_stopped)
    # The scheduler may yet start it again, or deliver output that holds the cause of a failure.
    if signs.listed and not (has_ended and run.batch and run.batch.in_allocation):
        why = {"queued": signs.why, "suspended": "the scheduler has suspended it"}.get(signs.listed)
        state: State = "queued" if signs.listed == "queued" else "running"
        return replace(run, state=state, exit_code=None, ended=None, reason=why or None)
    if record and run.active and signs.has_started:  # Its runner has answered.
        return run
    if signs.is_stopped:
        return replace(run, state="stopped", exit_code=run.exit_code or 1)
    if signs.problem:
        return ended(run, "interrupted" if run.state == "interrupted" else "failed", signs.problem)
    if record:
        cut = "its job ended early, for its walltime, a lost node or a cancel from elsewhere"
        return replace(run, state=run.state if run.over else "interrupted", reason=run.reason or cut)
    unseen = f"it never started. It was cancelled, or the nodes cannot see {run.folder} (see --workdir)"
    return ended(run, "interrupted", unseen)
