"""Commands about runs: train, run, resume, logs, stacks, stop, files, fetch and rm."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ec2ddp import api
from ec2ddp.cli.options import RESULTS, DryRun, RunId
from ec2ddp.cli.views import outcome, print_json
from ec2ddp.console import Console
from ec2ddp.errors import NoClusterError
from ec2ddp.model.runs import RunInfo, base_id
from ec2ddp.model.units import count, format_size
from ec2ddp.settings.cluster import ClusterSpec, Target, name_flag
from ec2ddp.settings.job import Job
from ec2ddp.state import saved_logs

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
    status = api.clusters.train_in_allocation(job, target, console, detach or enqueue, dry_run)
    if status is not None:
        raise typer.Exit(status)
    with api.clusters.connect(target, console) as live:
        if dry_run:
            documents, texts = zip(*live.plans(job), strict=True)
            if console.json:
                return print_json({"plans": documents})
            return console.output(os.fsencode("\n\n".join(texts) + "\n"))
        try:
            ids = live.enqueue(job) if enqueue else live.start(job)
        except KeyboardInterrupt:
            console.say("Interrupted. Unless a run was announced above, none has started.")
            raise
        return _follow_or_detach(live, ids, target, console, detach or enqueue)


def _follow_or_detach(
    live: "api.live.LiveCluster", ids: list[str], target: Target, console: Console, detach: bool
) -> None:
    if detach and live.info.spot and not live.info.unattended:
        console.warn(
            "if AWS takes a spot node now, nothing replaces it: the run waits for `ec2ddp resume` while the "
            "other nodes bill. A cluster made with `up --unattended` recovers by itself."
        )
    if detach:
        return _detach(ids, target, console)
    with _detaching(_run_or_sweep_id(ids), target, console):
        return _exit([_announced(live.wait(run_id), console) for run_id in ids], console)


def _run_or_sweep_id(ids: list[str]) -> str:
    return (len(ids) > 1 and base_id(ids[0])) or ids[0]


def _detach(ids: list[str], target: Target, console: Console) -> None:
    console.say(_how_to_return(_run_or_sweep_id(ids), target))
    print_json({"runs": [{"id": run_id} for run_id in ids]}) if console.json else print(_run_or_sweep_id(ids))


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
    console.say(outcome(run))
    return run


def _exit(results: Sequence[RunInfo], console: Console, as_job: bool = True, **more: Any) -> None:
    """Print the results if JSON is wanted, and exit. With `as_job`, the status is the first failed run's."""
    if console.json:
        print_json({"runs": [run.document() for run in results], **more})
    raise typer.Exit(next((run.exit_code for run in results if run.exit_code), 0) if as_job else 0)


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
    no_fetch: Annotated[bool, typer.Option("--no-fetch", help="Leave the results in the --store.")] = False,
) -> None:
    """Up, train, fetch and down. The cluster goes after a failure or Ctrl-C too."""
    if dry_run:
        shown = api.clusters.for_detached(spec, target) if detach else spec
        return print_json(api.clusters.planned_calls(shown, job, target, console))
    if detach:
        return _detach(api.clusters.run_detached(spec, job, target, console), target, console)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # With its terminal closed, it still sees the run through.
    results, removal = api.clusters.run(
        spec, job, target, replace(console, outlives_pipe=True), to, not no_fetch
    )
    for result in results:
        console.say(outcome(result, can_resume=removal.is_kept))
    return _exit(results, console, spent_usd=removal.spent_usd, folder=str(to), kept=removal.is_kept)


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
    with api.runs.find_runs(run_id, target, console, "resume") as found:
        ids = found.resume(run_id, context.meta.get("args"))
        if isinstance(found, api.live.LiveCluster):
            return _follow_or_detach(found, ids, target, console, detach)
    return _detach(ids, target, console)  # As `submit` does: a scheduler's job may wait for days.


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
    try:
        with (
            _detaching(run_id, target, console),
            api.runs.find_runs(run_id, target, console, "read") as found,
        ):
            results = [_announced(run, console) for run in found.logs(run_id, follow, node, rank, tail)]
    except NoClusterError as absence:
        if not (saved := saved_logs(target.name)).exists():
            raise
        raise NoClusterError(f"{absence}\nThe logs that `down` saved are in {saved}") from None
    _exit(results, console, as_job=follow)


def stacks(target: Target, console: Console, run_id: RunId = None) -> None:
    """Show where each rank of a run stands in its Python code. The run goes on."""
    with api.runs.find_runs(run_id, target, console, "control") as found:
        groups = found.stacks(run_id)
    print_json({"stacks": list(map(asdict, groups))}) if console.json else print(*groups, sep="\n\n")


def stop(target: Target, console: Console, run_id: RunId = None) -> None:
    """End a run: every process of it, and no other."""
    with api.runs.find_runs(run_id, target, console, "control") as found:
        runs = found.stop(run_id)
    if console.json:
        print_json({"runs": [{"id": run.id, "state": run.state} for run in runs]})
    elif not any(run.batch for run in runs):  # Stopping a scheduler's runs has announced each already.
        print("\n".join(f"{run.id}: {run.state}" for run in runs))


def fetch(
    target: Target,
    console: Console,
    run_id: RunId = None,
    to: To = RESULTS,
    every: Annotated[bool, typer.Option("--all", help="Every run of the cluster.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Just the outputs that fit this.")
    ] = None,
) -> None:
    """Bring back a run's newest save, outputs, logs and code."""
    with api.runs.find_runs(run_id, target, console, "read") as found:
        folders = found.fetch(run_id, to, every, only or ())
    print_json({"folders": list(map(str, folders))}) if console.json else print(*folders, sep="\n")


def files(
    target: Target,
    console: Console,
    run_id: RunId = None,
    pattern: Annotated[
        str | None, typer.Argument(metavar="[GLOB]", help="Such as '*.pt', or a folder.")
    ] = None,
) -> None:
    """List a run's outputs with their sizes, wherever they are."""
    if run_id and not pattern and set(run_id) & set("*?["):
        run_id, pattern = None, run_id
    with api.runs.find_runs(run_id, target, console, "read") as found:
        listed = found.files(run_id, [pattern] if pattern else [])
    if console.json:
        return print_json({"files": [file._asdict() for file in listed]})
    is_one_run = len({file.run for file in listed}) < 2
    for file in listed:
        name = f"{'' if is_one_run else file.run + '/'}{file.node}/{file.path}"
        console.output(os.fsencode(f"{format_size(file.size):>9}  {name}\n"))
    return console.say(f"{count(len(listed), 'file')}, {format_size(sum(file.size for file in listed))}")


def rm(
    target: Target,
    console: Console,
    run_ids: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs or sweeps.")] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Your runs that ended before, as in 30d.")
    ] = None,
    dry_run: DryRun = False,
) -> None:
    """Delete ended runs from the nodes and the store. What you have fetched stays."""
    with api.runs.find_runs(run_ids[0] if run_ids else None, target, console, "read") as found:
        removed = found.remove(run_ids or (), older_than, dry_run)
    if console.json:
        print_json({"runs": [run.document() for run in removed], "dry_run": dry_run})
    else:
        print(f"{'Would remove' if dry_run else 'Removed'} {count(len(removed), 'run')}.")
