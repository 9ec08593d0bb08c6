"""Pure: a job and what the nodes said of themselves become one plan for each node."""

import hashlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ec2ddp import launch, shell
from ec2ddp.cluster import Cluster, Host
from ec2ddp.errors import Ec2ddpError, HostError
from ec2ddp.job import Job
from ec2ddp.node.paths import Root
from ec2ddp.node.plan import Peer, Plan, Process, Setup
from ec2ddp.units import parse_duration


@dataclass(frozen=True)
class Node:
    """A host, and its answer to `probe`."""

    host: Host
    python: str
    activate: str | None
    torch: str | None
    root: str
    gpus: list[str]
    visible_gpus: str | None
    interface: str | None
    free_bytes: int
    active_runs: list[str]

    @property
    def devices(self) -> list[str]:
        if self.visible_gpus is None or not self.gpus:
            return [str(index) for index in range(len(self.gpus))]
        return [device for device in self.visible_gpus.split(",") if device not in ("", "-1")]


@dataclass(frozen=True)
class Run:
    """What one run's plans have in common."""

    about: Mapping[str, Any]
    job: Job
    setup_digest: str | None
    requirements: str | None
    token: str = ""
    after: Sequence[str] = ()


def check_nodes(job: Job, nodes: Sequence[Node], has_setup: bool, awaited: Sequence[str]) -> list[str]:
    """Raises for what cannot work, and returns warnings about what may not."""
    chosen = job.python or job.activate
    needs_torch = job.trainer or job.launch_with in ("torchrun", "launch") or not chosen
    for node in nodes:
        if not node.torch and needs_torch and not has_setup:
            raise HostError(
                node.host.name,
                f"{node.python} has no PyTorch. Install it there, choose an environment with --python or "
                "--activate, or list torch in requirements.txt.",
            )
    head, warnings = nodes[0], []
    other = next((node for node in nodes if node.torch != head.torch), None)
    if other and not has_setup:
        warnings.append(f"{head.host.name} has torch {head.torch}, but {other.host.name} has {other.torch}.")
    if going := [run_id for run_id in head.active_runs if run_id not in awaited]:
        warnings.append(f"run {going[0]} is still going on these nodes. `ec2ddp stop {going[0]}` ends it.")
    return warnings


def _devices(cluster: Cluster, nodes: Sequence[Node]) -> list[list[str]]:
    if cluster.provider != "local":
        return [node.devices for node in nodes]
    # Local nodes share this machine's GPUs, and NCCL refuses two ranks on one.
    share = len(nodes[0].devices) // len(nodes)
    return [nodes[0].devices[rank * share : (rank + 1) * share] for rank in range(len(nodes))]


def processes_per_node(job: Job, cluster: Cluster, nodes: Sequence[Node]) -> int:
    counts = [len(devices) for devices in _devices(cluster, nodes)]
    if len(set(counts)) > 1 and not job.nproc_per_node:
        listed = ", ".join(f"{node.host.name} has {n}" for node, n in zip(nodes, counts, strict=True))
        raise Ec2ddpError(f"The nodes differ in GPUs: {listed}. Choose with --nproc-per-node.")
    return job.processes_on(counts[0])


def build_plans(
    run: Run, cluster: Cluster, nodes: Sequence[Node], ports: Sequence[int], master_port: int
) -> list[Plan]:
    job = run.job
    nproc = processes_per_node(job, cluster, nodes)
    local = cluster.provider == "local"
    # mpirun would merge hosts of one address, so local nodes go by their names.
    aliases = [node.host.name if local and rank else node.host.address for rank, node in enumerate(nodes)]
    peers = [
        Peer(node.host.name, node.host.address, port, alias)
        for node, port, alias in zip(nodes, ports, aliases, strict=True)
    ]
    pushed = job.local_data
    downloads = {name: source for name, source in job.data.items() if name not in pushed}
    plans = []
    for rank, (node, devices) in enumerate(zip(nodes, _devices(cluster, nodes), strict=True)):
        setup = _setup(run, node)
        python = f"{Root(node.root).environment(setup.key)}/bin/python" if setup else node.python
        hosts = ",".join(f"{alias}:{nproc}" for alias in aliases) if rank == 0 else None
        address = nodes[0].host.address
        site = launch.Site(len(nodes), nproc, rank, address, str(master_port), python, node.interface, hosts)
        share = {"CUDA_VISIBLE_DEVICES": ",".join(devices)} if local and node.gpus else {}
        plans.append(
            Plan(
                about={**run.about, "nodes": len(nodes), "nproc": nproc},
                job=asdict(replace(job, launcher=job.launch_with)),
                peers=peers,
                token=run.token,
                node_rank=rank,
                nproc=nproc,
                python=python,
                env={**share, **_texts(launch.node_env(job, site))},
                processes=[_process(command) for command in launch.commands(job, site)],
                resuming=list(map(_process, launch.commands(job.resumed, site))) if job.resume_args else [],
                setup=setup,
                data=downloads,
                checkpoint=job.checkpoint_path,
                per_node=list(job.per_node),
                restarts=job.restarts,
                hang_timeout_s=parse_duration(job.hang_timeout, "hang_timeout") if job.hang_timeout else None,
                after=list(run.after),
                mirror_to=cluster.door.name if cluster.spot and node.host != cluster.door else None,
                mirror_every_s=parse_duration(job.mirror_every, "mirror_every"),
            )
        )
    return plans


def _setup(run: Run, node: Node) -> Setup | None:
    if not run.setup_digest:
        return None
    key = hashlib.sha256(f"{run.setup_digest} {node.python} {node.torch}".encode()).hexdigest()[:12]
    return Setup(key, run.setup_digest, node.python, run.requirements, list(run.job.setup))


def _process(command: launch.Command) -> Process:
    rank = None if command.rank is None else int(str(command.rank))
    return Process(list(map(str, command.argv)), _texts(command.env), rank)


def _texts(env: Mapping[str, shell.Word]) -> dict[str, str]:
    return {name: str(value) for name, value in env.items()}


def as_shell(plan: Plan, node: Node) -> str:
    """The node's part, ready to paste into a shell in the project's folder there."""
    lines = [f"# {plan.node}"]
    if not plan.processes:
        return f"{lines[0]}: nothing to start; mpirun on {plan.peers[0].name} does it"
    if plan.setup:
        lines.append(f"# The first real run builds {shlex.quote(plan.python)}")
    if secrets := plan.job["secret"]:
        lines.append(f"# Export {', '.join(secrets)} first")
    if added := plan.job["resume_args"]:
        lines.append(f"# Where there is a checkpoint, the script also gets {' '.join(map(repr, added))}")
    lines += [node.activate] if node.activate else []
    commands = [shell.join(process.argv, {**plan.env, **process.env}) for process in plan.processes]
    return "\n".join([*lines, *(commands if len(commands) == 1 else [*(f"{c} &" for c in commands), "wait"])])
