"""Expands a job into its runs: one, or one for each combination of its sweep."""

import difflib
import itertools
import os
import re
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ec2ddp.console import Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.job import SLOT
from ec2ddp.errors import SettingError
from ec2ddp.model.units import parse_moment
from ec2ddp.runs.project import revision
from ec2ddp.settings.job import Job, sweep_axes


def new_run_id(job: Job) -> str:
    return f"{job.name}-{time.strftime('%m%d-%H%M%S')}-{os.urandom(2).hex()}"


@dataclass(frozen=True)
class Variant:
    """One run to be made of a job: the job itself, or one combination of its sweep."""

    id: str
    job: Job
    params: Mapping[str, str]
    sweep_id: str | None
    revision: tuple[str | None, bool | None]

    def run(self, cluster: str) -> RunInfo:
        """Describes the run as it is before its nodes are known."""
        job = self.job
        run = RunInfo(
            self.id, job.name, cluster, "queued", 0, 0, time.time(), args=list(job.args), attempts=0
        )
        lineage = job.lineage(self.params) if job.checkpoint_path else None
        run = replace(run, label=job.label, commit=self.revision[0], dirty=self.revision[1])
        finish_by = parse_moment(job.finish_by, "finish_by") if job.finish_by else None
        run = replace(run, finish_by=finish_by, total_steps=job.steps, keep=job.keep)
        return replace(run, sweep=self.sweep_id, params=dict(self.params), lineage=lineage)


def variants(job: Job) -> list[Variant]:
    """Lists a job's runs. A sweep's values replace `{key}`, or else are added as `--key value`."""
    run_id, checked_out = new_run_id(job), (None, None) if job.trainer else revision(job.folder)
    axes = sweep_axes(job.sweep)
    if not axes:
        return [Variant(run_id, job, {}, None, checked_out)]
    combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    width = len(str(len(combinations)))
    return [
        Variant(f"{run_id}-{number:0{width}}", _with_params(job, params), params, run_id, checked_out)
        for number, params in enumerate(combinations, 1)
    ]


def check_placeholders(job: Job, console: Console) -> None:
    """Catches a misspelt `{key}`, but only if a value has no place: a script may have braces of its own."""
    keys, used = sweep_axes(job.sweep).keys(), _placeholders(job)
    for unknown in sorted(used - keys - {"nnodes", "nprocs"}) if keys - used else ():
        if close := difflib.get_close_matches(unknown.lower(), [key.lower() for key in keys - used], 1, 0.5):
            raise SettingError(
                "sweep", f"it has no key {unknown} to put in {{{unknown}}}. Did you mean {{{close[0]}}}?"
            )
        console.warn(
            f"{{{unknown}}} is no key of the sweep and stays as it is, while --{min(keys - used)} is added."
        )


def _placeholders(job: Job) -> set[str]:
    return {
        *SLOT.findall(job.command or ""),
        *(key for arg in job.args for key in re.findall(r"\{(\w[\w.-]*)\}", arg)),
    }


def _with_params(job: Job, params: Mapping[str, str]) -> Job:
    slot, placed = re.compile(r"\{(" + "|".join(map(re.escape, params)) + r")\}"), _placeholders(job)
    args = [slot.sub(lambda match: params[match[1]], arg) for arg in job.args]
    args += [word for key, value in params.items() if key not in placed for word in (f"--{key}", value)]
    quoted = {key: shlex.quote(value) for key, value in params.items()}
    command = job.command and SLOT.sub(lambda match: quoted.get(match[1], match[0]), job.command)
    return replace(job, args=tuple(args), sweep=(), command=command)
