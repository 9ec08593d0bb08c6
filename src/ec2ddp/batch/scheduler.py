"""What ec2ddp needs from a scheduler, and how it finds out which one a cluster has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ec2ddp.batch.login import Login
from ec2ddp.batch.resources import Resources
from ec2ddp.errors import HostError

STATES = ("queued", "held", "running", "suspended", "ending")


class NoSchedulerError(HostError):
    """The scheduler's commands are not installed there."""


@dataclass(frozen=True)
class QueuedJob:
    id: str
    name: str
    user: str
    state: str
    queue: str
    node_count: int | None
    nodes: tuple[str, ...]
    elapsed: str | None
    walltime: str | None
    reason: str | None


@dataclass(frozen=True)
class Queue:
    name: str
    open: bool
    max_walltime: str | None
    running: int
    queued: int


@dataclass(frozen=True)
class Node:
    """A node that takes no jobs has nothing free."""

    name: str
    state: str
    cpus: int
    free_cpus: int
    gpus: int
    free_gpus: int


class Scheduler(Protocol):
    @property
    def name(self) -> str: ...

    def directives(self, run_id: str, resources: Resources, nproc: int) -> list[str]: ...

    def submit(self, login: Login, folder: str, resources: Resources) -> str:
        """Queue the job.sh in a folder, with job.out for its output, and return the job's id."""

    def cancel(self, login: Login, job_ids: Sequence[str]) -> None: ...

    def jobs(self, login: Login, user: str | None) -> list[QueuedJob]:
        """Those that have not yet ended."""

    def details(self, login: Login, job_id: str) -> dict[str, str]: ...

    def queues(self, login: Login) -> list[Queue]: ...

    def nodes(self, login: Login) -> list[Node]: ...


def named(name: str) -> Scheduler:
    from ec2ddp.batch.pbs import Pbs
    from ec2ddp.batch.slurm import Slurm

    return Slurm() if name == "slurm" else Pbs(name)


def discover(login: Login, wanted: str | None) -> Scheduler:
    """Slurm comes first because it ships a qsub of its own. `pbs` on a Torque server means Torque."""
    probe = "type -P sbatch qsub; " + ("" if wanted == "slurm" else "qstat --version </dev/null 2>&1; ")
    lines = login.text(probe + "exit 0", "Its shell does not work.").splitlines()
    programs = {line.rpartition("/")[2] for line in lines}
    if wanted in (None, "slurm") and "sbatch" in programs:
        return named("slurm")
    if wanted != "slurm" and "qsub" in programs:
        # PBS Pro answers with "pbs_version = ...".
        torque = wanted == "torque" or any(line.lower().startswith("version:") for line in lines)
        return named("torque" if torque else "pbs")
    program = {None: "sbatch (Slurm) or qsub (PBS)", "slurm": "sbatch (Slurm)"}.get(wanted, "qsub (PBS)")
    advice = "Check --scheduler." if login.host else "Run this on a login node, or add --login HOST."
    raise NoSchedulerError(login.label, f"there is no {program} on PATH. {advice}")
