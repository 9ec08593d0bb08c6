"""Listing and stopping runs. Their state lives on the nodes."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.forecast import Bounds, with_forecasts
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.queue import QueueView
from ec2ddp.core.store.protocol import copy_key
from ec2ddp.errors import Ec2ddpError, HostKeyError, UnreachableError
from ec2ddp.model.cluster import BASTION, Host, node_name
from ec2ddp.model.runs import is_of, is_own, running_nodes
from ec2ddp.node.agent import run_calls
from ec2ddp.node.agent.runner_calls import take_stacks
from ec2ddp.node.output.stacks import StackGroup, grouped
from ec2ddp.node.runs.records import STATE
from ec2ddp.node.saves.run_index import list_stored_runs, stored_runs
from ec2ddp.node.supervisor import queue_calls
from ec2ddp.remote.session import Session


def survey_runs(
    session: Session, with_bucket: bool = True, only: str | None = None
) -> tuple[list[RunInfo], list[Ec2ddpError]]:
    """The runs, oldest first, and why some host that may know of more could not be asked.

    With `only`, no other record than that of the run with this id is read.
    """
    cluster = session.open().cluster
    in_bucket = (
        parallel.background(stored_runs, session.bucket, only) if cluster.store and with_bucket else None
    )
    door = cluster.store_host
    # What a stopped node holds is in the store too.
    has_store = cluster.store or (door and door.name == BASTION)
    absent = ("missing", "stopping", "stopped") if has_store else ("missing",)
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
        own = session.call(host, run_calls.list_runs, only) if host.name != BASTION else []
        return own, session.call(host, list_stored_runs, only) if host == door else []

    answers, errors = session.each_that_answers([host for host in hosts if host not in unasked], ask)
    errors |= unasked
    if any(isinstance(error, UnreachableError) for error in errors.values()):
        session.refresh()  # If it is gone for good, nothing need wait for it again.
        gone = {host.name for host in session.cluster.hosts if host.state == "missing"}
        errors = {host: error for host, error in errors.items() if host.name not in gone}
    for error in errors.values():
        if not (answers or queue.tickets) or isinstance(error, HostKeyError):
            raise error

    def is_awaited_elsewhere(copy: RunInfo) -> bool:
        """Nothing renews a queued run's copy, and only its owner can tell that its cluster is gone."""
        return copy.state == "queued" and not is_of(copy, cluster) and not is_own(copy, session.owner())

    stored = [
        *(run for _, runs in answers.values() for run in runs),
        *(in_bucket.result() if in_bucket else ()),
    ]
    copies = [
        replace(copy, ended=None)
        if is_awaited_elsewhere(copy)
        else lifecycle.in_store(copy, is_of(copy, cluster), time.time())
        for copy in sorted(stored, key=lambda run: -(run.ended or 0))  # The later one knows more.
    ]
    known = lifecycle.reconcile_all([*(run for runs, _ in answers.values() for run in runs), *copies])
    runs = lifecycle.with_queue(known, queue, cluster.state == "running", cluster.unattended)
    runs = lifecycle.with_chains(runs)
    here = [run for run in runs if run.active and is_of(run, cluster)]
    bounds = Bounds(len(cluster.nodes), cluster.deadline, cluster.worst_hourly_usd)
    forecast = {run.id: run for run in with_forecasts(here, queue.tickets, bounds, time.time())}
    return [forecast.get(run.id, run) for run in runs if only in (None, run.id)], list(errors.values())


def stop(session: Session, ids: Sequence[str], console: Console) -> None:
    cluster = session.open().cluster
    nodes = [node for node in cluster.nodes if node.state == "running"]
    doors = [host for host in cluster.running if host == cluster.door]
    withdrawn = session.each_that_answers(
        doors, lambda door: session.call(door, queue_calls.withdraw, list(ids))
    )[0]
    for run in (run for runs in withdrawn.values() for run in runs if cluster.store and not run.attempts):
        state = {
            "state": run.state,
            "exit_code": run.exit_code,
            "reason": run.reason,
            "ended": run.ended,
            "stored": True,
        }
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
