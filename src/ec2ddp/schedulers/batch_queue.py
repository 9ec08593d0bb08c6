"""Choosing jobs to show or cancel."""

import re
from collections.abc import Sequence

from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError, HostError, SettingError
from ec2ddp.model.runs import matching
from ec2ddp.model.units import count
from ec2ddp.schedulers import runs
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.records import batch, recorded
from ec2ddp.schedulers.scheduler import STATES, QueuedJob, Scheduler

_OTHER_WORDS = {"pending": "queued", "pd": "queued", "q": "queued", "r": "running", "h": "held"}
_RUN_ID = re.compile(r".*-\d{4}-\d{6}-[0-9a-f]{4}(?=(-\d+)?$)")


def parse_states(given: Sequence[str]) -> set[str]:
    """No state means all of them."""
    words = [word for listed in given for word in listed.lower().replace(",", " ").split()]
    states = {_OTHER_WORDS.get(word, word) for word in words}
    if unknown := sorted(states - set(STATES)):
        raise SettingError("state", f"{unknown[0]!r} is not one of {', '.join(STATES)}.")
    return states or set(STATES)


def jobs_named(jobs: Sequence[QueuedJob], wanted: str) -> list[QueuedJob]:
    """By the scheduler's id, with or without its server or array index, or by a run's or a sweep's id."""
    by_id = [job for job in jobs if re.fullmatch(rf"{re.escape(wanted)}([._\[].*)?", job.id)]
    if by_id or (wanted[:1].isdigit() and not _RUN_ID.match(wanted)):
        return by_id
    # Never by a short id, which could also name jobs that ec2ddp did not submit.
    ids = {job: (job.name, sweep[0] if (sweep := _RUN_ID.match(job.name)) else None) for job in jobs}
    return matching(wanted, ids, short=False)


def cancel(
    login: Login, scheduler: Scheduler, wanted: Sequence[str], states: set[str], console: Console
) -> list[QueuedJob]:
    """Cancel the named jobs, or with none named all of the user's. Never anyone else's, even as root."""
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
        runs.mark_stopped(
            [run for run in recorded("*", console.warn) if run.id in names and batch(run).login == login.host]
        )
        try:
            scheduler.cancel(login, [job.id for job in chosen])
        except HostError:  # A job that has ended by itself meanwhile is no failure.
            if any(job.state != "ending" and job in chosen for job in scheduler.jobs(login, login.user)):
                raise
    return chosen
