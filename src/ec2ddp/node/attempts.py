"""Starting one attempt of a run. The laptop and the supervisor both do it, from data and the nodes alone."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from typing import Callable, Dict, NamedTuple, Protocol, Sequence

from ec2ddp.core.files.listing import Listing
from ec2ddp.core.rpc import transfer
from ec2ddp.core.rpc.client import NodeClient
from ec2ddp.core.run import goodput, lifecycle
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.job import ResolvedJob
from ec2ddp.core.run.markets import ON_DEMAND, MarketUse
from ec2ddp.core.run.outcomes import Gap
from ec2ddp.core.run.plan import Attempt, Peer
from ec2ddp.core.run.roster import Roster
from ec2ddp.core.store import pool
from ec2ddp.core.store.folder import lend
from ec2ddp.core.store.protocol import POOL, saves_key
from ec2ddp.errors import Ec2ddpError, HostError
from ec2ddp.node.agent import run_calls
from ec2ddp.node.agent.runner_calls import open_run, probe, start_run
from ec2ddp.node.environment.reuse import choose_build
from ec2ddp.node.planning import planner
from ec2ddp.node.planning.planner import NodeFacts
from ec2ddp.node.runner.messages import Opening, Start
from ec2ddp.node.runs import run_code
from ec2ddp.node.saves.stored_copy import restore_run

# What a dry run shows in place of the port that the head's runner picks.
USUAL_PORT = 29500
Nodes = Dict[str, NodeFacts]


class ProgressLog(Protocol):
    def say(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...


class AttemptChanges(NamedTuple):
    """How the next attempt differs from the last."""

    args: list[str] | None = None
    slots: list[int] | None = None
    # Set where it follows a failure by itself, and not a person's `resume`.
    gap: Gap | None = None


class StartedAttempt(NamedTuple):
    run: RunInfo
    # Where each node's log stood.
    offsets: dict[str, int]


def probe_node(
    client: NodeClient, name: str, python: str | None, activate: str | None, group: str | None = None
) -> NodeFacts:
    roster = client.roster
    return client.call(name, probe, roster.member(name).address, python, activate, roster.python, group)


def checked_nodes(
    client: NodeClient, names: Sequence[str], job: ResolvedJob, log: ProgressLog, group: str | None = None
) -> Nodes:
    """What the nodes are like, once it is clear that they can run the job."""
    nodes = client.each(names, lambda name: probe_node(client, name, *job.interpreter, group))
    planner.check_nodes(job, nodes, log.warn)
    return nodes


def describe_attempt(roster: Roster, run: RunInfo, job: ResolvedJob) -> Attempt:
    """The attempt with all but its token and ports."""
    # mpirun would merge hosts of one address, so nodes on one machine go by their names.
    peers = [
        Peer(node.name, node.address, 0, node.name if roster.one_machine and rank else node.address)
        for rank, node in enumerate(map(roster.member, run.node_names))
    ]
    shares = 0 if not roster.one_machine else len(roster.nodes) if job.gpus_per_run else run.nodes
    return Attempt(
        run,
        job,
        peers,
        store=roster.store,
        ephemeral=roster.ephemeral,
        cluster=roster.like,
        shares=shares,
        gpus=roster.gpus,
        token="",
        master_port=USUAL_PORT,
        is_resumed=False,
        origin=None,
        slots=[],
    )


def first_attempt(
    client: NodeClient, attempt: Attempt, nodes: Nodes, secrets: dict[str, str], project: str | None = None
) -> RunInfo:
    """Start a new run, with a copy of the deployed `project` unless its nodes have the code already."""
    about = _with_markets(goodput.after_pause(attempt.about, time.time()), client.roster, None, None)
    _start_runners(client, replace(attempt, about=about), nodes, secrets, project)
    return about


def _start_runners(
    client: NodeClient, attempt: Attempt, nodes: Nodes, secrets: dict[str, str], project: str | None = None
) -> None:
    run_id, token = attempt.about.id, os.urandom(16).hex()
    _bring_inputs(client, attempt)
    openings = {
        peer.name: Opening(peer.address, token, project, bool(attempt.about.batch)) for peer in attempt.peers
    }
    ports = client.each(openings, lambda name: client.call(name, open_run, run_id, openings[name]))
    peers = [replace(peer, port=ports[peer.name].runner) for peer in attempt.peers]
    attempt = replace(attempt, peers=peers, token=token, master_port=ports[peers[0].name].master)
    if attempt.job.setup_digest and not attempt.is_resumed:
        store = attempt.store if attempt.store and attempt.store.host != peers[0].name else None
        digest = client.call(peers[0].name, choose_build, run_id, attempt.job.setup_digest, store)
        attempt = replace(attempt, job=replace(attempt.job, setup_digest=digest))
    starts = {name: Start(attempt, rank, nodes[name], secrets) for rank, name in enumerate(openings)}
    client.each(starts, lambda name: client.call(name, start_run, run_id, starts[name]))


def next_attempt(
    client: NodeClient,
    run: RunInfo,
    changes: AttemptChanges,
    secrets: Callable[[ResolvedJob], dict[str, str]],
    log: ProgressLog,
) -> StartedAttempt:
    """Start a run that the nodes or the store have, with its own code and newest save."""
    names = run.node_names or [node.name for node in client.roster.nodes]
    if not {node.name for node in client.roster.nodes}.issuperset(names):
        size = int(names[-1][len("node") :]) + 1
        raise Ec2ddpError(f"Run {run.id} needs {size} nodes. Run `ec2ddp up --nodes {size}`.")
    stored = _recall(client, run, names, log)
    held = max(stored.values(), key=lambda one: (bool(one.plan), one.run.attempts if one.run else 0))
    if not (plan := held.plan):
        raise Ec2ddpError(f"No node has run {run.id} any more. Start it anew with `ec2ddp train`.")
    args = plan.job.args if changes.args is None else tuple(changes.args)
    job = replace(plan.job, nproc_per_node=plan.nproc, args=args)
    # A copy from the store may be older than what a node that has survived knows, or newer.
    known = lifecycle.reconcile([run, *(one.run for one in stored.values() if one.run)])
    known = replace(known, cause=run.cause if known.attempts == run.attempts else None)
    going_on = (
        goodput.after_failure(known, changes.gap) if changes.gap else goodput.after_pause(known, time.time())
    )
    about = replace(plan.about, **goodput.carried(going_on))
    about = replace(about, args=list(args), cluster=client.roster.cluster, hosts=run.hosts)
    about = replace(
        about, cluster_id=client.roster.cluster_id, inputs=about.inputs if args == plan.job.args else None
    )
    about = _with_markets(replace(about, finish_by=run.finish_by), client.roster, known.ended, changes)
    nodes = checked_nodes(client, about.node_names, job, log, about.group)
    _complete_code(client, run.id, {name: one.has_code for name, one in stored.items()})
    attempt = replace(
        describe_attempt(client.roster, about, job),
        is_resumed=bool(known.attempts),
        origin=plan.origin,
        slots=plan.slots if changes.slots is None else changes.slots,
    )
    _start_runners(client, attempt, nodes, secrets(job))
    return StartedAttempt(about, {name: one.log_size for name, one in stored.items()})


def _with_markets(
    run: RunInfo, roster: Roster, ended: float | None, changes: AttemptChanges | None
) -> RunInfo:
    """Count the nodes of the attempt that begins. The last one `ended` then, if that is known."""
    if not (roster.like.get("fallback") or run.market_use):
        return run
    now, gap = time.time(), changes.gap if changes else None
    ended = ended or (gap.noticed if gap else now)
    nodes = [
        (node.market or ON_DEMAND, max(node.launched or 0, ended) if gap else now)
        for node in map(roster.member, run.node_names)
    ]
    part = len(changes.slots) / (roster.gpus or 1) if changes and changes.slots else 1
    rates = roster.rates and roster.rates.shared(part, len(nodes) / len(roster.nodes))
    return replace(run, market_use=(run.market_use or MarketUse({}, now)).then(ended, now, nodes, rates))


def _recall(
    client: NodeClient, run: RunInfo, names: list[str], log: ProgressLog
) -> dict[str, run_calls.RunOnNode]:
    """What each node holds of the run, once those that lacked it have their part from the store."""
    stored = client.each(names, lambda name: client.call(name, run_calls.read_run, run.id))
    if not (lacking := [name for name in names if not stored[name].plan]):
        return stored
    at, door = client.roster.store, client.roster.nodes[0]
    # With no store apart from the nodes, queued runs wait on the first node's disk.
    lent = client.call(door.name, lend, door.address) if not at or at.host == door.name else None

    def restore(name: str) -> run_calls.RunOnNode:
        if run.attempts:
            log.say(f"{name}: restoring run {run.id} from the store")
        client.call(name, restore_run, at, lent, f"node{names.index(name)}", run.id)
        return client.call(name, run_calls.read_run, run.id)

    return {**stored, **client.each(lacking, restore)}


def _complete_code(client: NodeClient, run_id: str, has_code: dict[str, bool]) -> None:
    """Give new nodes the run's code from another node, because the laptop's may have changed since."""
    if not (lacking := [name for name in has_code if not has_code[name]]):
        return
    if not (holder := next(filter(has_code.get, has_code), None)):
        raise Ec2ddpError(
            f"Neither a node nor the store has the code of {run_id}. Use `ec2ddp train --from`."
        )
    tree = client.call(holder, run_code.offer_code, run_id)
    wants = client.each(lacking, lambda name: client.call(name, run_code.expect_code, run_id, tree))
    copy_between(client, holder, POOL, wants)
    client.each(lacking, lambda name: client.call(name, run_code.take_code, run_id, tree))


def _bring_inputs(client: NodeClient, attempt: Attempt) -> None:
    """Give the head the data and the earlier runs' saves that it may find only on nodes of other runs."""
    about, store, head, first = attempt.about, attempt.store, attempt.peers[0].name, client.roster.nodes[0]
    if about.batch:
        return
    is_on_nodes = not store or store.host == first.name
    if about.data and first.name not in about.node_names and not (store and store.url):
        with contextlib.suppress(*[] if is_on_nodes else [HostError]):  # The bastion has it, if it had room.
            lent = client.call(first.name, lend, first.address)
            for key in about.data.values():
                client.call(head, pool.borrow_tree, lent, about.id, key)
    for folder in map(saves_key, about.needs if is_on_nodes and client.roster.nodes[1:] else ()):
        names = [node.name for node in client.roster.nodes]
        held = client.each(names, lambda name: client.call(name, transfer.list_folder, folder))  # noqa: B023
        holder = max(names, key=lambda name: len(held[name]))
        copy_between(
            client,
            holder,
            folder,
            {head: {n: held[holder][n] for n in held[holder].keys() - held[head].keys()}},
        )


def copy_between(client: NodeClient, holder: str, folder: str, wants: dict[str, Listing]) -> None:
    if any(wants.values()):
        source = client.call(holder, transfer.offer, client.roster.member(holder).address)
        if failed := transfer.spread(client, source, folder, wants):
            raise HostError(failed[0], f"it could not copy {folder} from {holder}. Run `ec2ddp doctor`.")
