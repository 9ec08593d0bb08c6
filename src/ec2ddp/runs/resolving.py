"""Resolving a job: checked against the project, and turned into data that needs no laptop."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import PurePosixPath
from typing import Any

from ec2ddp.console import Console
from ec2ddp.core.run.job import REGISTRY_LOGIN, WEBHOOK, ResolvedJob
from ec2ddp.errors import SettingError, UsageError
from ec2ddp.model.units import (
    MAX_DURATION_S,
    format_duration,
    format_time,
    parse_duration,
    parse_limit,
    parse_moment,
)
from ec2ddp.runs import environments, project
from ec2ddp.runs.environments import Environment
from ec2ddp.runs.project import Project
from ec2ddp.runs.registries import login_for
from ec2ddp.runs.shell_jobs import (
    accelerate_file,
    accelerate_settings,
    check_shell_scripts,
)
from ec2ddp.runs.sweep import check_placeholders
from ec2ddp.settings.job import Job
from ec2ddp.settings.trainers import TRAINERS


def resolve(job: Job, environment: Environment | None = None) -> ResolvedJob:
    derived: dict[str, Any] = {
        **vars(environment or Environment()),
        "accelerate_settings": accelerate_settings(job),
        "wrapper": (),
        "code": None,
        "project_key": None,
        "is_built_in": bool(job.trainer),
        "cpu_processes": job.trainer.cpu_processes if job.trainer else 1,
        "needs_save": bool(job.from_run),
        "downloads": {name: source for name, source in job.data.items() if name not in job.local_data},
        "hang_timeout_s": job.hang_timeout and parse_duration(job.hang_timeout, "hang_timeout"),
        "mirror_every_s": parse_duration(job.mirror_every, "mirror_every"),
        "save_every_s": (parse_limit(job.save_every, "save_every") or 0) if job.save_every else None,
    }
    copied = {one.name: getattr(job, one.name) for one in fields(ResolvedJob) if one.name not in derived}
    return ResolvedJob(**copied, **derived)


def files_of(job: Job) -> Project:
    """The files to deploy, once it is clear that the job can run from them."""
    check_runnable(job)
    found = project.scan(job.folder)
    found.require(job.script and job.entry[0], job.requirements_file)
    check_shell_scripts(job, found.files)
    return found


def check_runnable(job: Job) -> None:
    """Catch on the laptop what would otherwise fail after machines have started to bill."""
    if not (job.script or job.module or (job.command or "").strip()):
        raise UsageError(
            f"Name what to train: a script, -m MODULE, --command TEXT, or one of {', '.join(TRAINERS)}."
        )
    if not job.folder.is_dir():
        raise SettingError("project", f"{job.folder} is not a folder.")
    if job.script and not job.trainer:
        if not (job.folder / job.script).is_file():
            raise UsageError(
                f"{job.script} is neither a file in {job.folder} nor a built-in trainer "
                f"({', '.join(TRAINERS)})."
            )
        if PurePosixPath(job.entry[0]).parts[0] == "..":
            raise UsageError(f"{job.script} lies outside {job.folder}. Run ec2ddp from the project's folder.")
        if job.script.endswith(".ipynb"):
            raise UsageError(f"{job.script} is no Python script. Name the one that torchrun would be given.")
    if job.script == "torchrun" and (own := next((arg for arg in job.args if arg.endswith(".py")), None)):
        raise UsageError(f"Here torchrun names a built-in trainer. Leave it out: {own} runs under torchrun.")
    if missing := [path for path in job.local_data.values() if not path.exists()]:
        raise SettingError("data", f"{missing[0]} does not exist.")
    if job.requirements and job.trainer:
        raise SettingError("requirements", "a built-in trainer brings its own. Use --setup to add packages.")
    if job.requirements and not (job.folder / job.requirements).is_file():
        raise SettingError("requirements", f"there is no {job.requirements} in {job.folder}.")
    accelerate_settings(job)
    secret_values(job.secret)
    if job.notify:
        _webhook()


def check_for_cluster(job: Job, console: Console) -> Environment:
    """Check what only a cluster demands, and say what environment and launcher the job gets."""
    if job.docker_image and (
        key := next(
            (k for k in ("setup", "requirements", "activate", "extra", "group") if getattr(job, k)), None
        )
    ):
        raise SettingError(key, "nothing is installed into an --image. Build it in, or run it in --command.")
    if job.docker_image and job.launcher == "mpirun":
        raise SettingError("launcher", "mpirun cannot start ranks in an --image. Use torchrun.")
    announce_choices(job, chosen := environments.choose(job), console)
    return chosen


def with_fixed_finish(job: Job, console: Console) -> Job:
    """Say how --finish-by is understood, and fix that moment, so that it counts from the command's start."""
    if not job.finish_by or job.finish_by.startswith("@"):
        return job
    left_s = (at := parse_moment(job.finish_by, "finish_by")) - time.time()
    if not 0 < left_s <= MAX_DURATION_S:
        problem = "has passed" if left_s <= 0 else "is over a year away"
        raise SettingError("finish_by", f"{format_time(at)} {problem}. Give another time.")
    console.say(f"Finish by {format_time(at)}, which is in {format_duration(left_s)}")
    return replace(job, finish_by=f"@{at}")


def announce_choices(job: Job, environment: Environment, console: Console) -> None:
    environments.announce(job, environment, console)
    if job.launcher == "accelerate":
        console.say(f"Accelerate's config: {accelerate_file(job) or 'none, so its defaults apply'}")
    check_placeholders(job, console)


def secret_values(names: Sequence[str]) -> dict[str, str]:
    if missing := [name for name in names if not os.environ.get(name)]:
        raise SettingError("secret", f"{missing[0]} is not set in your environment. Export it first.")
    return {name: os.environ[name] for name in names}


def secrets_of(job: ResolvedJob, profile: str | None) -> dict[str, str]:
    """The job's secrets, with its registry's login and its webhook's address."""
    login = job.docker_image and login_for(job.docker_image, profile)
    return (
        secret_values(job.secret)
        | ({REGISTRY_LOGIN: login} if login else {})
        | ({WEBHOOK: _webhook()} if job.notify else {})
    )


def _webhook() -> str:
    if not re.fullmatch(r"https?://[^\s/]+(/\S*)?", webhook := os.environ.get(WEBHOOK, "").strip()):
        raise SettingError("notify", f"export the webhook's https:// address as {WEBHOOK} first.")
    return webhook
