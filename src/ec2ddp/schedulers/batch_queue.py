"""Showing a scheduler's jobs, queues and nodes, and cancelling jobs."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError, HostError, SettingError
from ec2ddp.model.runs import base_id, matching
from ec2ddp.model.units import count
from ec2ddp.schedulers import runs
from ec2ddp.schedulers.discovery import discover
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.records import batch, recorded
from ec2ddp.schedulers.scheduler import STATES, Node, Queue, QueuedJob
from ec2ddp.settings.resources import Resources

_OTHER_WORDS = {"pending": "queued", "pd": "queued", "q": "queued", "r": "running", "h": "held"}


def parse_states(given: Sequence[str]) -> set[str]:
    """Turn the values of --state into states. No value means all of them."""
    words = [word for listed in given for word in listed.lower().replace(",", " ").split()]
    states = {_OTHER_WORDS.get(word, word) for word in words}
    if unknown := sorted(states - set(STATES)):
        raise SettingError("state", f"{unknown[0]!r} is not one of {', '.join(STATES)}.")
    return states or set(STATES)


def jobs_named(jobs: Sequence[QueuedJob], wanted: str) -> list[QueuedJob]:
    """Find jobs by the scheduler's id, with or without server or array index, or by a run's or sweep's."""
    by_id = [job for job in jobs if re.fullmatch(rf"{re.escape(wanted)}([._\[].*)?", job.id)]
    if by_id or (wanted[:1].isdigit() and not base_id(wanted)):
        return by_id
    # Never by a short id, which could also name jobs that ec2ddp did not submit.
    return matching(wanted, {job: (job.name, base_id(job.name)) for job in jobs}, short=False)


class SchedulerQueue:
    """The jobs, queues and nodes of the scheduler that `resources` names."""

    def __init__(self, resources: Resources) -> None:
        self._login = Login(resources.login)
        self._scheduler = discover(self._login, resources.scheduler)

    def jobs(self, everyone: bool, states: set[str]) -> list[QueuedJob]:
        found = self._scheduler.jobs(self._login, None if everyone else self._login.user)
        return [job for job in found if job.state in states]

    def details(self, job: str) -> tuple[QueuedJob, dict[str, str]]:
        if len(found := jobs_named(self._scheduler.jobs(self._login, None), job)) != 1:
            problem = f"{count(len(found), 'queued or running job')} match {job}"
            raise Ec2ddpError(f"{problem}. Name one from `ec2ddp queue --all`.")
        return found[0], self._scheduler.details(self._login, found[0].id)

    def queues(self) -> list[Queue]:
        return self._scheduler.queues(self._login)

    def nodes(self, pattern: str) -> list[Node]:
        glob = pattern.lower() if set(pattern) & set("*?[") else f"*{pattern.lower()}*"
        return [node for node in self._scheduler.nodes(self._login) if fnmatchcase(node.name.lower(), glob)]

    def cancel(self, wanted: Sequence[str], states: set[str], console: Console) -> list[QueuedJob]:
        """Cancel the named jobs, or else all of the user's. Never anyone else's, even as root."""
        login, scheduler = self._login, self._scheduler
        jobs = scheduler.jobs(login, None if wanted else login.user)
        chosen = [] if wanted else [job for job in jobs if job.user == login.user]
        for word in wanted:
            if not (found := jobs_named(jobs, word)):
                raise Ec2ddpError(f"No queued or running job is called {word}. `ec2ddp queue` lists yours.")
            if not (own := [job for job in found if job.user == login.user]):
                raise Ec2ddpError(f"Job {word} belongs to {found[0].user}, so nothing was cancelled.")
            chosen += own
        chosen = [job for job in dict.fromkeys(chosen) if job.state in states]
        if chosen:
            for job in chosen:
                console.say(f"{job.id}  {job.name}  {job.state}")
            console.confirm(f"Cancel {count(len(chosen), 'job')}?")
            names = {job.name for job in chosen}
            submitted = recorded("*", console.warn)
            runs.mark_stopped(
                [run for run in submitted if run.id in names and batch(run).login == login.host]
            )
            try:
                scheduler.cancel(login, [job.id for job in chosen])
            except HostError:  # A job that has ended by itself meanwhile is no failure.
                if any(job.state != "ending" and job in chosen for job in scheduler.jobs(login, login.user)):
                    raise
        return chosen
