"""`ec2ddp report`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ec2ddp.cli.options import RESULTS, Json
from ec2ddp.cli.output import print_json, print_table
from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError


def report(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Run ids, sweep ids or folders. Default: all fetched runs."),
    ] = None,
    root: Annotated[
        Path, typer.Option("--from", metavar="DIR", help="Where the fetched runs are.")
    ] = RESULTS,
    html: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Also write a page with curves and costs.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="This cluster's runs alone.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare fetched runs: loss, accuracy, throughput and cost."""
    from ec2ddp.report import folders, page, table

    console = Console()
    found = [folders.read_run(folder, console) for folder in folders.find(runs or [], root, name)]
    if html:
        try:
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(page.render(found), encoding="utf-8")
        except OSError as error:
            raise Ec2ddpError(f"Cannot write {html}: {error.strerror}. Give --html another path.") from None
    if as_json:
        print_json({"runs": [asdict(run.summary) for run in found]})
    else:
        print_table(table.HEADER, [table.cells(run.summary) for run in found])
        for run in found:
            for note in run.summary.notes:
                console.warn(table.printable(f"{run.summary.id}: {note}"))
    if html:
        console.say(f"Wrote {html}")
