"""Checks that the nodes can run a job, and builds a node's plan from the attempt and the node's own facts."""

from __future__ import annotations

import hashlib
import os
import shlex
from dataclasses import fields, replace
from typing import Callable, NamedTuple

from ec2ddp.core.paths import Root
from ec2ddp.core.run.job import PROJECT_FOLDER, ResolvedJob
from ec2ddp.core.run.plan import Attempt, Plan, Process, Setup
from ec2ddp.core.run.roster import Roster
from ec2ddp.errors import Ec2ddpError, HostError
from ec2ddp.node.planning import launch, shell


class NodeFacts(NamedTuple):
    python: str
    activate: str | None
    torch: str | None
    root: str
    gpus: list[str]
    visible_gpus: str | None
    interface: str | None
    free_bytes: int
    active_runs: list[str]
    has_driver: bool = False
    lacks_cuda: bool = False
    # Which of the launchers that are packages of their own it has.
    launchers: tuple[str, ...] = ()

    def devices(self, share: int, shares: int) -> list[str]:
        """One share of the GPUs. Nodes on one machine share, as NCCL refuses two ranks on a GPU."""
        devices = [str(index) for index in range(len(self.gpus))]
        if self.visible_gpus is not None and self.gpus:
            devices = [device for device in self.visible_gpus.split(",") if device not in ("", "-1")]
        size = len(devices) // shares
        return devices[share * size : (share + 1) * size]


def check_nodes(job: ResolvedJob, nodes: dict[str, NodeFacts], warn: Callable[[str], None]) -> None:
    """Raise for what cannot work, and warn of what may not."""
    needs_torch = job.launch_with != "command" and (
        job.is_built_in or job.launch_with in ("torchrun", "launch") or not (job.python or job.activate)
    )
    head_name, head = next(iter(nodes.items()))
    if job.setup_digest or job.is_contained:
        return
    for name, node in nodes.items():
        is_missing = job.launch_with not in node.launchers and "PYTHONPATH" not in job.env
        if job.launch_with in ("accelerate", "deepspeed") and is_missing:
            remedy = f"List it in requirements.txt, or give --setup 'pip install {job.launch_with}'."
            raise HostError(name, f"{node.python} has no {job.launch_with}. {remedy}")
        if needs_torch and not node.torch:
            raise HostError(
                name,
                f"{node.python} has no PyTorch. Install it there, choose an environment with --python or "
                "--activate, or list torch in requirements.txt.",
            )
    if odd := next((name for name, node in nodes.items() if node.torch != head.torch), None):
        warn(f"{head_name} has torch {head.torch}, but {odd} has {nodes[odd].torch}.")


def why_on_cpu(job: ResolvedJob, node: NodeFacts, expected: int | None) -> str | None:
    if expected and not node.has_driver:
        return "its instance type has a GPU, but its image has no nvidia-smi"
    if node.gpus and node.lacks_cuda and not (job.setup_digest or job.is_contained):
        return f"it has a GPU, but torch {node.torch} in {node.python} was built without CUDA"
    return None


def gpus_per_node(job: ResolvedJob, nodes: dict[str, NodeFacts], roster: Roster) -> int:
    """How many GPUs each node has, or should have. The run itself names one that lacks some."""
    shares, chosen = len(nodes) if roster.one_machine else 1, job.env.get("CUDA_VISIBLE_DEVICES")
    seen = nodes if chosen is None else {name: nodes[name]._replace(visible_gpus=chosen) for name in nodes}
    counts = {name: len(node.devices(0, shares)) for name, node in seen.items()}
    for name, node in nodes.items():
        if node.has_driver and len(node.gpus) < (roster.gpus or 0):
            counts[name] = roster.gpus or 0
    if len(set(counts.values())) > 1 and not job.nproc_per_node:
        listed = ", ".join(f"{name} has {gpus}" for name, gpus in counts.items())
        raise Ec2ddpError(f"The nodes differ in GPUs: {listed}. Choose with --nproc-per-node.")
    return min(counts.values())


def processes_per_node(job: ResolvedJob, gpus: int) -> int:
    return 1 if job.launch_with == "single" else job.nproc_per_node or gpus or job.cpu_processes


def build_plan(attempt: Attempt, rank: int, node: NodeFacts) -> Plan:
    job, peers, nproc = attempt.job, attempt.peers, attempt.about.nproc
    setup, python, root = None, node.python, Root(node.root)
    if job.setup_digest:
        key = hashlib.sha256(f"{job.setup_digest} {node.python} {node.torch}".encode()).hexdigest()[:12]
        setup = Setup(key, job.setup_digest, node.python, job.requirements_file, list(job.setup))
        python = f"{root.environment(key)}/bin/python"
    python = (job.python or "python3") if job.is_contained else python
    # A scheduler's site has chosen its own networks.
    interface = None if attempt.about.batch else node.interface
    hosts = ",".join(f"{peer.alias}:{nproc}" for peer in peers) if rank == 0 else None
    port, devices = str(attempt.master_port), _own_devices(attempt, rank, node)
    site = launch.Site(len(peers), nproc, rank, peers[0].address, port, python, interface, hosts)
    addresses = tuple(peer.address for peer in peers)
    site = replace(site, folder=root.run(attempt.about.id).hooks, addresses=addresses, devices=devices)
    env = launch.node_env(job, site)
    if node.gpus and (attempt.shares or attempt.slots):
        # Local nodes with too few GPUs to share out all use those that the user has chosen.
        chosen = "" if devices else env.get("CUDA_VISIBLE_DEVICES", node.visible_gpus or "")
        env["CUDA_VISIBLE_DEVICES"] = chosen or ",".join(devices)
        if chosen and attempt.shares:  # NCCL refuses two ranks on a GPU unless their hosts differ.
            env.setdefault("NCCL_HOSTID", peers[rank].name)
    fresh, resuming = (
        launch.processes(replace(job, args=(*job.args, *added)), site) for added in ((), job.resume_args)
    )
    return Plan(
        **vars(attempt),
        node_rank=rank,
        nproc=nproc,
        python=python,
        env=env,
        setup=setup,
        processes=fresh,
        resuming=resuming if job.resume_args else [],
    )


def _own_devices(attempt: Attempt, rank: int, node: NodeFacts) -> tuple[str, ...]:
    node = node._replace(visible_gpus=attempt.job.env.get("CUDA_VISIBLE_DEVICES", node.visible_gpus))
    share = (int(attempt.peers[rank].name[len("node") :]), attempt.shares) if attempt.shares else (0, 1)
    devices = enumerate(node.devices(*share))
    return tuple(device for slot, device in devices if slot in attempt.slots or not attempt.slots)


def resuming(plan: Plan, node: NodeFacts, latest: str) -> list[Process]:
    """The processes of an attempt that starts from a save."""
    shared = {one.name: getattr(plan, one.name) for one in fields(Attempt)}
    job = replace(
        plan.job, resume_args=tuple(arg.replace("{latest}", latest) for arg in plan.job.resume_args)
    )
    return build_plan(Attempt(**{**shared, "job": job}), plan.node_rank, node).resuming or plan.processes


def as_shell(plan: Plan, node: NodeFacts) -> str:
    """The node's part, ready to paste into a shell there."""
    lines = [f"# {plan.node}"]
    if not plan.processes:
        return f"{lines[0]}: nothing to start; mpirun on {plan.peers[0].name} does it"
    code = shlex.quote(Root(node.root).code(str(plan.job.project_key)))
    lines.append("# Right after a login, go to a copy of the code that the last `train` deployed")
    is_at_login = f"[ . -ef ~ ] || [ . -ef {shlex.quote(node.root)} ]"
    lines.append(f'if {is_at_login}; then cd "$(mktemp -d)" && cp -a {code}/. .; fi')
    if plan.setup:
        lines.append("# The first real run builds this environment")
        lines.append(
            f'export PATH={shlex.quote(os.path.dirname(plan.python))}:"$PATH" {PROJECT_FOLDER}="$PWD"'
        )
    if secrets := plan.job.secret:
        lines.append(f"# Export {', '.join(secrets)} first")
    if added := plan.job.resume_args:
        lines.append(f"# Where there is a checkpoint, the script also gets {' '.join(map(repr, added))}")
    if image := plan.job.docker_image:
        lines.append(f"# In a container of {shlex.quote(image)}")
    lines += [node.activate] if node.activate and not image else []
    for path, text in (pair for process in plan.processes for pair in process.files.items()):
        folder = shlex.quote(os.path.dirname(path))
        lines.append(f"mkdir -p {folder} && printf %s {shlex.quote(text)} >{shlex.quote(path)}")
    commands = [shell.join(process.argv, {**plan.env, **process.env}) for process in plan.processes]
    return "\n".join([*lines, *(commands if len(commands) == 1 else [*(f"{c} &" for c in commands), "wait"])])
