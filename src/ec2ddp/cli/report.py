"""Commands that show metrics: report and tensorboard."""

import contextlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ec2ddp import api
from ec2ddp.cli.options import RESULTS, Json
from ec2ddp.cli.views import print_json, print_table
from ec2ddp.console import Console
from ec2ddp.model.units import count
from ec2ddp.settings.cluster import Target


def report(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Run ids, sweep ids or folders. Default: all of yours."),
    ] = None,
    root: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="The runs fetched to there, and no others.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show this one. The first ranks the runs; add :min or :max."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Also write a page with curves and costs.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="This cluster's runs alone.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="s3://BUCKET/PREFIX", help="Get the runs' metrics from there first.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare runs by their metrics, settings and cost, wherever they are."""
    console, table = Console(), api.reports.table
    if store or not root:
        api.reports.fetch_metrics(runs or (), root or RESULTS, name, console, store)
    found = api.reports.compare(runs or (), root or RESULTS, html, name, console, metric or ())
    if as_json:
        print_json({"runs": list(map(asdict, found))})
    else:
        cells = table.table_of(found, api.reports.columns_of(found, metric or ()))
        print_table([one.title for one in cells], zip(*(one.texts for one in cells), strict=True))
        for run in found:
            for note in run.notes:
                console.warn(table.printable(f"{run.id}: {note}"))
    if html:
        console.say(f"Wrote {html}")


def tensorboard(
    target: Target,
    console: Console,
    run_id: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run, sweep or folder. Default: all runs.")
    ] = None,
    port: Annotated[
        int | None, typer.Option("--port", metavar="PORT", help="Default: 6006, or else a free one.")
    ] = None,
    root: Annotated[
        Path | None,
        typer.Option("--from", metavar="DIR", help="Show the runs fetched to there, and no others."),
    ] = None,
) -> None:
    """Open TensorBoard on this machine, for live and fetched runs."""
    with (
        api.reports.tensorboard(run_id, target, console, root, port) as board,
        contextlib.suppress(KeyboardInterrupt),
    ):
        # On one line, so that a script can read it while the command goes on.
        print(json.dumps({"url": board.url, "runs": board.runs}) if console.json else board.url, flush=True)
        console.say(f"TensorBoard shows {count(len(board.runs), 'run')}. Ctrl-C ends it.")
        board.wait()
