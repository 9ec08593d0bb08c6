"""What a batch script says of its run, and where that run's files lie. docs/formats.md describes both."""

from __future__ import annotations

import contextlib
import os
import shutil
from dataclasses import dataclass, field
from typing import NamedTuple

from ec2ddp.core.files.documents import Document, Format
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.job import ResolvedJob

# Under the workdir: the hosts' code, and a root for each project with its environments and data.
COMMON = ".ec2ddp"


@dataclass(frozen=True)
class BatchSpec:
    about: RunInfo
    job: ResolvedJob
    # The project's key, and where a script that is submitted by hand finds it, if not where it was submitted.
    project: str
    source: str | None = None
    # The run in the same workdir that --from names.
    origin: str | None = None
    # None leaves it to the site. Slurm's nodes are always reached with srun.
    remote_shell: str | None = None
    srun_flags: list[str] = field(default_factory=list)
    walltime_s: int | None = None
    # Whether it queues itself again when it is cut short, and whether anyone may.
    requeue: bool = False
    is_restartable: bool = False


class Notes(NamedTuple):
    """What the batch script has to tell, besides what its runners do."""

    # Under PBS, each start that follows the first is a job of its own.
    job_id: str | None = None
    # Why no runner was started, or none will be again.
    problem: str | None = None
    # Whether that job has been queued, and has yet to start.
    is_next: bool = False


BATCH_SPEC = Format(BatchSpec, "Submit the job anew.")
# Format 1 is not migrated, but read as it is by `format1`.
FOLDER_FORMAT = Format(Document, "", dict)


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path, (self.workdir, self.id) = path, os.path.split(path)
        self.work, self.script, self.output = f"{path}/work", f"{path}/job.sh", f"{path}/job.out"
        self.format, self.notes, self.stopped = f"{path}/format", f"{path}/notes.json", f"{path}/stopped"
        self.secrets = f"{path}/secrets"
        # Left by `resume` for the next start.
        self.resume_file = f"{path}/resume.json"

    def node(self, rank: int) -> RunPaths:
        return Root(f"{self.path}/node{rank}").run(self.id)

    def keep_output(self) -> None:
        """Add the last attempt's job.out to job.earlier.out."""
        with contextlib.suppress(OSError), open(self.output, "rb") as last:  # noqa: SIM117
            with open(f"{self.path}/job.earlier.out", "ab") as kept:
                shutil.copyfileobj(last, kept)

    def log(self, rank: int) -> str:
        return f"{self.path}/node{rank}.log"

    def common(self, project: str) -> Root:
        return Root(f"{self.workdir}/{COMMON}/{project}")

    def lineage(self, run: RunInfo) -> str:
        """The file that lists the working folders of the runs with the very same inputs, in order."""
        return f"{self.workdir}/.lineage-{run.cluster}-{run.inputs}"
