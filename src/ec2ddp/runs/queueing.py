"""Putting runs in the cluster's queue, and keeping its supervisor informed."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ec2ddp.console import Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.job import CREDENTIALS, WEBHOOK, ResolvedJob
from ec2ddp.core.run.plan import PLAN, Plan
from ec2ddp.core.run.queue import Ticket
from ec2ddp.core.run.variables import is_credential
from ec2ddp.core.store.protocol import Store, copy_key, read_document
from ec2ddp.errors import Ec2ddpError, SettingError
from ec2ddp.model.cluster import node_name
from ec2ddp.model.runs import running_nodes
from ec2ddp.model.units import count
from ec2ddp.node.agent import run_calls
from ec2ddp.node.saves.stored_copy import store_waiting
from ec2ddp.node.supervisor import queue_calls, spare_queue
from ec2ddp.node.supervisor.config import SupervisorConfig
from ec2ddp.node.supervisor.listener import close_listener, open_listener
from ec2ddp.remote.session import Session
from ec2ddp.runs.project import Project
from ec2ddp.runs.resolving import secrets_of
from ec2ddp.runs.storing import store_at, store_tree


def share_of(gpus_per_run: int, gpus: int, size: int) -> tuple[int, list[int]]:
    """How many nodes a run takes, and its `Ticket`'s share of each. A node without GPUs counts as one."""
    each = gpus or 1
    nodes, rest = divmod(gpus_per_run, each)
    if nodes and (rest or nodes > size):
        has = f"{count(size, 'node')} with {count(gpus, 'GPU')} each"
        raise SettingError(
            "gpus_per_run", f"a run takes a part of one node, or whole ones, and there are {has}."
        )
    return nodes or 1, [min(gpus_per_run, each), each]


def queue_store(session: Session) -> Store:
    """Where queued runs are kept: the store, or where there is none the door's disk."""
    return session.store or session.disk_of(session.cluster.door)


@contextlib.contextmanager
def holding(session: Session) -> Iterator[None]:
    """Keep the supervisor from taking an empty queue for the end of the work."""
    session.call(session.cluster.door, queue_calls.hold, True)
    try:
        yield
    except Ec2ddpError:
        session.drop(session.cluster.door)  # The hold ends with its agent.
        raise
    with contextlib.suppress(Ec2ddpError):
        session.call(session.cluster.door, queue_calls.hold, False)


def store_runs(session: Session, plans: list[Plan], project: Project, console: Console) -> None:
    store_tree(queue_store(session), plans[0].about.group, "the code", project.tree, console)
    if not session.cluster.store:
        return session.call(session.cluster.door, queue_calls.file_runs, plans)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda plan: store_waiting(session.bucket, plan), plans))
    return None


def hand_over(
    session: Session, tickets: Sequence[Ticket], job: ResolvedJob, console: Console, is_first: bool = False
) -> int:
    """Give the supervisor some runs and their secrets. Returns how many others it has."""
    secrets, group = secrets_of(job, session.profile), os.urandom(8).hex()
    needed = [name for name in secrets if name != WEBHOOK]
    if session.transport.one_machine and (own := {n: v for n, v in os.environ.items() if is_credential(n)}):
        secrets[CREDENTIALS] = json.dumps(own)
    grouped = [replace(ticket, group=group, secrets=needed) for ticket in tickets]
    return session.call(
        session.cluster.door, queue_calls.hand_over, _config(session, console), grouped, secrets, is_first
    )


def wake(session: Session, console: Console) -> bool:
    """Let the queue go on after the cluster's hosts have changed. Returns whether there is one."""
    if has_work := session.call(session.cluster.door, queue_calls.has_work):
        with holding(session):
            session.call(session.cluster.door, queue_calls.configure, _config(session, console))
    return has_work


def take_back(session: Session, console: Console) -> None:
    """Give a new bastion the queue of which a node has kept a copy."""
    cluster, at = session.cluster, store_at(session)
    if not at:
        return
    spares = session.each(cluster.nodes, lambda node: session.call(node, spare_queue.give_back, at))
    going = {run.id for node in cluster.nodes for run in session.call(node, run_calls.list_runs)}
    if tickets := sorted(
        {t.id: t for part in spares.values() for t in part}.values(), key=lambda t: t.number
    ):
        session.call(cluster.door, queue_calls.take_back, tickets, list(going))
        console.say(f"The new bastion has the queue's {count(len(tickets), 'run')} back")


def _config(session: Session, console: Console) -> SupervisorConfig:
    """Get the nodes ready for a supervisor of this version, and return what it must know."""
    cluster, roster = session.cluster, session.node_client(store_at(session)).roster
    listening = [cluster.host(node.name) for node in roster.nodes if node.way == "post"]
    supervisor = session.call(cluster.door, queue_calls.end_if_outdated)
    if supervisor == "outdated":
        console.warn("the supervisor holds secrets of unfinished runs, so it keeps its old version.")
    if supervisor == "absent":  # Listeners must have the supervisor's version.
        session.each(listening, lambda node: session.call(node, close_listener))
    posts = session.each(listening, lambda node: session.call(node, open_listener, node.address))
    nodes = [replace(node, post=posts.get(cluster.host(node.name))) for node in roster.nodes]
    return SupervisorConfig(
        replace(roster, nodes=nodes),
        cluster.is_metered,
        cluster.when_done,
        cluster.wait_until,
        cluster.worst_hourly_usd,
    )


def plan_of(session: Session, run: RunInfo) -> Plan:
    for node in running_nodes(session.cluster, run):
        if plan := session.call(node, run_calls.read_run, run.id).plan:
            return plan
    if plan := read_document(queue_store(session), f"{copy_key(node_name(0), run.id)}/plan.json", PLAN):
        return plan
    raise Ec2ddpError(f"No node has run {run.id} any more. Start it anew with `ec2ddp train`.")
