"""What a scheduler has and would be given: its queue, its nodes, scripts and the account."""

import fnmatch
from collections.abc import Sequence

from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.units import count
from ec2ddp.schedulers import batch_queue, submitting
from ec2ddp.schedulers.batch_queue import parse_states as parse_states
from ec2ddp.schedulers.discovery import discover
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.scheduler import Node, Queue, QueuedJob
from ec2ddp.schedulers.software import prepare as prepare
from ec2ddp.settings.cluster import Target
from ec2ddp.settings.job import Job
from ec2ddp.settings.resources import Resources


class SchedulerQueue:
    def __init__(self, resources: Resources) -> None:
        self._login = Login(resources.login)
        self._scheduler = discover(self._login, resources.scheduler)

    def jobs(self, everyone: bool, states: set[str]) -> list[QueuedJob]:
        found = self._scheduler.jobs(self._login, None if everyone else self._login.user)
        return [job for job in found if job.state in states]

    def details(self, job: str) -> tuple[QueuedJob, dict[str, str]]:
        if len(found := batch_queue.jobs_named(self._scheduler.jobs(self._login, None), job)) != 1:
            problem = f"{count(len(found), 'queued or running job')} match {job}"
            raise Ec2ddpError(f"{problem}. Name one from `ec2ddp queue --all`.")
        return found[0], self._scheduler.details(self._login, found[0].id)

    def queues(self) -> list[Queue]:
        return self._scheduler.queues(self._login)

    def nodes(self, pattern: str) -> list[Node]:
        glob = pattern.lower() if set(pattern) & set("*?[") else f"*{pattern.lower()}*"
        return [
            node
            for node in self._scheduler.nodes(self._login)
            if fnmatch.fnmatchcase(node.name.lower(), glob)
        ]

    def cancel(self, ids: Sequence[str], states: set[str], console: Console) -> list[QueuedJob]:
        return batch_queue.cancel(self._login, self._scheduler, ids, states, console)


def scripts(job: Job, resources: Resources, target: Target, console: Console) -> submitting.Planned:
    """What `submit` would queue."""
    return submitting.dry_run(job, resources, target.name, console)
