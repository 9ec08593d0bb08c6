"""Slurm and PBS: submitting jobs, the handle on what was submitted, and the scheduler's queue."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ec2ddp import state
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import UsageError
from ec2ddp.model.runs import RunFile, select_runs, unfinished_runs
from ec2ddp.node.attempts import AttemptChanges
from ec2ddp.node.output.stacks import StackGroup
from ec2ddp.runs import querying
from ec2ddp.runs.fetching import fetch_each
from ec2ddp.runs.watch import Snapshot, snapshots
from ec2ddp.schedulers import runs, submitting
from ec2ddp.schedulers.batch_queue import SchedulerQueue as SchedulerQueue, parse_states as parse_states
from ec2ddp.schedulers.disk import session_of
from ec2ddp.schedulers.records import recorded
from ec2ddp.schedulers.software import prepare as prepare
from ec2ddp.settings.cluster import DEFAULT_TARGET, Target
from ec2ddp.settings.fields import between, words
from ec2ddp.settings.job import Job
from ec2ddp.settings.resources import Resources


class Submission:
    """A run or a sweep that a scheduler has taken. Each answer has an entry for each run's id."""

    def __init__(self, submitted: Sequence[RunInfo], console: Console) -> None:
        self.runs, self._console = list(submitted), console

    def __repr__(self) -> str:
        return f"<Submission {self.id}>"

    @property
    def id(self) -> str:
        """The id of the run or the sweep, as `submitted` and the commands take it."""
        return (len(self.runs) > 1 and self.runs[0].sweep) or self.runs[0].id

    def status(self) -> dict[str, RunInfo]:
        return {run.id: run for run in runs.statuses(self.runs)}

    def logs(
        self, follow: bool = False, node: int | None = None, rank: int | None = None, tail: int | None = None
    ) -> dict[str, int | None]:
        """Print the output. Returns the exit status of each run that has ended."""
        if tail is not None:
            between(0, 10**9)(tail, "tail")
        self.runs = [runs.show_logs(run, self._console, follow, node, rank, tail) for run in self.runs]
        return {
            run.id: (run.exit_code or int(run.state != "succeeded")) if run.over else None
            for run in self.runs
        }

    def stacks(self) -> list[StackGroup]:
        """Return where each rank of the run stands, or of a sweep's first run that is running."""
        known = runs.statuses(self.runs)
        run = next((run for run in known if run.state == "running"), known[-1])
        with session_of(run) as session:
            return querying.stacks(session, run, self._console)

    def resume(self, args: str | Sequence[str] | None = None) -> "Submission":
        """Queue the unfinished runs again, to go on from their newest saves. `args` replace the script's."""
        changes = AttemptChanges(None if args is None else list(words("args", args, "shell")))
        unfinished = unfinished_runs(runs.statuses(self.runs), self.id, args is not None)
        return Submission([runs.resume(run, changes, self._console) for run in unfinished], self._console)

    def wait(self) -> dict[str, RunInfo]:
        """Print the output until every run has ended."""
        self.logs(follow=True)
        return self.status()

    def stop(self) -> dict[str, RunInfo]:
        runs.stop(self.runs, self._console)
        return self.status()

    def fetch(
        self, to: str | os.PathLike[str] = state.RESULTS_FOLDER, only: str | Sequence[str] = ()
    ) -> list[Path]:
        """Copy the outputs, logs and code, or `only` outputs that fit these patterns. Returns the folders."""
        return fetch_each(
            self.runs, lambda run: runs.fetch(run, Path(to), self._console, words("only", only))
        )

    def files(self, patterns: str | Sequence[str] = ()) -> list[RunFile]:
        """List the outputs with their sizes."""
        return [
            file for run in self.runs for file in runs.files(run, words("patterns", patterns), self._console)
        ]

    def remove(self, dry_run: bool = False) -> list[RunInfo]:
        """Delete the runs' folders, once they have ended."""
        return runs.remove(
            recorded(self.runs[0].cluster), [run.id for run in self.runs], None, self._console, dry_run
        )

    def watch(self) -> Iterator[Snapshot]:
        """Sample the first run that is going, for `status --watch`. It is not part of the stable API."""
        run = next((run for run in runs.statuses(self.runs) if run.active), self.runs[-1])
        with session_of(run) as session:
            for now, snapshot in zip(runs.following(session, run), snapshots(session), strict=False):
                yield replace(snapshot, run=now)


def submit(
    job: Job, resources: Resources, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> Submission:
    """Queue a job, or its sweep."""
    return Submission(submitting.submit(job, resources, target.name, console, runs.statuses), console)


def submitted(
    run_id: str | None = None, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> Submission:
    """Return a run or a sweep that was submitted from this machine, by default the latest."""
    if not (known := recorded(target.name)):
        raise UsageError("Nothing has been submitted.")
    return Submission(select_runs(known, run_id), console)


def scripts(job: Job, resources: Resources, target: Target, console: Console) -> submitting.Planned:
    """Return what `submit` would queue."""
    return submitting.dry_run(job, resources, target.name, console)
