"""Writing a run's batch script: the scheduler's directives, the job as data, and the line that starts it."""

import json
import re
import shlex
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from ec2ddp.core.run.info import BatchJob
from ec2ddp.errors import SettingError
from ec2ddp.model.units import parse_duration
from ec2ddp.node.batch.run_folder import BATCH_SPEC, BatchSpec
from ec2ddp.node.planning import planner, shell
from ec2ddp.runs.deploying import project_key
from ec2ddp.runs.resolving import resolve
from ec2ddp.runs.sweep import Variant
from ec2ddp.schedulers.login import quote_path
from ec2ddp.schedulers.scheduler import Scheduler
from ec2ddp.schedulers.software import Software, finding_python
from ec2ddp.settings.job import Job
from ec2ddp.settings.resources import Resources

_START = "import sys; sys.path.insert(0, sys.argv.pop(1)); from ec2ddp.node.batch.head import main; main()"
_APPTAINER = 'exec "$(type -P apptainer || echo singularity)" exec --nv --bind "$PWD",{} --pwd "$PWD" {} "$@"'


def check(job: Job, resources: Resources, scheduler: Scheduler) -> None:
    taken = "-J|--job-name|-o|--output|-a|--array" if scheduler.name == "slurm" else "-N|-o|-J|-t"
    refusals = {
        "directive": (
            re.search(rf"(?:^|\s)(?:{taken})", " ".join(resources.directive)),
            "ec2ddp names the job and its output itself, and --sweep takes the place of an array.",
        ),
        "gpus_per_run": (job.gpus_per_run, "the scheduler shares out GPUs. Use --gpus-per-node."),
        "nodes": (job.head_only and resources.nodes > 1, "this job runs on one node. Add --nodes 1."),
        "nproc_per_node": (
            job.launch_with == "single" and (job.nproc_per_node or 1) > 1,
            "the single launcher starts one process. Choose another with --launcher.",
        ),
        "image": (
            ":" in (job.docker_image or ""),
            f"a Docker container would be outside the scheduler's control. Give docker://{job.image}.",
        ),
        "remote_shell": (
            resources.remote_shell == "pbsdsh" and scheduler.name == "slurm",
            "Slurm reaches the nodes with srun. Drop it.",
        ),
    }
    for key, (applies, problem) in refusals.items():
        if applies:
            raise SettingError(key, problem)


def order_of(
    variant: Variant, name: str, resources: Resources, software: Software, batch: BatchJob
) -> BatchSpec:
    job, image = variant.job, resources.image
    entering = image and _APPTAINER.format(quote_path(resources.workdir), quote_path(image))
    resolved = replace(
        resolve(job, software.environment),
        python=software.python,
        activate=None,  # The script has it as shell text.
        wrapper=("bash", "-c", entering, "apptainer") if entering else (),
    )
    nproc = planner.processes_per_node(resolved, resources.gpus_per_node)
    if batch.scheduler != "slurm" and nproc > 1:  # PBS gives each rank as many threads as the node has CPUs.
        resolved = replace(resolved, env={"OMP_NUM_THREADS": "1", **resolved.env})
    raw = " ".join(resources.directive)
    return BatchSpec(
        replace(variant.run(name), nodes=resources.nodes, nproc=nproc, batch=batch),
        resolved,
        project_key(job.folder),
        None if resources.login else str(job.folder),
        remote_shell=resources.chosen_remote_shell,
        srun_flags=_container_flags(resources),
        walltime_s=parse_duration(resources.walltime, "walltime") if resources.walltime else None,
        requeue=resources.requeue,
        is_restartable=resources.requeue or bool(re.search(r"(^|\s)(--requeue|-r ?y)\b", raw)),
    )


def _container_flags(resources: Resources) -> list[str]:
    """Turn Pyxis directives into srun's flags. As directives they would contain the batch script too."""
    wanted = [one for one in resources.directive if one.strip().startswith("--container")]
    flags = [word for one in wanted for word in shlex.split(one)]
    mounts = [flag.partition("=")[2] for flag in flags if flag.startswith("--container-mounts=")]
    own = ",".join([*mounts, f"{resources.workdir}:{resources.workdir}"])
    return (
        [*(flag for flag in flags if not flag.startswith("--container-mounts=")), f"--container-mounts={own}"]
        if flags
        else []
    )


def build(order: BatchSpec, directives: list[str], workdir: str, code: str, python: str | None) -> str:
    """Write the batch script. `code` holds ec2ddp's package, and `python` is the interpreter to try first."""
    assert order.about.batch
    job = order.about.batch
    shown = replace(order, about=replace(order.about, created=0, batch=replace(job, activation=None)))
    parts = {"format": BATCH_SPEC.version, **_without_defaults(shown)}
    lines = [
        "#!/bin/bash",
        *directives,
        "# shellcheck disable=SC2016",
        "",
        f"run={quote_path(str(PurePosixPath(workdir, order.about.id)))}",
        f"ec2ddp={quote_path(code)}",
        *([] if job.scheduler == "slurm" or job.in_allocation else ["PATH=${PBS_O_PATH:-$PATH}"]),
        *finding_python(job.activation, python),
        "",
        "# This starts a runner on each node, and each of those its node's part of the job below.",
        f'exec "$python" -I -S -c {shell.quote(_START)} \\',
        """  "$ec2ddp" "$run" "$environment" <<'JOB'""",
        "{" + ",\n ".join(f'"{key}": {json.dumps(value)}' for key, value in parts.items()) + "}",
        "JOB\n",
    ]
    # Both schedulers take CRLF for a file from Windows. Here it can only be within a user's quoted text.
    return "\n".join(lines).replace("\r\n", "\r''\n")


def _without_defaults(value: Any) -> Any:
    if not is_dataclass(value):
        return value
    return {
        one.name: _without_defaults(getattr(value, one.name))
        for one in fields(value)
        if getattr(value, one.name)
        != (one.default if one.default_factory is MISSING else one.default_factory())
    }
