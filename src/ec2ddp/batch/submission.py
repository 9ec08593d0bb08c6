"""The Python API for PBS and Slurm. docs/python-api.md is the manual."""

import os
from collections.abc import Sequence
from pathlib import Path

from ec2ddp import results
from ec2ddp.batch import runs
from ec2ddp.batch.resources import Resources
from ec2ddp.batch.runs import Status, Submitted
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.errors import UsageError
from ec2ddp.job import Job
from ec2ddp.spec import DEFAULT_TARGET, Target


class Submission:
    """A run or a sweep that a scheduler has taken. Each answer has an entry for each run's id."""

    def __init__(self, submitted: Sequence[Submitted], console: Console) -> None:
        self.runs, self._console = list(submitted), console

    def __repr__(self) -> str:
        return f"<Submission {self.id}>"

    @property
    def id(self) -> str:
        """What `submitted` and the commands know it by."""
        return (len(self.runs) > 1 and self.runs[0].sweep) or self.runs[0].id

    def status(self) -> dict[str, Status]:
        return {run.id: status for run, status in zip(self.runs, runs.statuses(self.runs), strict=True)}

    def logs(
        self, follow: bool = False, node: int | None = None, rank: int | None = None
    ) -> dict[str, int | None]:
        """Print the output. Returns the exit status of each run that has ended."""
        return {run.id: runs.show_logs(run, self._console, follow, node, rank) for run in self.runs}

    def wait(self) -> dict[str, Status]:
        """Print the output until every run has ended."""
        self.logs(follow=True)
        return self.status()

    def stop(self) -> dict[str, Status]:
        runs.stop(self.runs, self._console)
        return self.status()

    def fetch(self, to: str | os.PathLike[str] = results.FOLDER) -> list[Path]:
        """Copy the outputs and logs. Returns their folders."""
        return [runs.fetch(run, Path(to), self._console) for run in self.runs]


def submit(
    job: Job, resources: Resources, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> Submission:
    """Queue a job, or its sweep."""
    from ec2ddp.batch import submitting

    return Submission(submitting.submit(job, resources, target.name, console), console)


def submitted(
    run_id: str | None = None, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> Submission:
    """A run or a sweep that was submitted from this machine, by default the latest."""
    if found := runs.find(run_id, target.name):
        return Submission(found, console)
    raise UsageError(
        f"{run_id!r} names no run. `ec2ddp status` lists them." if run_id else "Nothing has been submitted."
    )
