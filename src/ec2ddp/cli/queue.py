"""`ec2ddp queue`: a scheduler's jobs, queues and nodes."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ec2ddp import api
from ec2ddp.cli.options import with_settings
from ec2ddp.cli.views import print_json, print_table
from ec2ddp.console import Console
from ec2ddp.errors import UsageError
from ec2ddp.model.units import count
from ec2ddp.settings.cluster import Target
from ec2ddp.settings.resources import Resources

app = typer.Typer(rich_markup_mode=None)
Name = Annotated[Target, {"name"}]
Where = Annotated[Resources, {"scheduler", "login"}]

States = Annotated[
    list[str] | None,
    typer.Option("--state", metavar="STATE", help="Only queued, held, running, suspended or ending jobs."),
]
Everyone = Annotated[bool, typer.Option("--all", help="Everyone's jobs, not only yours.")]


@app.callback(invoke_without_command=True)
@with_settings
def _jobs_by_default(
    context: typer.Context,
    target: Name,
    resources: Where,
    console: Console,
    everyone: Everyone = False,
    state: States = None,
) -> None:
    if not context.invoked_subcommand:
        _list_jobs(resources, console, everyone, state)
    elif any(context.params.values()):
        raise UsageError(f"Put the options after `{context.invoked_subcommand}`.")


@app.command()
@with_settings
def jobs(
    target: Name, resources: Where, console: Console, everyone: Everyone = False, state: States = None
) -> None:
    """List jobs with their nodes. This is what `queue` alone does."""
    _list_jobs(resources, console, everyone, state)


@app.command()
@with_settings
def show(
    job: Annotated[str, typer.Argument(help="A job's number or a run's id.")],
    target: Name,
    resources: Where,
    console: Console,
) -> None:
    """Show all that the scheduler knows about one job."""
    found, details = api.schedulers.SchedulerQueue(resources).details(job)
    if console.json:
        print_json({**asdict(found), "details": details})
    else:
        print_table(("attribute", "value"), details.items())


@app.command()
@with_settings
def queues(target: Name, resources: Where, console: Console) -> None:
    """List the queues or partitions."""
    found = api.schedulers.SchedulerQueue(resources).queues()
    _print(console, "queues", found, ("name", "open", "max_walltime", "running", "queued"))


@app.command()
@with_settings
def nodes(
    target: Name,
    resources: Where,
    console: Console,
    pattern: Annotated[str, typer.Argument(help="Part of a name, or a pattern such as 'gpu*'.")] = "",
) -> None:
    """List the nodes with their free CPUs and GPUs."""
    found = api.schedulers.SchedulerQueue(resources).nodes(pattern)
    _print(console, "nodes", found, ("name", "state", "free_cpus", "cpus", "free_gpus", "gpus"))


@app.command()
@with_settings
def cancel(
    target: Name,
    resources: Where,
    console: Console,
    ids: Annotated[list[str] | None, typer.Argument(help="Job numbers, or ids of runs or sweeps.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="All of your jobs.")] = False,
    state: States = None,
) -> None:
    """Cancel jobs of your own, after confirming."""
    states = api.schedulers.parse_states(state or ())
    if (ids and everything) or not (ids or everything or state):
        raise UsageError("Either name the jobs to cancel, or give --all or --state.")
    cancelled = api.schedulers.SchedulerQueue(resources).cancel(ids or (), states, console)
    if console.json:
        print_json({"cancelled": [asdict(job) for job in cancelled]})
    else:
        print(f"Cancelled {count(len(cancelled), 'job')}.")


def _list_jobs(resources: Resources, console: Console, everyone: bool, state: list[str] | None) -> None:
    states = api.schedulers.parse_states(state or ())
    found = api.schedulers.SchedulerQueue(resources).jobs(everyone, states)
    _print(console, "jobs", found, ("id", "name", "user", "state", "queue", "elapsed", "nodes", "reason"))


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
