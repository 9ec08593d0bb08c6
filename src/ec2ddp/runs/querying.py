"""Listing and stopping runs. Their state lives on the nodes."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.job import REGISTRY_LOGIN
from ec2ddp.core.run.queue import QueueView, SupervisorStatus, Ticket
from ec2ddp.core.store.protocol import copy_key
from ec2ddp.errors import Ec2ddpError, HostKeyError, UnreachableError
from ec2ddp.model.cluster import BASTION, Cluster, Host, node_name
from ec2ddp.model.runs import running_nodes
from ec2ddp.node.agent import run_calls
from ec2ddp.node.agent.runner_calls import take_stacks
from ec2ddp.node.output.stacks import StackGroup, grouped
from ec2ddp.node.runs.records import STATE
from ec2ddp.node.runs.stored_copy import list_stored_runs, stored_runs
from ec2ddp.node.supervisor import queue_calls
from ec2ddp.node.supervisor.judging import is_final
from ec2ddp.remote.session import Session

# A run in a bucket whose copy is older than this, and whose hosts cannot be asked, has been cut off.
STALE_AFTER_S = 300


def survey_runs(session: Session, with_bucket: bool = True) -> tuple[list[RunInfo], list[Ec2ddpError]]:
    """The runs, oldest first, and why some host that may know of more could not be asked."""
    cluster = session.open().cluster
    in_bucket = parallel.background(stored_runs, session.bucket) if cluster.store and with_bucket else None
    door = cluster.store_host
    # What a stopped node holds is in the store too.
    absent = (
        ("missing", "stopping", "stopped")
        if cluster.store or (door and door.name == BASTION)
        else ("missing",)
    )
    hosts = [
        host for host in dict.fromkeys([*cluster.nodes, *filter(None, [door])]) if host.state not in absent
    ]

    # First, because a run that leaves the queue meanwhile is then on its nodes.
    doors = [host for host in cluster.running if host == cluster.door]
    queues, unasked = session.each_that_answers(
        doors, lambda host: session.call(host, queue_calls.read_queue)
    )
    queue = next(iter(queues.values()), QueueView([], [], None))

    def ask(host: Host) -> tuple[list[RunInfo], list[RunInfo]]:
        own = session.call(host, run_calls.list_runs) if host.name != BASTION else []
        return own, session.call(host, list_stored_runs) if host == door else []

    answers, errors = session.each_that_answers([host for host in hosts if host not in unasked], ask)
    errors |= unasked
    if any(isinstance(error, UnreachableError) for error in errors.values()):
        session.refresh()  # If it is gone for good, nothing need wait for it again.
        gone = {host.name for host in session.cluster.hosts if host.state == "missing"}
        errors = {host: error for host, error in errors.items() if host.name not in gone}
    for error in errors.values():
        if not (answers or queue.tickets) or isinstance(error, HostKeyError):
            raise error
    stored = [
        *(run for _, runs in answers.values() for run in runs),
        *(in_bucket.result() if in_bucket else ()),
    ]
    # The later of a run's copies knows more.
    copies = [_as_left(run, cluster) for run in sorted(stored, key=lambda run: -(run.ended or 0))]
    known = merged([*(run for runs, _ in answers.values() for run in runs), *copies])
    return with_queue(known, queue, cluster), list(errors.values())


def with_queue(known: Sequence[RunInfo], queue: QueueView, cluster: Cluster) -> list[RunInfo]:
    """The queue knows of runs that no node has yet, and that an interrupted one is not over."""
    runs = {run.id: run for run in known}
    for ended in sorted(queue.ended, key=lambda run: (run.attempts, run.ended)):
        run = runs.get(ended.id, ended)
        if run.attempts <= ended.attempts and (
            run is ended or (run.over and not (run.attempts and is_final(run)))
        ):
            ends = {"state": ended.state, "reason": ended.reason, "ended": run.ended or ended.ended}
            runs[ended.id] = replace(run, **ends, exit_code=1)  # type: ignore[arg-type]
    for ticket in queue.tickets:
        run = runs.get(ticket.id, ticket.about)
        is_current = run.attempts >= ticket.about.attempts + (not ticket.is_begun)
        if not (is_current and (run.state == "running" or is_final(run))):
            runs[ticket.id] = _as_queued(run, ticket, queue.status, cluster)
    return sorted(runs.values(), key=lambda run: run.created)


def _as_queued(run: RunInfo, ticket: Ticket, status: SupervisorStatus | None, cluster: Cluster) -> RunInfo:
    why, needs_person = waits_for(ticket, status, cluster)
    if run.attempts and run.over and needs_person and not lacks_secrets(ticket, status):
        return run if run.state != "interrupted" or not why else replace(run, reason=f"{run.reason}; {why}")
    return replace(run, state="queued", exit_code=None, ended=None, reason=why, store_problem=None)


def lacks_secrets(ticket: Ticket, status: SupervisorStatus | None) -> bool:
    return bool(status and ticket.secrets and ticket.group not in status.groups)


def waits_for(ticket: Ticket, status: SupervisorStatus | None, cluster: Cluster) -> tuple[str | None, bool]:
    """Why a run that is in the queue is not going, and whether that takes a person."""
    if not status:
        return "the queue is at rest. `ec2ddp up` lets it go on", True
    if lacks_secrets(ticket, status):
        names = ", ".join(name for name in ticket.secrets if name != REGISTRY_LOGIN)
        first = f"Export {names}, and run" if names else "Run"
        return f"a restart has lost its secrets. {first} `ec2ddp resume {ticket.id}`", True
    is_broken = bool(status.doomed) or cluster.state != "running"
    return status.note, status.is_stuck or (is_broken and not cluster.unattended)


def _as_left(copy: RunInfo, cluster: Cluster) -> RunInfo:
    """A copy of a run that was going. If it still is, a node of this cluster says so."""
    if copy.over:
        return copy
    if (copy.cluster != cluster.name or not cluster.hosts) and time.time() - (
        copy.ended or 0
    ) < STALE_AFTER_S:
        return replace(copy, ended=None)
    return replace(copy, state="interrupted", exit_code=1, reason="its nodes went down, or were lost")


def merged(reports: Sequence[RunInfo]) -> list[RunInfo]:
    """Each run once, oldest first. The first report of it counts, unless another says that it goes on."""
    runs: dict[str, RunInfo] = {}
    for run in reports:
        first = runs.setdefault(run.id, run)
        # A report from a damaged plan knows no nodes.
        chosen = run if (run.active and first.over) or not first.nodes else first
        furthest = max(first, run, key=lambda one: one.saves)
        problem = first.store_problem or run.store_problem
        runs[run.id] = replace(
            chosen, saves=furthest.saves, saved_at=furthest.saved_at, store_problem=problem
        )
    return sorted(runs.values(), key=lambda run: run.created)


def stop(session: Session, ids: Sequence[str], console: Console) -> None:
    cluster = session.open().cluster
    nodes = [node for node in cluster.nodes if node.state == "running"]
    doors = [host for host in cluster.running if host == cluster.door]
    withdrawn = session.each_that_answers(
        doors, lambda door: session.call(door, queue_calls.withdraw, list(ids))
    )[0]
    for run in (run for runs in withdrawn.values() for run in runs if cluster.store and not run.attempts):
        state = {"state": run.state, "exit_code": run.exit_code, "reason": run.reason, "ended": run.ended}
        session.bucket.write(f"{copy_key(node_name(0), run.id)}/state.json", STATE.dumps(state))
    _, errors = session.each_that_answers(
        nodes, lambda node: session.call(node, run_calls.stop_runs, list(ids))
    )
    for error in errors.values():
        if (len(errors) == len(nodes) and not any(withdrawn.values())) or not isinstance(
            error, UnreachableError
        ):
            raise error
        console.warn(f"{error} If it is alive, it stops by itself on losing the others.")


def stacks(session: Session, run: RunInfo, console: Console) -> list[StackGroup]:
    if run.state != "running":
        raise Ec2ddpError(
            f"Run {run.id} is {run.state}, so it has no stacks. `ec2ddp logs` shows what it printed."
        )
    nodes = running_nodes(session.cluster, run)
    found, errors = session.each_that_answers(nodes, lambda node: session.call(node, take_stacks, run.id))
    for error in errors.values():
        if not found:
            raise error
        console.warn(str(error))
    if not (groups := grouped([stack for part in found.values() for stack in part])):
        console.warn(f"run {run.id} has no ranks just now. It is setting up, or saving.")
    return groups
