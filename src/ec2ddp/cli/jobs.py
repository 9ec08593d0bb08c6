"""Commands about runs: train, run, resume, logs, stacks, stop and fetch."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ec2ddp.cli import views
from ec2ddp.cli.options import RESULTS, DryRun, RunId, name_flag
from ec2ddp.cli.output import print_json
from ec2ddp.console import Console
from ec2ddp.errors import NoClusterError, UsageError
from ec2ddp.model.runs import RunInfo
from ec2ddp.settings.cluster import ClusterSpec, Target
from ec2ddp.settings.job import Job

if TYPE_CHECKING:
    from ec2ddp.api.live import LiveCluster

Detach = Annotated[bool, typer.Option("--detach", "-d", help="Return once the run has started.")]
To = Annotated[Path, typer.Option("--to", metavar="DIR", help="Each run gets a folder in here.")]


def train(
    job: Job,
    target: Target,
    console: Console,
    detach: Detach = False,
    enqueue: Annotated[
        bool, typer.Option("--enqueue", help="Add it to the cluster's queue, and return.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Deploy a job, run it, and stream its output. The exit status is the job's."""
    from ec2ddp.api import clusters as api

    if (status := api.train_in_allocation(job, target, console, detach or enqueue, dry_run)) is not None:
        raise typer.Exit(status)
    with api.connect(target, console) as live:
        if dry_run:
            documents, texts = zip(*api.plans(live, job, console), strict=True)
            return (
                print_json({"plans": documents})
                if console.json
                else console.output(os.fsencode("\n\n".join(texts) + "\n"))
            )
        try:
            ids = live.enqueue(job) if enqueue else live.start(job)
        except KeyboardInterrupt:
            console.say("Interrupted. Unless a run was announced above, none has started.")
            raise
        return _attend(live, ids, target, console, detach or enqueue)


def _attend(live: "LiveCluster", ids: list[str], target: Target, console: Console, detach: bool) -> None:
    name = _name_of(ids)
    if detach and live.info.spot and not live.info.unattended:
        console.warn(
            "if AWS takes a spot node now, nothing replaces it: the run waits for `ec2ddp resume` while the "
            "other nodes bill. A cluster made with `up --unattended` recovers by itself."
        )
    if detach:
        return _leave(ids, target, console)
    with _detaching(name, target, console):
        return _conclude([_announced(live.wait(run_id), console) for run_id in ids], console)


def _name_of(ids: list[str]) -> str:
    return ids[0].rpartition("-")[0] if len(ids) > 1 else ids[0]


def _leave(ids: list[str], target: Target, console: Console) -> None:
    console.say(_how_to_return(_name_of(ids), target))
    print_json({"runs": [{"id": run_id} for run_id in ids]}) if console.json else print(_name_of(ids))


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


def _announced(run: RunInfo, console: Console) -> RunInfo:
    console.say(views.outcome(run))
    return run


def _conclude(results: Sequence[RunInfo], console: Console, **more: Any) -> None:
    if console.json:
        print_json({"runs": [run.document() for run in results], **more})
    raise typer.Exit(next((run.exit_code for run in results if run.exit_code), 0))


def run(
    job: Job,
    spec: ClusterSpec,
    target: Target,
    console: Console,
    to: To = RESULTS,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave it all to an unattended cluster.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Up, train, fetch and down. The cluster goes after a failure or Ctrl-C too."""
    from ec2ddp.api import clusters as api

    if dry_run:
        shown = api.for_detached(spec, target) if detach else spec
        return print_json(api.planned_calls(shown, job, target, console))
    if detach:
        return _leave(api.run_detached(spec, job, target, console), target, console)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # With its terminal closed, it still sees the run through.
    results, removal = api.run(spec, job, target, replace(console, outlives_pipe=True), to)
    for result in results:
        console.say(views.outcome(result, can_resume=False))
    return _conclude(results, console, spent_usd=removal.spent_usd, folder=str(to))


def resume(
    context: typer.Context,
    target: Target,
    console: Console,
    run_id: Annotated[
        str | None, typer.Argument(metavar="[RUN] [-- ARGS]", help="Default: the latest.")
    ] = None,
    detach: Detach = False,
) -> None:
    """Go on with a run from its newest save, with any new ARGS. Lost or stopped hosts are brought back."""
    from ec2ddp.api import clusters as api, schedulers

    if submitted := schedulers.submitted_if_meant(run_id, target, console):
        # As `submit` does, it returns at once: the job may wait in the queue for days.
        return _leave([run.id for run in submitted.resume(context.meta.get("args")).runs], target, console)
    with api.cluster_for(run_id, target, console) as live:
        return _attend(live, live.resume(run_id, context.meta.get("args")), target, console, detach)


def logs(
    target: Target,
    console: Console,
    run_id: RunId = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Wait for the end, and exit as the job does.")
    ] = False,
    node: Annotated[str | None, typer.Option(metavar="N", help="This node's lines alone.")] = None,
    rank: Annotated[int | None, typer.Option(metavar="R", help="This rank's lines alone.")] = None,
    tail: Annotated[int | None, typer.Option(metavar="N", help="Each node's last N lines alone.")] = None,
) -> None:
    """Print a run's output."""
    from ec2ddp.api import clusters as api, schedulers

    with _detaching(run_id, target, console):
        if submitted := schedulers.submitted_if_meant(run_id, target, console):
            number = (node or "").removeprefix("node")
            if node and not number.isdecimal():
                raise UsageError(f"{node!r} is not a node such as node1.")
            codes = submitted.logs(follow, int(number) if node else None, rank, tail)
            ended = [
                {**_announced(run, console).document(), "exit_code": codes[run.id]} for run in submitted.runs
            ]
            if console.json:
                print_json({"runs": ended})
            raise typer.Exit(next(filter(None, codes.values()), 0) if follow else 0)
        try:
            with api.open_runs(target, console) as live:
                results = [_announced(run, console) for run in live.logs(run_id, follow, node, rank, tail)]
        except NoClusterError as absence:
            if not (saved := api.saved_logs(target)):
                raise
            raise NoClusterError(f"{absence}\nThe logs that `down` saved are in {saved}") from None
    with contextlib.suppress(*([] if follow else [typer.Exit])):
        _conclude(results, console)


def stacks(target: Target, console: Console, run_id: RunId = None) -> None:
    """Show where each rank of a run stands in its Python code. The run goes on."""
    from ec2ddp.api import clusters as api, schedulers

    if submitted := schedulers.submitted_if_meant(run_id, target, console):
        groups = submitted.stacks()
    else:
        with api.connect(target, console) as live:
            groups = live.stacks(run_id)
    print_json({"stacks": list(map(asdict, groups))}) if console.json else print(*groups, sep="\n\n")


def stop(target: Target, console: Console, run_id: RunId = None) -> None:
    """End a run: every process of it, and no other."""
    from ec2ddp.api import clusters as api, schedulers

    if submitted := schedulers.submitted_if_meant(run_id, target, console):
        states = {key: status.state for key, status in submitted.stop().items()}
    else:
        with api.connect(target, console) as live:
            states = {run.id: run.state for run in live.stop(run_id)}
    if console.json:
        print_json({"runs": [{"id": key, "state": state} for key, state in states.items()]})
    elif not submitted:
        print("\n".join(f"{key}: {state}" for key, state in states.items()))


def fetch(
    target: Target,
    console: Console,
    run_id: RunId = None,
    to: To = RESULTS,
    every: Annotated[bool, typer.Option("--all", help="Every run of the cluster.")] = False,
) -> None:
    """Bring back a run's newest save, outputs and logs."""
    from ec2ddp.api import clusters as api, schedulers

    if submitted := schedulers.submitted_if_meant(run_id, target, console, every):
        folders = submitted.fetch(to)
    else:
        with api.open_runs(target, console) as live:
            folders = live.fetch(run_id, to, every)
    print_json({"folders": list(map(str, folders))}) if console.json else print(*folders, sep="\n")
