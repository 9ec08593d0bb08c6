"""Starting one attempt of a run. The laptop and the supervisor both do it, from data and the nodes alone."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Callable, Dict, NamedTuple, Protocol, Sequence

from ec2ddp.core.files.listing import Listing
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc import transfer
from ec2ddp.core.rpc.client import NodeClient
from ec2ddp.core.run import goodput
from ec2ddp.core.run.goodput import Gap
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.job import ResolvedJob
from ec2ddp.core.run.plan import Attempt, Peer
from ec2ddp.core.run.roster import Roster
from ec2ddp.core.store.folder import lend
from ec2ddp.errors import BarrenError, Ec2ddpError, HostError
from ec2ddp.node.agent import run_calls
from ec2ddp.node.agent.runner_calls import open_run, probe, start_run
from ec2ddp.node.planning import planner
from ec2ddp.node.planning.planner import NodeFacts
from ec2ddp.node.runner.messages import Opening, Start
from ec2ddp.node.runs.stored_copy import restore_run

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


def probe_nodes(client: NodeClient, names: Sequence[str], python: str | None, activate: str | None) -> Nodes:
    roster = client.roster
    return client.each(
        names,
        lambda name: client.call(name, probe, roster.member(name).address, python, activate, roster.python),
    )


def describe_attempt(roster: Roster, run: RunInfo, job: ResolvedJob) -> Attempt:
    """All but its token and ports."""
    # mpirun would merge hosts of one address, so nodes on one machine go by their names.
    peers = [
        Peer(node.name, node.address, 0, node.name if roster.one_machine and rank else node.address)
        for rank, node in enumerate(map(roster.member, run.node_names))
    ]
    shares = (len(roster.nodes) if job.gpus_per_run else run.nodes) * roster.one_machine
    return Attempt(
        run,
        job,
        peers,
        "",
        USUAL_PORT,
        roster.store,
        roster.ephemeral,
        False,
        None,
        roster.like,
        shares,
        [],
        roster.gpus,
    )


def begin_attempt(
    client: NodeClient, attempt: Attempt, nodes: Nodes, secrets: dict[str, str], project: str | None = None
) -> None:
    run_id, token = attempt.about.id, os.urandom(16).hex()
    openings = {
        peer.name: Opening(peer.address, token, project, bool(attempt.about.batch)) for peer in attempt.peers
    }
    ports = client.each(openings, lambda name: client.call(name, open_run, run_id, openings[name]))
    peers = [replace(peer, port=ports[peer.name].runner) for peer in attempt.peers]
    attempt = replace(attempt, peers=peers, token=token, master_port=ports[peers[0].name].master)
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
    job, known = replace(plan.job, nproc_per_node=plan.nproc, args=args), _best_known(run, stored)
    if changes.gap and known.barren >= goodput.MAX_BARREN_ATTEMPTS:
        raise BarrenError(f"{run.reason}. {goodput.GIVEN_UP}")
    going_on = (
        goodput.after_failure(known, changes.gap) if changes.gap else goodput.after_pause(known, time.time())
    )
    about = replace(
        plan.about,
        **goodput.carried(going_on),
        args=list(args),
        cluster=client.roster.cluster,
        hosts=run.hosts,
    )
    nodes = probe_nodes(client, about.node_names, *job.interpreter)
    for warning in planner.check_nodes(job, nodes):
        log.warn(warning)
    deployed = max((one.deployed for one in stored.values()), key=len)
    if deployed or not job.command:  # Shell text may have come from an empty folder.
        _complete_code(client, run.id, about.node_names, deployed)
    attempt = replace(
        describe_attempt(client.roster, about, job),
        is_resumed=bool(known.attempts),
        origin=plan.origin,
        slots=plan.slots if changes.slots is None else changes.slots,
    )
    begin_attempt(client, attempt, nodes, secrets(job))
    return StartedAttempt(about, {name: one.log_size for name, one in stored.items()})


def _recall(
    client: NodeClient, run: RunInfo, names: list[str], log: ProgressLog
) -> dict[str, run_calls.RunOnNode]:
    """A node that lacks the run gets its part from the store."""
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


def _best_known(run: RunInfo, stored: dict[str, run_calls.RunOnNode]) -> RunInfo:
    """A copy from the store may be older than what a node that has survived knows, or newer."""
    reports = [run, *(one.run for one in stored.values() if one.run)]
    furthest = max(reports, key=lambda one: one.saves)
    best = max(reports, key=lambda one: (one.attempts, bool(one.started), bool(one.launched_at)))
    barren = furthest.barren if furthest.saves > best.saves else best.barren
    return replace(best, saves=furthest.saves, saved_at=furthest.saved_at, barren=barren)


def _complete_code(client: NodeClient, run_id: str, names: list[str], deployed: Listing) -> None:
    """A new node gets the run's code from another node, because the laptop's may have changed since."""
    work = Root(".").run(run_id).work
    present = client.each(names, lambda name: client.call(name, transfer.list_folder, work))
    holder = max(names, key=lambda name: len(deployed.keys() & present[name].keys()))
    if not (code := {path: entry for path, entry in present[holder].items() if path in deployed}):
        raise Ec2ddpError(
            f"Neither a node nor the store has the code of {run_id}. Use `ec2ddp train --from`."
        )
    wants = {name: {path: code[path] for path in code.keys() - present[name].keys()} for name in names}
    copy_between(client, holder, work, wants)
    client.each(
        filter(wants.get, names), lambda name: client.call(name, run_calls.write_deployed, run_id, deployed)
    )


def copy_between(client: NodeClient, holder: str, folder: str, wants: dict[str, Listing]) -> None:
    def pull(name: str) -> None:
        if not client.call(name, transfer.pull, offer, folder, wants[name], folder):
            raise HostError(name, f"it could not copy {folder} from {holder}. Run `ec2ddp doctor`.")

    if any(wants.values()):
        offer = client.call(holder, transfer.offer, client.roster.member(holder).address)
        client.each(filter(wants.get, wants), pull)
