"""The command lines of each launcher, from a job and a node's place in the cluster."""

from __future__ import annotations

import base64
import json
import re
from dataclasses import dataclass, replace
from typing import Mapping

from ec2ddp.core.run.job import PLACEHOLDER, SLOT, ResolvedJob, rank_template
from ec2ddp.core.run.plan import Process
from ec2ddp.node.planning import shell
from ec2ddp.node.planning.shell import Expr, Word
from ec2ddp.node.probe.page import DEBUGGING


@dataclass(frozen=True)
class Site:
    """Where one node stands in a run."""

    nodes: int
    nproc: int
    node_rank: int
    master_addr: str
    master_port: str
    python: str = "python"
    interface: str | None = None
    # mpirun's `address:slots,...`.
    mpi_hosts: str | None = None
    # The folder that will hold the `files` of the commands, every node's address, and this node's GPUs.
    folder: str = ""
    addresses: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        return self.nodes * self.nproc


def node_env(job: ResolvedJob, site: Site) -> dict[str, str]:
    """The variables of every process on the node. The user's own win."""
    env = {"PYTHONUNBUFFERED": "1"}
    if site.interface:
        # Left alone, Gloo binds to whatever the host name resolves to, and NCCL may pick a bridge.
        # Without the =, NCCL takes the name for a prefix, and eth1 for eth10 too.
        env.update(NCCL_SOCKET_IFNAME=f"={site.interface}", GLOO_SOCKET_IFNAME=site.interface)
    if job.nccl_debug:
        env.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="ALL")
    if job.debug:  # Hydra would catch an exception, and exit.
        env.update({DEBUGGING: "1", "HYDRA_FULL_ERROR": "1"})
    return {**env, **job.env}


def processes(job: ResolvedJob, site: Site) -> list[Process]:
    """What this node starts. Under mpirun the head starts everything, and other nodes nothing."""
    launcher, job = job.launch_with, _with_sizes(job, site)
    if launcher == "mpirun":  # It stays outside an image, which each rank enters by itself.
        return [_mpirun(job, site)] if site.node_rank == 0 else []
    if launcher == "direct":
        found = [_direct(job, site, local_rank) for local_rank in range(site.nproc)]
    else:
        own = {"command": _shell, "accelerate": _accelerate, "deepspeed": _deepspeed}
        found = [{**own, "spawn": _spawn, "single": _single}.get(launcher, _elastic)(job, site)]
    return [replace(process, argv=[*job.wrapper, *process.argv]) for process in found]


def _spawn(job: ResolvedJob, site: Site) -> Process:
    env = {**_rendezvous_env(site), "NPROC_PER_NODE": str(site.nproc)}
    return Process(_python(job, site, _node_values(site)), env, None)


def _single(job: ResolvedJob, site: Site) -> Process:
    return Process(_python(job, site, {**_node_values(site), "rank": "0", "local_rank": "0"}), {}, 0)


def _with_sizes(job: ResolvedJob, site: Site) -> ResolvedJob:
    sizes = {"nnodes": str(site.nodes), "nprocs": str(site.nproc)}

    def fill(text: str) -> str:
        return SLOT.sub(lambda slot: sizes.get(slot[1], slot[0]), text)

    return replace(job, args=tuple(map(fill, job.args)), command=job.command and fill(job.command))


def _shell(job: ResolvedJob, site: Site) -> Process:
    """Run shell text. A bare torchrun in it forms one job of all nodes, by its PET_ variables."""
    place = {
        "NNODES": str(site.nodes),
        "NODE_RANK": str(site.node_rank),
        "MASTER_ADDR": site.master_addr,
        "MASTER_PORT": site.master_port,
    }
    hostfile = f"{site.folder}/hostfile"
    env = {**place, **{f"PET_{name}": value for name, value in place.items()}}
    env.update(PET_NPROC_PER_NODE=str(site.nproc), HOSTFILE=hostfile)
    files = {hostfile: "".join(f"{address} slots={site.nproc}\n" for address in site.addresses)}
    if not job.command:
        return Process(["bash", *job.entry, *job.args], env, None, files)
    takes_none = job.args and not re.search(r"\$\{?[@*1-9]", job.command)
    text = job.command.rstrip("; \t\n") + ' "$@"' if takes_none else job.command
    return Process(["bash", "-c", text, "ec2ddp", *job.args], env, None, files)


def _accelerate(job: ResolvedJob, site: Site) -> Process:
    """Run accelerate with the user's settings, but for those that say where the job runs."""
    settings, path = job.accelerate_settings, f"{site.folder}/accelerate.yaml"
    if (kind := settings.get("distributed_type")) not in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        kind = "MULTI_GPU" if site.world_size > 1 else "NO"  # On CPUs too, where MULTI_CPU would need MPI.
    own = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": kind,
        "num_machines": site.nodes,
        "num_processes": site.world_size,
        "machine_rank": site.node_rank,
        "main_process_ip": site.master_addr,
        "main_process_port": int(site.master_port),
        "rdzv_backend": "static",
        "same_network": True,
        "gpu_ids": "all",
        "use_cpu": False,
    }
    if kind == "DEEPSPEED":  # Its default would log in to the other nodes with pdsh.
        own["deepspeed_config"] = {
            **settings.get("deepspeed_config", {}),
            "deepspeed_multinode_launcher": "standard",
        }
    env = {"ACCELERATE_USE_CPU": "true"} if settings.get("use_cpu") else {}
    script = ["--module", job.module] if job.module else job.entry
    argv = [site.python, "-m", "accelerate.commands.launch", "--config_file", path, *script, *job.args]
    return Process(argv, env, None, {path: json.dumps({**settings, **own})})


def _deepspeed(job: ResolvedJob, site: Site) -> Process:
    """What DeepSpeed's own runner starts on each node through pdsh."""
    gpus = list(site.devices[: site.nproc] if len(site.devices) >= site.nproc else range(site.nproc))
    world = base64.urlsafe_b64encode(json.dumps({f"node{rank}": gpus for rank in range(site.nodes)}).encode())
    argv: list[str] = [site.python, "-m", "deepspeed.launcher.launch", f"--world_info={world.decode()}"]
    argv += ["--node_rank", str(site.node_rank)]
    argv += ["--master_addr", site.master_addr, "--master_port", site.master_port]
    # By way of a shell, as with torchrun's --rank-args, so that each rank has a log of its own.
    script = _rank_script(replace(job, rank_args=job.rank_args or "--local_rank={local_rank}"), site)
    argv += ["--no_python", "--no_local_rank", "sh", "-c", script]
    return Process(argv, {"NODE_RANK": str(site.node_rank)}, None)


def _direct(job: ResolvedJob, site: Site, local_rank: int) -> Process:
    rank = site.node_rank * site.nproc + local_rank
    env = {"RANK": str(rank), "LOCAL_RANK": str(local_rank), **_rendezvous_env(site)}
    if site.nproc > 1:
        # As torchrun does: otherwise each process starts a thread for every core.
        env["OMP_NUM_THREADS"] = job.env.get("OMP_NUM_THREADS", "1")
    values = {**_node_values(site), "rank": str(rank), "local_rank": str(local_rank)}
    return Process(_python(job, site, values), env, rank)


def _elastic(job: ResolvedJob, site: Site) -> Process:
    module = "torch.distributed.run" if job.launch_with == "torchrun" else "torch.distributed.launch"
    # Flags have underscores because PyTorch 1.13 knows no other spelling.
    argv: list[str] = [site.python, "-m", module, "--nproc_per_node", str(site.nproc)]
    env = {"NODE_RANK": str(site.node_rank)}
    if site.nodes == 1 and job.launch_with == "torchrun":
        argv.append("--standalone")
        # Or workers are told the host's name, which may not resolve. 1.13 lacks the flag for this.
        env["PET_LOCAL_ADDR"] = "127.0.0.1"
    else:
        argv += ["--nnodes", str(site.nodes), "--node_rank", str(site.node_rank)]
        argv += ["--master_addr", site.master_addr, "--master_port", site.master_port]
    # `--` keeps torchrun from reading the script's --log or --mo as abbreviations of its own flags.
    if rank_template(job.rank_args):
        use_env = ["--use_env"] if job.launch_with == "launch" else []
        argv += [*use_env, "--no_python", "--", "sh", "-c", _rank_script(job, site)]
    elif job.module:
        argv += ["--module", "--", job.module, *job.args]
    else:
        argv += ["--", *job.entry, *job.args]
    return Process(argv, env, None)


def _mpirun(job: ResolvedJob, site: Site) -> Process:
    env = _rendezvous_env(site)
    del env["NODE_RANK"]
    if site.nproc > 1:
        env["OMP_NUM_THREADS"] = job.env.get("OMP_NUM_THREADS", "1")
    argv: list[str] = ["mpirun", "-np", str(site.world_size), "--map-by", f"ppr:{site.nproc}:node"]
    # Bound to one core, as is the default, a rank starves its data loaders.
    argv += ["--bind-to", "none", "--oversubscribe"]
    if site.mpi_hosts:
        argv += ["-H", site.mpi_hosts]
    # The interface is left out because its name may differ from node to node.
    shared = [name for name in node_env(job, site) if name in job.env or not name.endswith("_IFNAME")]
    for name in dict.fromkeys([*env, *shared, *job.secret]):
        argv += ["-x", name]
    ranks = {
        "RANK": Expr("$OMPI_COMM_WORLD_RANK"),
        "LOCAL_RANK": Expr("$OMPI_COMM_WORLD_LOCAL_RANK"),
        "NODE_RANK": Expr(f"$((OMPI_COMM_WORLD_RANK / {site.nproc}))"),
    }
    # The arguments travel inside one word: mpirun would act on a bare `:` or `--mca` among them.
    script = f"export {' '.join(shell.assignments(ranks))}; {_rank_script(job, site)}"
    return Process([*argv, "sh", "-c", script], env, None)


def _rank_script(job: ResolvedJob, site: Site) -> str:
    """Shell text that starts one rank from the variables that its launcher gave it."""
    values: dict[str, Word] = {
        **_node_values(site),
        "rank": Expr("$RANK"),
        "local_rank": Expr("$LOCAL_RANK"),
        "node_rank": Expr("$NODE_RANK"),
        "start_rank": Expr("$((RANK - LOCAL_RANK))"),
        "master_addr": Expr("$MASTER_ADDR"),
        "master_port": Expr("$MASTER_PORT"),
    }
    # PYTHON_EXEC is torchrun's own override of the interpreter.
    interpreter = f'"${{PYTHON_EXEC:-$(command -v {shell.quote(site.python)})}}"'
    return f"exec {interpreter} {shell.join(_script(job, values))}"


def _python(job: ResolvedJob, site: Site, values: Mapping[str, str]) -> list[str]:
    return [site.python, *map(str, _script(job, values))]


def _script(job: ResolvedJob, values: Mapping[str, Word]) -> list[Word]:
    def fill(template: str) -> Word:
        pieces = PLACEHOLDER.split(template)
        return shell.concat(values[piece] if index % 2 else piece for index, piece in enumerate(pieces))

    return [*job.entry, *job.args, *map(fill, rank_template(job.rank_args))]


def _rendezvous_env(site: Site) -> dict[str, str]:
    return {
        "WORLD_SIZE": str(site.world_size),
        "LOCAL_WORLD_SIZE": str(site.nproc),
        "NODE_RANK": str(site.node_rank),
        "MASTER_ADDR": site.master_addr,
        "MASTER_PORT": site.master_port,
    }


def _node_values(site: Site) -> dict[str, str]:
    return {
        "world_size": str(site.world_size),
        "nprocs": str(site.nproc),
        "nnodes": str(site.nodes),
        "node_rank": str(site.node_rank),
        "start_rank": str(site.node_rank * site.nproc),
        "master_addr": site.master_addr,
        "master_port": site.master_port,
    }
