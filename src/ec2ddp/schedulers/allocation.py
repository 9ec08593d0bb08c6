"""`train` inside salloc or qsub -I: the batch script, in the foreground, on nodes that the user holds."""

import contextlib
import os
import signal
import subprocess
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.model.units import count
from ec2ddp.node.batch.start_agents import read_nodefile
from ec2ddp.schedulers import records, submitting
from ec2ddp.schedulers.discovery import NoSchedulerError, discover, named
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.runs import statuses
from ec2ddp.schedulers.slurm import fewest_gpus
from ec2ddp.settings import config
from ec2ddp.settings.job import Job
from ec2ddp.settings.resources import Resources

INTERRUPT_WAIT_S = 30


@dataclass(frozen=True)
class Allocation:
    scheduler: str
    job_id: str
    nodes: int


def current() -> Allocation | None:
    env = os.environ
    size = env.get("SLURM_JOB_NUM_NODES", "")
    if env.get("SLURM_JOB_ID") and size.isdecimal():
        in_array = "_".join(env.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")).strip("_")
        return Allocation("slurm", in_array or env["SLURM_JOB_ID"], int(size))
    if env.get("PBS_JOBID") and env.get("PBS_NODEFILE"):
        return Allocation("pbs", env["PBS_JOBID"], len(set(read_nodefile(env["PBS_NODEFILE"]))) or 1)
    return None


def train(allocation: Allocation, job: Job, console: Console, dry_run: bool, name: str = "default") -> int:
    """Run a job in the allocation. Returns its exit status, or that of a sweep's first failed run."""

    nodes = 1 if job.head_only else allocation.nodes
    resources = replace(config.load(Resources, {}), login=None, nodes=nodes, requeue=False, walltime=None)
    login = Login(None, hidden=job.secret)
    scheduler = named(allocation.scheduler)
    if allocation.scheduler == "pbs":
        with contextlib.suppress(NoSchedulerError):
            scheduler = discover(login, "pbs")
    gpus = _gpus_per_node(allocation, login)
    resources = replace(resources, gpus_per_node=gpus, image=job.image or resources.image)
    planned = submitting.plan(job, resources, scheduler, name, console, allocation.job_id)
    env = dict(os.environ)
    if allocation.scheduler == "slurm":  # The user may have a shell or another step on these nodes.
        env["SLURM_OVERLAP"] = "1"
    if allocation.scheduler == "slurm" and gpus:
        # After salloc --gpus, a node's one task would get only some of its GPUs.
        env = {key: value for key, value in env.items() if not key.startswith("SLURM_GPUS")}
        env["SLURM_GRES"] = f"gpu:{gpus}"
    if dry_run:
        console.output(os.fsencode("\n".join(planned.script(order, False) for order in planned.orders)))
        return 0
    status = 0
    # All at once, so that an edit made during one run of a sweep does not reach the next.
    for run, _ in list(submitting.filed_runs(planned, login, console, statuses, with_secrets=False)):
        records.save(run)
        console.say(f"Running {run.id} on {count(run.nodes, 'node')} of job {run.job_id}")
        code = _foreground(run, env, console)
        console.say(f"{run.id} ended with exit status {code}. Its files are in {run.folder}/work.")
        status = status or code
    return status


def _gpus_per_node(allocation: Allocation, login: Login) -> int:
    if allocation.scheduler == "slurm":
        return fewest_gpus(login, allocation.job_id)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([device for device in visible.split(",") if device])
    if (listed := Path(os.environ.get("PBS_GPUFILE", ""))).is_file():
        return len(listed.read_text().split()) // allocation.nodes
    return int(login.run("nvidia-smi -L 2>/dev/null | grep -c ^GPU; exit 0", "nvidia-smi failed."))


def _foreground(run: RunInfo, env: dict[str, str], console: Console) -> int:
    # In a group of its own, so that Ctrl-C reaches ec2ddp alone, which then ends all nodes in order.
    process = subprocess.Popen(
        ["bash", f"{run.folder}/job.sh"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        preexec_fn=os.setpgrp,
    )

    def show() -> None:
        for line in process.stdout or ():
            with contextlib.suppress(OSError):  # A closed pipe must not stall the run.
                console.output(line)

    relay = threading.Thread(target=show, daemon=True)
    relay.start()
    try:
        return process.wait()
    except KeyboardInterrupt:
        console.say(f"Stopping {run.id}. The allocation stays yours.")
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(INTERRUPT_WAIT_S)
        raise
    finally:
        relay.join(2)
