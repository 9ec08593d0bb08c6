"""Commands for PBS and Slurm clusters: submit, queue and prepare."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ec2ddp import config
from ec2ddp.batch.resources import SCHEDULERS, Resources
from ec2ddp.cli.options import CONSOLE, JOB, TARGET, DryRun, Group, JobCommand, flag, name_flag, with_groups
from ec2ddp.cli.output import print_json, print_table
from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.job import Job
from ec2ddp.spec import Target
from ec2ddp.units import count

if TYPE_CHECKING:
    from ec2ddp.batch.login import Login
    from ec2ddp.batch.scheduler import Scheduler

_FLAGS = {
    "scheduler": flag(str, "Default: the one that is installed.", metavar="|".join(SCHEDULERS)),
    "login": flag(str, "Work on this login node, through your ssh. Default: here.", metavar="HOST"),
    "nodes": flag(int, "How many nodes. Default: 1.", metavar="N"),
    "gpus_per_node": flag(int, "Default: 0.", metavar="N"),
    "cpus_per_node": flag(int, "Default: one for each process.", "--cpus-per-node", "--cpus", metavar="N"),
    "memory": flag(str, "For each node, such as 64G.", "--memory", "--mem", metavar="SIZE"),
    "walltime": flag(str, "Such as 12h or 12:00:00. Default: the queue's.", metavar="DURATION"),
    "queue": flag(str, "The queue or partition.", "--queue", "--partition", metavar="NAME"),
    "account": flag(str, "The account to charge.", metavar="NAME"),
    "directive": flag(list[str], "Add a raw #SBATCH or #PBS option.", metavar="OPTION"),
    "remote_shell": flag(str, "How a PBS job reaches its nodes. Default: ssh.", metavar="ssh|pbsdsh"),
    "workdir": flag(str, "Run folders go here, on a shared disk. Default: ~/ec2ddp-jobs.", metavar="DIR"),
    "modules": flag(list[str], "Environment modules to load.", metavar="A,B"),
    "conda": flag(str, "A conda environment's name or path.", metavar="ENV"),
    "conda_dir": flag(str, "Where conda is, if not on PATH. Default: ~/miniforge3.", metavar="DIR"),
    "venv": flag(str, "A virtual environment's path on the cluster.", metavar="DIR"),
    "image": flag(str, "An Apptainer or Singularity image to run in.", metavar="FILE"),
}


def _resources(flags: dict[str, Any]) -> Resources:
    # The flag answers for the file's `queue` and `partition` alike.
    return config.load(Resources, {**flags, "partition": flags.get("queue")})


def _group(*keys: str) -> Group:
    return Group({key: _FLAGS[key] for key in keys}, _resources)


NAME = Group({"name": flag(str, "Keeps runs apart. Default: default.", metavar="NAME")}, TARGET.build)
_queue_command = with_groups(target=NAME, resources=_group("scheduler", "login"), console=CONSOLE)

States = Annotated[
    list[str] | None,
    typer.Option("--state", metavar="STATE", help="Only queued, held, running, suspended or ending jobs."),
]


def register(app: typer.Typer) -> None:
    queue = typer.Typer(rich_markup_mode=None)
    queue.callback(invoke_without_command=True, help="Show PBS or Slurm jobs, queues and nodes, or cancel.")(
        _jobs_by_default
    )
    for command in (jobs, show, queues, nodes, cancel):
        queue.command()(command)
    app.command(cls=JobCommand)(submit)
    app.add_typer(queue, name="queue")
    app.command()(prepare)


@with_groups(job=JOB, resources=_group(*_FLAGS), target=NAME, console=CONSOLE)
def submit(job: Job, resources: Resources, target: Target, console: Console, dry_run: DryRun = False) -> None:
    """Queue a job, or a sweep of them, on a PBS or Slurm cluster."""
    from ec2ddp.batch import submission, submitting

    if not dry_run:
        runs = submission.submit(job, resources, target, console).runs
        if console.json:
            keys = ("id", "job_id", "scheduler", "folder", "params")
            print_json({"sweep": runs[0].sweep, "runs": [{k: getattr(r, k) for k in keys} for r in runs]})
        else:
            console.say(f"`ec2ddp logs {runs[0].id} --follow{name_flag(target)}` shows its output.")
            print(runs[0].sweep or runs[0].id)
        return
    plan = submitting.dry_run(job, resources, target.name)
    submitting.describe(plan, console)
    if setup := plan.request.software.installation:
        console.say("\n  ".join(["First, on the login node, unless it was done before:", *setup]))
    if console.json:
        listed = [{"id": v.id, "params": v.params, "script": plan.scripts[v.id]} for v in plan.variants]
        print_json({"sweep": plan.variants[0].sweep_id, "setup": setup, "runs": listed})
    else:
        sys.stdout.buffer.write(os.fsencode("\n".join(plan.scripts.values())))


Everyone = Annotated[bool, typer.Option("--all", help="Everyone's jobs, not only yours.")]


@_queue_command
def _jobs_by_default(
    context: typer.Context,
    target: Target,
    resources: Resources,
    console: Console,
    everyone: Everyone = False,
    state: States = None,
) -> None:
    if not context.invoked_subcommand:
        _list_jobs(resources, console, everyone, state)
    elif any(context.params.values()):
        raise UsageError(f"Put the options after `{context.invoked_subcommand}`.")


@_queue_command
def jobs(
    target: Target, resources: Resources, console: Console, everyone: Everyone = False, state: States = None
) -> None:
    """List jobs with their nodes. This is what `queue` alone does."""
    _list_jobs(resources, console, everyone, state)


def _list_jobs(resources: Resources, console: Console, everyone: bool, state: list[str] | None) -> None:
    from ec2ddp.batch.queue import parse_states

    states = parse_states(state or ())
    login, scheduler = _connect(resources)
    found = [job for job in scheduler.jobs(login, None if everyone else login.user) if job.state in states]
    _print(console, "jobs", found, ("id", "name", "user", "state", "queue", "elapsed", "nodes", "reason"))


@_queue_command
def show(
    job: Annotated[str, typer.Argument(help="A job's number or a run's id.")],
    target: Target,
    resources: Resources,
    console: Console,
) -> None:
    """Show all that the scheduler knows about one job."""
    from ec2ddp.batch.queue import matching

    login, scheduler = _connect(resources)
    found = matching(scheduler.jobs(login, None), job)
    if len(found) != 1:
        problem = f"{count(len(found), 'queued or running job')} match {job}"
        raise Ec2ddpError(f"{problem}. Name one from `ec2ddp queue --all`.")
    details = scheduler.details(login, found[0].id)
    if console.json:
        print_json({**asdict(found[0]), "details": details})
    else:
        print_table(("attribute", "value"), details.items())


@_queue_command
def queues(target: Target, resources: Resources, console: Console) -> None:
    """List the queues or partitions."""
    login, scheduler = _connect(resources)
    found = scheduler.queues(login)
    _print(console, "queues", found, ("name", "open", "max_walltime", "running", "queued"))


@_queue_command
def nodes(
    target: Target,
    resources: Resources,
    console: Console,
    pattern: Annotated[str, typer.Argument(help="Part of a name, or a pattern such as 'gpu*'.")] = "",
) -> None:
    """List the nodes with their free CPUs and GPUs."""
    from fnmatch import fnmatchcase

    wanted = pattern.lower()
    login, scheduler = _connect(resources)
    glob = wanted if set(wanted) & set("*?[") else f"*{wanted}*"
    found = [node for node in scheduler.nodes(login) if fnmatchcase(node.name.lower(), glob)]
    _print(console, "nodes", found, ("name", "state", "free_cpus", "cpus", "free_gpus", "gpus"))


@_queue_command
def cancel(
    target: Target,
    resources: Resources,
    console: Console,
    ids: Annotated[list[str] | None, typer.Argument(help="Job numbers, or ids of runs or sweeps.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="All of your jobs.")] = False,
    state: States = None,
) -> None:
    """Cancel jobs of your own, after confirming."""
    from ec2ddp.batch import queue

    states = queue.parse_states(state or ())
    if (ids and everything) or not (ids or everything or state):
        raise UsageError("Either name the jobs to cancel, or give --all or --state.")
    login, scheduler = _connect(resources)
    cancelled = queue.cancel(login, scheduler, ids or (), states, console)
    if console.json:
        print_json({"cancelled": [asdict(job) for job in cancelled]})
    else:
        print(f"Cancelled {count(len(cancelled), 'job')}.")


@with_groups(target=NAME, resources=_group("login", "modules", "conda", "conda_dir"), console=CONSOLE)
def prepare(
    target: Target,
    resources: Resources,
    console: Console,
    requirements: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: environment.yml, if there is one.")
    ] = None,
    tools: Annotated[bool, typer.Option("--tools", help="Also tmux, git and htop, where missing.")] = False,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="A mirror of Miniforge's releases.")
    ] = None,
) -> None:
    """Prepare a cluster account without root: conda, and the environment of environment.yml."""
    from ec2ddp.batch import software

    usual = (path for path in map(Path, ("environment.yml", "environment.yaml")) if path.is_file())
    name = software.prepare(resources, requirements or next(usual, None), tools, mirror, console)
    if console.json:
        print_json({"conda": name, "conda_dir": resources.conda_dir})
    elif name:
        folder = "" if resources.conda_dir == Resources.conda_dir else f" --conda-dir {resources.conda_dir}"
        print(f"The environment is ready. Submit with --conda {name}{folder}")
    else:
        print("conda is ready. There is no environment.yml here, so no environment was made.")


def _connect(resources: Resources) -> tuple["Login", "Scheduler"]:
    from ec2ddp.batch.login import Login
    from ec2ddp.batch.scheduler import discover

    login = Login(resources.login)
    return login, discover(login, resources.scheduler)


def _print(console: Console, kind: str, items: Sequence[Any], columns: Sequence[str]) -> None:
    def cell(value: object) -> object:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return (",".join(value) or None) if isinstance(value, tuple) else value

    if console.json:
        print_json({kind: [asdict(item) for item in items]})
    elif items:
        print_table(columns, [[cell(getattr(item, column)) for column in columns] for item in items])
    else:
        print(f"No {kind}.")
