"""What ec2ddp needs from a scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ec2ddp.core.run.info import RunInfo
from ec2ddp.schedulers.login import Login
from ec2ddp.settings.resources import Resources

STATES = ("queued", "held", "running", "suspended", "ending")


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
    """A compute node. One that takes no jobs has nothing free."""

    name: str
    state: str
    cpus: int
    free_cpus: int
    gpus: int
    free_gpus: int


class Scheduler(Protocol):
    @property
    def name(self) -> str: ...

    def as_directed(self, resources: Resources) -> Resources:
        """Return the resources with the numbers of nodes and GPUs that their raw directives ask for."""

    def directives(self, run: RunInfo, resources: Resources) -> list[str]:
        """List ec2ddp's own directives that no raw one replaces or rules out, and then the raw ones."""

    def submit(self, login: Login, folder: str, after: Sequence[str] = ()) -> tuple[str, str | None]:
        """Queue the job.sh in a folder, to start `after` these jobs have succeeded.

        Returns the job's id, and which Slurm cluster has it.
        """

    def own_jobs(self, login: Login, job_ids: Sequence[str]) -> list[QueuedJob]:
        """List, in one call, at least those of these jobs that have not yet ended."""

    def cancel(self, login: Login, job_ids: Sequence[str]) -> None: ...

    def jobs(self, login: Login, user: str | None) -> list[QueuedJob]:
        """List the jobs that have not yet ended: one user's, or everyone's."""

    def details(self, login: Login, job_id: str) -> dict[str, str]: ...

    def queues(self, login: Login) -> list[Queue]: ...

    def nodes(self, login: Login) -> list[Node]: ...
