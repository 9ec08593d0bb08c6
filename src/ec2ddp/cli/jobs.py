"""Commands about runs: train, run, resume, logs, stop and fetch."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ec2ddp.cli.clusters import print_requests
from ec2ddp.cli.options import (
    CLUSTER,
    CONSOLE,
    JOB,
    RESULTS,
    TARGET,
    DryRun,
    JobCommand,
    RunId,
    name_flag,
    with_groups,
)
from ec2ddp.cli.output import print_json
from ec2ddp.console import Console
from ec2ddp.errors import NoClusterError, UsageError
from ec2ddp.job import Job, check_runnable, variants
from ec2ddp.spec import ClusterSpec, Target
from ec2ddp.units import count

if TYPE_CHECKING:
    from ec2ddp.api import LiveCluster
    from ec2ddp.batch.submission import Submission
    from ec2ddp.runs import RunInfo

Detach = Annotated[bool, typer.Option("--detach", "-d", help="Return once the run has started.")]
To = Annotated[Path, typer.Option("--to", metavar="DIR", help="Each run gets a folder in here.")]


def register(app: typer.Typer) -> None:
    for job_command in (train, run):
        app.command(cls=JobCommand)(job_command)
    for command in (resume, logs, stop, fetch):
        app.command()(command)


@with_groups(job=JOB, target=TARGET, console=CONSOLE)
def train(
    job: Job, target: Target, console: Console, detach: Detach = False, dry_run: DryRun = False
) -> None:
    """Deploy a job, run it, and stream its output. The exit status is the job's."""
    from ec2ddp import api, state
    from ec2ddp.batch import allocation

    check_runnable(job)
    if not state.cluster_folder(target.name).exists() and (held := allocation.current()):
        if detach:
            raise UsageError("A run inside an allocation cannot be detached. Use `ec2ddp submit`.")
        raise typer.Exit(allocation.train(held, job, console, dry_run, target.name))
    with api.connect(target, console) as live:
        if dry_run:
            return _print_plans(live, job, console)
        if job.sweep:
            console.say(f"The sweep has {count(len(variants(job)), 'run')}, which take turns")
        try:
            ids = live.start(job)
        except KeyboardInterrupt:
            console.say("Interrupted. Unless a run was announced above, none has started.")
            raise
        return _attend(live, ids, target, console, detach)


def _print_plans(live: "LiveCluster", job: Job, console: Console) -> None:
    from ec2ddp import planning, starting

    plans = starting.dry_run(live.session, job, console)
    if console.json:
        print_json({"plans": [asdict(plan) for plan, _ in plans]})
    else:
        text = "\n\n".join(planning.as_shell(plan, node) for plan, node in plans)
        console.output(f"{text}\n".encode(errors="surrogateescape"))


def _attend(live: "LiveCluster", ids: list[str], target: Target, console: Console, detach: bool) -> None:
    name = ids[0].rpartition("-")[0] if len(ids) > 1 else ids[0]
    if detach:
        console.say(_how_to_return(name, target))
        return print_json({"runs": [{"id": run_id} for run_id in ids]}) if console.json else print(name)
    with _detaching(name, target, console):
        return _conclude([_announced(live.wait(run_id), console) for run_id in ids], console)


def _how_to_return(run_id: str | None, target: Target) -> str:
    named = (f" {run_id}" if run_id else "") + name_flag(target)
    return f"Watch it with `ec2ddp logs{named} --follow`, and end it with `ec2ddp stop{named}`."


@contextlib.contextmanager
def _detaching(run_id: str | None, target: Target, console: Console) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        console.say(f"\nDetached. The run goes on. {_how_to_return(run_id, target)}")
        raise


@contextlib.contextmanager
def _pointing_to_saved_logs(target: Target) -> Iterator[None]:
    from ec2ddp import state

    try:
        yield
    except NoClusterError as absence:
        if not (saved := state.saved_logs(target.name)).exists():
            raise
        raise NoClusterError(f"{absence}\nThe logs that `down` saved are in {saved}") from None


def _announced(run: "RunInfo", console: Console) -> "RunInfo":
    from ec2ddp.cli import views

    console.say(views.outcome(run))
    return run


def _conclude(results: Sequence["RunInfo"], console: Console, **more: Any) -> None:
    from ec2ddp.cli import views

    if console.json:
        print_json({"runs": list(map(views.run_document, results)), **more})
    raise typer.Exit(next((run.exit_code for run in results if run.exit_code), 0))


@with_groups(job=JOB, spec=CLUSTER, target=TARGET, console=CONSOLE)
def run(
    job: Job, spec: ClusterSpec, target: Target, console: Console, to: To = RESULTS, dry_run: DryRun = False
) -> None:
    """Up, train, fetch and down. The cluster goes after a failure or Ctrl-C too."""
    from ec2ddp import api, starting

    if dry_run:
        starting.announce_deploy(job, console)
        return print_requests(spec, target, console)
    results, removal = api.run(spec, job, target, replace(console, outlives_pipe=True), to)
    for result in results:
        _announced(result, console)
    return _conclude(results, console, spent_usd=removal.spent_usd, folder=str(to))


@with_groups(target=TARGET, console=CONSOLE)
def resume(target: Target, console: Console, run_id: RunId = None, detach: Detach = False) -> None:
    """Go on with a run from its checkpoint. Lost or stopped hosts are brought back first."""
    from ec2ddp import api

    if _submitted(run_id, target, console):
        raise UsageError("A scheduler's run is not resumed. Submit it again: it takes over the checkpoint.")
    with api.connect(target, console) as live:
        _attend(live, live.resume(run_id), target, console, detach)


def _submitted(run_id: str | None, target: Target, console: Console) -> "Submission | None":
    """The scheduler's runs, if they are meant. With no id, a cluster of the name comes first."""
    from ec2ddp import state
    from ec2ddp.batch import runs, submission

    if state.cluster_folder(target.name).exists():
        meant = run_id and runs.find(run_id, target.name)
    else:
        meant = runs.recorded(target.name)
    return submission.submitted(run_id, target, console) if meant else None


@with_groups(target=TARGET, console=CONSOLE)
def logs(
    target: Target,
    console: Console,
    run_id: RunId = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Wait for the end, and exit as the job does.")
    ] = False,
    node: Annotated[str | None, typer.Option(metavar="N", help="This node's lines alone.")] = None,
    rank: Annotated[int | None, typer.Option(metavar="R", help="This rank's lines alone.")] = None,
) -> None:
    """Print a run's output."""
    from ec2ddp import api

    with _detaching(run_id, target, console):
        if submitted := _submitted(run_id, target, console):
            number = (node or "").removeprefix("node")
            if node and not number.isdecimal():
                raise UsageError(f"{node!r} is not a node such as node1.")
            codes = submitted.logs(follow, int(number) if node else None, rank)
            if console.json:
                print_json({"runs": [{"id": key, "exit_code": code} for key, code in codes.items()]})
            raise typer.Exit(next(filter(None, codes.values()), 0) if follow else 0)
        with _pointing_to_saved_logs(target), api.connect(target, console) as live:
            results = [_announced(run, console) for run in live.logs(run_id, follow, node, rank)]
    with contextlib.suppress(*([] if follow else [typer.Exit])):
        _conclude(results, console)


@with_groups(target=TARGET, console=CONSOLE)
def stop(target: Target, console: Console, run_id: RunId = None) -> None:
    """End a run: every process of it, and no other."""
    from ec2ddp import api

    if submitted := _submitted(run_id, target, console):
        states = {key: status.state for key, status in submitted.stop().items()}
    else:
        with api.connect(target, console) as live:
            states = {run.id: run.state for run in live.stop(run_id)}
    if console.json:
        print_json({"runs": [{"id": key, "state": state} for key, state in states.items()]})
    elif not submitted:
        print("\n".join(f"{key}: {state}" for key, state in states.items()))


@with_groups(target=TARGET, console=CONSOLE)
def fetch(
    target: Target,
    console: Console,
    run_id: RunId = None,
    to: To = RESULTS,
    every: Annotated[bool, typer.Option("--all", help="Every run of the cluster.")] = False,
) -> None:
    """Bring back a run's outputs and logs from every node."""
    from ec2ddp import api
    from ec2ddp.batch.runs import recorded
    from ec2ddp.batch.submission import Submission

    if submitted := _submitted(run_id, target, console):
        folders = (Submission(recorded(target.name), console) if every else submitted).fetch(to)
    else:
        with api.connect(target, console) as live:
            folders = live.fetch(run_id, to, every)
    print_json({"folders": list(map(str, folders))}) if console.json else print(*folders, sep="\n")
