"""Starting a run on the nodes, or taking up one that was interrupted."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from ec2ddp import parallel, planning, project, runs, transfer
from ec2ddp.cluster import Host
from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError
from ec2ddp.job import Job, Variant, check_runnable, secret_values, variants
from ec2ddp.node import files
from ec2ddp.node.plan import Plan, plan_from_record
from ec2ddp.planning import Node
from ec2ddp.preloading import Preload
from ec2ddp.session import Session
from ec2ddp.units import count, format_size

DRY_RUN_PORT = 29500


def scan(job: Job) -> project.Project:
    """The files to deploy, once it is clear that the job can run from them."""
    check_runnable(job)
    found = project.scan(job.folder)
    found.require(job.script and job.entry[0], job.requirements_file)
    return found


def probe(session: Session, hosts: Sequence[Host], python: str | None, activate: str | None) -> list[Node]:
    def ask(host: Host) -> Node:
        wishes = {"python": python, "activate": activate, "preferred": session.preferred_python}
        return Node(host, **session.call(host, "probe", address=host.address, **wishes))

    return parallel.each(ask, hosts)


def _checked_nodes(session: Session, run: planning.Run, size: int | None, console: Console) -> list[Node]:
    job = run.job
    hosts = session.cluster.nodes[: 1 if job.head_only else size]
    nodes = probe(session, hosts, job.python, job.activate)
    for warning in planning.check_nodes(job, nodes, bool(run.setup_digest), run.after):
        console.warn(warning)
    planning.processes_per_node(job, session.cluster, nodes)
    return nodes


def _new_run(session: Session, variant: Variant, digest: str | None, after: Sequence[str]) -> planning.Run:
    job = variant.job
    about = {
        "id": variant.id,
        "name": job.name,
        "cluster": session.cluster.name,
        "created": time.time(),
        "args": list(job.args),
        "sweep": variant.sweep_id,
        "params": dict(variant.params),
        "lineage": job.lineage(variant.params) if job.checkpoint_path else None,
        "hourly_usd": session.cluster.hourly_usd,
    }
    return planning.Run(about, job, digest, job.requirements_file, after=after)


def announce_deploy(job: Job, console: Console) -> None:
    found = scan(job)
    found.warn_if_big(console)
    console.say(
        f"Would deploy {count(len(found.files), 'file')} ({format_size(found.size)}) from {job.folder}"
    )


def dry_run(session: Session, job: Job, console: Console) -> list[tuple[Plan, Node]]:
    announce_deploy(job, console)
    planned = [_new_run(session, variant, project.setup_digest(job), ()) for variant in variants(job)]
    nodes = _checked_nodes(session.open(), planned[0], None, console)
    return [
        pair
        for run in planned
        for pair in zip(
            planning.build_plans(run, session.cluster, nodes, [0] * len(nodes), DRY_RUN_PORT),
            nodes,
            strict=True,
        )
    ]


def start(session: Session, job: Job, console: Console, preload: Preload | None = None) -> list[str]:
    """Deploy, and start the job's runs. A sweep's runs queue on the nodes. Returns their ids.

    A `preload` means that the cluster was made for this job alone.
    """
    check_runnable(job)
    scanned = parallel.background(scan, job)
    digest, wanted = project.setup_digest(job), variants(job)
    ids = [variant.id for variant in wanted]
    session.open()
    planned = [_new_run(session, variant, digest, ids[:index]) for index, variant in enumerate(wanted)]
    nodes = _checked_nodes(session, planned[0], None, console)
    hosts, found = [node.host for node in nodes], scanned.result()
    if not preload:
        found.warn_if_big(console)
    earlier = runs.list_runs(session, hosts) if job.checkpoint_path and not job.fresh else []
    for destination, source in job.local_data.items():
        transfer.push(session, source, destination.rstrip("/"), console)
    key = transfer.project_key(found)
    deploy = transfer.deploy_from_door if preload and preload.wait() else transfer.deploy
    # Held until each run has its copy of the code, which another `train` could otherwise change.
    with transfer.deploy_lock(session, found):
        deploy(session, hosts, found, console)
        for run in planned:
            ended = [old for old in earlier if old.lineage == run.about["lineage"] and not old.active]
            if ended:
                console.say(
                    f"Taking over {job.checkpoint_path} from run {ended[-1].id} (--fresh starts anew)"
                )
            _launch(session, run, nodes, console, project=key, inherit=ended[-1].id if ended else None)
    if not preload:
        transfer.prepare_next_run(session, hosts, found)
    return ids


def resume(session: Session, run_id: str, after: Sequence[str], console: Console) -> dict[str, int]:
    """Start an ended run again, with its own code and checkpoint. Returns where each node's log stood."""
    cluster = session.open().cluster
    stored = session.each(cluster.nodes, lambda host: session.call(host, "read_run", run=run_id))
    holder = next((host for host in cluster.nodes if stored[host]["plan"]), None)
    if not holder:
        raise Ec2ddpError(f"No node has run {run_id} any more. Start it anew with `ec2ddp train`.")
    old = plan_from_record(stored[holder]["plan"])
    if len(old.peers) > len(cluster.nodes):
        raise Ec2ddpError(
            f"Run {run_id} needs {len(old.peers)} nodes. Run `ec2ddp up --nodes {len(old.peers)}`."
        )
    digest, requirements = (old.setup.digest, old.setup.requirements) if old.setup else (None, None)
    job = replace(Job(**old.job), nproc_per_node=old.nproc)
    run = planning.Run(old.about, job, digest, requirements, after=after)
    nodes = _checked_nodes(session, run, len(old.peers), console)
    _complete_code(session, run_id, [node.host for node in nodes], stored[holder]["deployed"])
    _launch(session, run, nodes, console, project=None, inherit=None)
    return {host.name: stored[host]["log_size"] for host in cluster.nodes}


def _complete_code(session: Session, run_id: str, hosts: list[Host], deployed: files.Listing) -> None:
    """A new node gets the run's code from another node, because the laptop's may have changed since."""
    work = transfer.ROOT.run(run_id).work
    present = session.each(hosts, lambda host: session.call(host, "list", folder=work))
    holder = max(hosts, key=lambda host: len(deployed.keys() & present[host].keys()))
    code = {name: entry for name, entry in present[holder].items() if name in deployed}
    wants = {host: {name: code[name] for name in code.keys() - present[host].keys()} for host in hosts}
    transfer.copy_between(session, holder, work, wants, work)
    for host in filter(wants.get, hosts):
        session.call(host, "write_deployed", run=run_id, listing=deployed)


def _launch(session: Session, run: planning.Run, nodes: list[Node], console: Console, **source: Any) -> None:
    run, run_id = replace(run, token=os.urandom(16).hex()), run.about["id"]
    secrets = secret_values(run.job.secret)
    if session.cluster.spot:
        session.agent(session.cluster.door)  # Puts the code there that receives the mirror.
    request = {"run": run_id, "token": run.token, "checkpoint": run.job.checkpoint_path, **source}
    opened = parallel.each(
        lambda node: session.call(node.host, "open_run", address=node.host.address, **request), nodes
    )
    ports = [answer["port"] for answer in opened]
    plans = planning.build_plans(run, session.cluster, nodes, ports, opened[0]["master_port"])
    parallel.each(
        lambda plan: session.call(
            nodes[plan.node_rank].host, "start_run", run=run_id, plan=asdict(plan), secrets=secrets
        ),
        plans,
    )
    shape = f"{count(len(nodes), 'node')} x {count(plans[0].nproc, 'process')}"
    console.say(f"Run {run_id} {'queued' if run.after else 'started'}: {run.job.launch_with}, {shape}")
