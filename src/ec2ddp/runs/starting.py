"""Starts a job's runs, or resumes ended ones: at once, or by way of the queue."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.files.documents import write_json
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.client import begin_call
from ec2ddp.core.run import goodput
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.job import FROM_RUN, ResolvedJob
from ec2ddp.core.run.plan import Attempt, Plan
from ec2ddp.core.run.queue import Ticket
from ec2ddp.errors import Ec2ddpError, HostError, SettingError, UnreachableError
from ec2ddp.model.cluster import Cluster
from ec2ddp.model.cost import times
from ec2ddp.model.runs import is_of
from ec2ddp.model.units import count, format_size, format_time
from ec2ddp.node.agent import removal, run_calls
from ec2ddp.node.attempts import (
    AttemptChanges,
    Nodes,
    describe_attempt,
    first_attempt,
    next_attempt,
    probe_node,
)
from ec2ddp.node.environment.container import check_image
from ec2ddp.node.environment.reuse import deployed_build
from ec2ddp.node.planning import planner
from ec2ddp.node.planning.planner import NodeFacts
from ec2ddp.node.saves import run_index
from ec2ddp.node.supervisor import queue_calls
from ec2ddp.remote.session import Session
from ec2ddp.runs import deploying, querying, queueing
from ec2ddp.runs.deploying import HeadStart
from ec2ddp.runs.following import tail_offsets
from ec2ddp.runs.inputs import Chain, chain_of, gather, names_runs, still_awaited, warn_of_edits
from ec2ddp.runs.origins import locate, with_origin, within_reach
from ec2ddp.runs.project import Project
from ec2ddp.runs.registries import login_for
from ec2ddp.runs.resolving import (
    check_for_cluster,
    check_runnable,
    files_of,
    resolve,
    secret_values,
    secrets_of,
    with_fixed_finish,
)
from ec2ddp.runs.shell_jobs import warn_if_alone
from ec2ddp.runs.storing import equip, store_at, store_data
from ec2ddp.runs.sweep import variants
from ec2ddp.settings.job import Job

MAX_ANNOUNCED = 10
# Stands in for a node while all are being replaced. A runner builds its own plan anyway.
_ANY_NODE = NodeFacts("python", None, None, ".", [], None, None, 0, [])


def look_at_nodes(session: Session, job: ResolvedJob, console: Console) -> tuple[Nodes, int]:
    """What the nodes that the job may use are like, and how many GPUs each has."""
    cluster, client = session.open().cluster, session.node_client()
    hosts = cluster.nodes[: 1 if job.head_only and not job.gpus_per_run else None]
    found, errors = session.each_that_answers(
        [host for host in hosts if host.state == "running" or not cluster.unattended],
        lambda host: probe_node(client, host.name, *job.interpreter),
    )
    for error in errors.values():
        if not (cluster.unattended and isinstance(error, UnreachableError)):
            raise error
    if not (nodes := {host.name: facts for host, facts in found.items()}):  # All are being replaced.
        return {}, cluster.gpus or 0
    planner.check_nodes(job, nodes, console.warn)
    return nodes, planner.gpus_per_node(job, nodes, client.roster)


def _first_attempts(
    session: Session, job: Job, console: Console
) -> tuple[list[Attempt], Nodes, list[int] | None]:
    """Each run's first attempt, the nodes that answer, and a run's share of a node if not all of it."""
    job = with_fixed_finish(job, console)
    environment = check_for_cluster(job, console)
    nodes, gpus = look_at_nodes(session, resolve(job, environment), console)
    cluster, roster = session.cluster, session.node_client(store_at(session)).roster
    size, share, hourly_usd = 1 if job.head_only else len(cluster.nodes), None, cluster.hourly_usd
    if job.gpus_per_run:
        size, share = queueing.share_of(job.gpus_per_run, gpus, size)
        gpus = min(gpus, share[0])
        hourly_usd = times(hourly_usd, size / len(cluster.nodes) * share[0] / share[1])
    warn_if_alone(job, size, console)
    if job.sweep and job.gpus_per_run and (job.checkpoint or "").startswith(("/", "~")):
        raise SettingError(
            "checkpoint", "the sweep's runs would all write to it at once. Give a relative path."
        )
    attempts = []
    for variant in variants(job):
        resolved = resolve(variant.job, environment)
        nproc = planner.processes_per_node(resolved, gpus)
        run = replace(
            variant.run(cluster.name),
            hourly_usd=hourly_usd,
            nodes=size,
            nproc=nproc,
            cluster_id=cluster.identity,
        )
        attempts.append(describe_attempt(roster, run, resolved))
    _warn_about_finish(attempts[0].about.finish_by, cluster, console)
    return attempts, nodes, share


def _warn_about_finish(finish_by: float | None, cluster: Cluster, console: Console) -> None:
    if finish_by and cluster.deadline and cluster.deadline < finish_by:
        console.warn(
            f"the cluster's deadline, {format_time(cluster.deadline)}, comes before the finish time, "
            "so the run must be done by then. `ec2ddp extend` moves it."
        )
    if finish_by and cluster.spot and not cluster.fallback:
        console.warn(
            "it will be late if spot is out for long. `ec2ddp up --fallback on-demand` prevents that."
        )


def announce(run: RunInfo, job: ResolvedJob, verb: str, console: Console) -> None:
    shape = f"{count(run.nodes, 'node')} x {count(run.nproc, 'process')}"
    console.say(f"Run {run.id} {verb}: {job.launch_with}, {shape}")


def announce_deploy(job: Job, console: Console) -> None:
    found = files_of(job)
    found.warn(console, job.data)
    console.say(
        f"Would deploy {count(len(found.files), 'file')} ({format_size(found.size)}) from {job.folder}"
    )


def dry_run(session: Session, job: Job, console: Console) -> list[tuple[Plan, str]]:
    """Each node's plan for each run, and the same as shell text."""
    announce_deploy(job, console)
    attempts, nodes, _ = _first_attempts(session, job, console)
    project, digest = deploying.project_key(job.folder), attempts[0].job.setup_digest
    if digest and nodes:
        digest = (
            session.call(session.cluster.host(next(iter(nodes))), deployed_build, project, digest) or digest
        )
    attempts = [
        replace(one, job=replace(one.job, project_key=project, setup_digest=digest)) for one in attempts
    ]
    ranked = list(enumerate(nodes.values() or [_ANY_NODE]))[: attempts[0].about.nodes]
    plans = [(planner.build_plan(attempt, rank, node), node) for attempt in attempts for rank, node in ranked]
    return [(plan, planner.as_shell(plan, node)) for plan, node in plans]


def goes_to_queue(job: Job | ResolvedJob, is_supervised: bool) -> bool:
    return bool(is_supervised or job.gpus_per_run or job.notify or (isinstance(job, Job) and job.sweep))


def start(
    session: Session,
    job: Job,
    console: Console,
    head_start: HeadStart | None = None,
    other: Session | None = None,
    is_kept: bool = True,
) -> list[str]:
    """Start a job, or queue it if it must be, and return its runs' ids.

    A `head_start` means that the cluster was made for this job alone.
    `other` is a store besides the cluster's own, in which to look for the run that --from names.
    A run that is not `is_kept` leaves nothing in the store.
    """
    check_runnable(job)
    if is_kept and goes_to_queue(job, session.open().cluster.is_supervised):
        return enqueue(session, job, console, other)
    scanned = parallel.background(_hashed_files_of, job)
    known, origin, chain = (
        _earlier_runs(session, job, other) if is_kept else ([], None, Chain([], [], {}, []))
    )
    if chain.pending:
        return enqueue(session, job, console, other)
    [attempt], nodes, _ = _first_attempts(session, job, console)
    hosts, found = session.cluster.nodes[: attempt.about.nodes], scanned.result()
    if going := next(iter(nodes.values()), _ANY_NODE).active_runs:
        console.warn(
            f"run {going[0]} is still going on these nodes. `ec2ddp stop {going[0]}` ends it, "
            "and with --enqueue a run waits for its turn."
        )
    if not head_start:
        found.warn(console, job.data)
    [attempt] = _with_inputs(session, job, [attempt], found, chain, console)
    attempt = replace(attempt, store=attempt.store if is_kept else None)
    deploy = deploying.deploy_from_door if head_start and head_start.wait() else deploying.deploy
    # Held until the run has its copy of the code, which another `train` could otherwise change.
    with (
        within_reach(origin, known, other, console) as named,
        deploying.deploy_lock(session, found, console),
    ):
        deploy(session, hosts, found, console)
        equip(session, attempt.store, hosts, console)
        attempt = with_origin(session.disk_of(hosts[0]), attempt, job, named, known, console)
        secrets, project = secrets_of(attempt.job, session.profile), deploying.project_key(found.folder)
        about = first_attempt(session.node_client(), attempt, nodes, secrets, project)
    announce(about, attempt.job, "started", console)
    if not head_start:
        deploying.prepare_next_run(session, hosts, found)
    return [about.id]


def _hashed_files_of(job: Job) -> Project:
    found = files_of(job)
    found.tree  # noqa: B018
    return found


def _earlier_runs(
    session: Session, job: Job, other: Session | None
) -> tuple[list[RunInfo], RunInfo | Path | None, Chain]:
    """The runs that there are, what --from names, and the runs that the job must follow."""
    known = querying.survey_runs(session)[0] if names_runs(job) or not job.fresh else []
    origin = locate(job.from_run, known, other, session.owner()) if job.from_run else None
    chain = chain_of(job, known, session.owner(), origin)
    if away := next((run for run in chain.after if run.active and not is_of(run, session.cluster)), None):
        raise Ec2ddpError(
            f"Run {away.id} is {away.state} on another cluster. Queue this one there, or wait for its end."
        )
    return known, origin, chain


def _with_inputs(
    session: Session, job: Job, attempts: list[Attempt], project: Project, chain: Chain, console: Console
) -> list[Attempt]:
    """Fix the runs' inputs, and send their data and variables."""
    inputs, group = (
        gather(job, project, chain, session.owner(), session.transport.one_machine, console),
        attempts[0].about.group,
    )
    for destination, data in inputs.data.items():
        store_data(session, group, destination, data, console)
    for node in session.cluster.nodes if inputs.variables is not None else ():
        write_json(Root(node.root).variables(group), inputs.variables)
    fixed = [inputs.fix(attempt.about, attempt.job) for attempt in attempts]
    return [replace(attempt, about=run, job=one) for attempt, (run, one) in zip(attempts, fixed, strict=True)]


def enqueue(session: Session, job: Job, console: Console, other: Session | None = None) -> list[str]:
    """Store a job's runs and their code, hand them to the supervisor, and return their ids."""
    found = files_of(job)
    found.warn(console, job.data)
    with queueing.holding(session.open()):
        session.call(session.cluster.door, queue_calls.require_current)
        known, origin, chain = _earlier_runs(session, job, other)
        attempts, nodes, share = _first_attempts(session, job, console)
        _check_image(session, attempts[0].job, nodes, console)
        if job.sweep:
            console.say(f"The sweep has {count(len(attempts), 'run')}")
        attempts, cluster, at = (
            _with_inputs(session, job, attempts, found, chain, console),
            session.cluster,
            attempts[0].store,
        )
        # Where the nodes keep the saves themselves, one that is given from here lies on the first.
        is_anywhere = bool(at and at.host != cluster.nodes[0].name)
        head = queueing.queue_store(session) if is_anywhere else session.disk_of(cluster.nodes[0])
        with within_reach(origin, known, other, console) as named:
            attempts = [with_origin(head, one, job, named, known, console) for one in attempts]
        equip(session, at, [node for node in cluster.nodes if node.name in nodes], console)
        facts = next(iter(nodes.values()), _ANY_NODE)
        queueing.store_runs(session, [planner.build_plan(one, 0, facts) for one in attempts], found, console)
        is_pinned = not share or (not is_anywhere and isinstance(named, Path))
        tickets = [
            Ticket(one.about, share=share, is_pinned=is_pinned, after=chain.pending) for one in attempts
        ]
        ahead = queueing.hand_over(session, tickets, attempts[0].job, console)
    for attempt in attempts[:MAX_ANNOUNCED]:
        announce(attempt.about, attempt.job, "queued", console)
    if chain.pending:
        console.say(f"It starts once {', '.join(chain.pending[:MAX_ANNOUNCED])} has succeeded")
    elif ahead:
        console.say(f"The queue had {count(ahead, 'run')} already")
    return [attempt.about.id for attempt in attempts]


def _check_image(session: Session, job: ResolvedJob, nodes: Nodes, console: Console) -> None:
    """Check an image's name now, because a queued run pulls it when nobody is there to correct it."""
    if (image := job.docker_image) and (name := next(iter(nodes), None)):
        login = login_for(image, session.profile)
        if not session.call(session.cluster.host(name), check_image, image, login):
            raise SettingError("image", f"{name} finds no {image}. Check its name, and `docker login` here.")


def resume(
    session: Session, runs: Sequence[RunInfo], changes: AttemptChanges, console: Console
) -> dict[str, dict[str, int]]:
    """Start ended runs of one job again, and return where each one's logs stood."""
    cluster, at = session.open().cluster, store_at(session)
    equip(session, at, cluster.nodes, console)
    runs = runs if changes.gap else [goodput.without_past_finish(one, time.time()) for one in runs]
    plan, [run, *others] = queueing.plan_of(session, runs[0]), runs
    job, has_queue = plan.job, bool(others) or session.call(cluster.door, queue_calls.has_work)
    pending = [] if changes.gap else _prepare_resume(session, runs, job, console)
    has_queue = has_queue or bool(pending)
    idle = [node.name for node in cluster.nodes if node.name not in run.node_names]
    if idle and run.nodes and not (job.gpus_per_run or job.head_only or changes.gap):
        console.warn(
            f"run {run.id} keeps its {count(run.nodes, 'node')}, so {', '.join(idle)} will idle. "
            f"`ec2ddp train --from {run.id}` goes on with all of them."
        )
    if not goes_to_queue(job, cluster.is_supervised or has_queue):
        begun = next_attempt(
            session.node_client(at), run, changes, lambda job: secrets_of(job, session.profile), console
        )
        announce(begun.run, job, "started", console)
        return {run.id: begun.offsets}
    share = None
    if job.gpus_per_run:
        gpus = look_at_nodes(session, job, console)[1]
        share = queueing.share_of(job.gpus_per_run, gpus, len(cluster.nodes))[1]
    ticket = Ticket(run, share=share, after=pending, args=changes.args, gap=changes.gap)
    # One that has begun goes back to its nodes, which have its log and outputs.
    tickets = [replace(ticket, about=one, is_pinned=bool(one.attempts or not share)) for one in runs]
    offsets = {one.id: tail_offsets(session, one, 0, None) for one in runs if one.attempts}
    with queueing.holding(session):
        queueing.hand_over(session, tickets, job, console, is_first=not (others or pending))
    for one in runs[:MAX_ANNOUNCED]:
        announce(one, job, "queued", console)
    return offsets


def _prepare_resume(
    session: Session, runs: Sequence[RunInfo], job: ResolvedJob, console: Console
) -> list[str]:
    """Claim the runs for this cluster, and return those that they must still wait for."""
    run, cluster = runs[0], session.cluster
    if away := next((one for one in runs if one.active and not is_of(one, cluster)), None):
        raise Ec2ddpError(f"Run {away.id} is {away.state} on cluster {away.cluster_id}. Stop it there first.")
    known = querying.survey_runs(session)[0] if run.after and not run.launched_at else []
    pending = still_awaited(run, known)
    warn_of_edits(run, job, "train", console)
    if store := session.store:
        for one in runs:
            with contextlib.suppress(HostError):  # A bastion that is full has no rivals either.
                run_index.claim(store, one, cluster.identity)
    return pending


def run_setup_only(session: Session, run: RunInfo, job: ResolvedJob, project: str, console: Console) -> None:
    """Do a job's setup and downloads on the door ahead of time, by a run that does nothing else."""
    # Another run's outputs need no way to the internet, and may not exist yet.
    sources = {name: source for name, source in job.downloads.items() if not source.startswith(FROM_RUN)}
    if not (job.setup_digest or any("://" in source for source in sources.values())):
        return
    client, host = session.node_client(), session.cluster.door
    nodes = {host.name: probe_node(client, host.name, *job.interpreter)}
    group, run = (
        run.group,
        RunInfo(f"setup-{os.urandom(4).hex()}", run.name, run.cluster, "queued", 1, 1, run.created),
    )
    idle = replace(job, launch_with="command", command="true", args=(), wrapper=(), checkpoint_path=None)
    idle = replace(idle, resume_args=(), restarts=0, hang_timeout_s=None, downloads=sources)
    first_attempt(
        client, describe_attempt(client.roster, run, idle), nodes, secret_values(job.secret), project
    )
    try:
        with session.agent(host).talking() as wire:
            reading = begin_call(wire, run_calls.read_log, run.id, 0, True)
            ended = reading.result(lambda lines: console.say(lines.decode(errors="replace").rstrip("\n")))
    finally:
        session.call(host, run_calls.stop_runs, [run.id])
        session.call(host, removal.hand_on, run, group)
    if not ended or ended.state != "succeeded":
        raise Ec2ddpError(f"The project could not be set up, so nothing was queued. {ended and ended.reason}")
