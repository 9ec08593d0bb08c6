"""Sums up fetched runs side by side."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ec2ddp import state
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.errors import Ec2ddpError
from ec2ddp.metrics.readings import is_result
from ec2ddp.report import folders, page
from ec2ddp.report.differences import differences
from ec2ddp.report.folders import RunReport, Summary
from ec2ddp.report.ranking import columns_of, place
from ec2ddp.report.table import printable
from ec2ddp.settings.fields import words

Place = str | os.PathLike[str]


def compare(
    runs: Place | Sequence[Place] = (),
    root: Place = state.RESULTS_FOLDER,
    html: Place | None = None,
    cluster: str | None = None,
    console: Console = UNATTENDED,
    metrics: str | Sequence[str] = (),
) -> list[Summary]:
    """Sum up the runs in `root`, or those named by id, sweep or folder. The first of `metrics` ranks them."""
    paths = folders.find(words("runs", runs), Path(root), cluster)
    found = _with_differences([folders.read_run(path, console) for path in paths])
    columns = columns_of([run.summary for run in found], wanted := words("metric", metrics))
    if wanted:
        found.sort(key=lambda run: place(run.summary, columns[0]))
        console.say(f"Ranked {printable(columns[0].order)}")
    if html:
        # Only so many runs get a colour, and those should be the best.
        is_ranked = bool(wanted or (found[page.COLOURS :] and columns and is_result(columns[0].tag)))
        shown = sorted(found, key=lambda run: place(run.summary, columns[0])) if is_ranked else found
        try:
            Path(html).parent.mkdir(parents=True, exist_ok=True)
            Path(html).write_text(page.render(shown, columns, is_ranked), encoding="utf-8")
        except OSError as error:
            raise Ec2ddpError(f"Cannot write {html}: {error.strerror}. Give --html another path.") from None
    return [run.summary for run in found]


def _with_differences(runs: list[RunReport]) -> list[RunReport]:
    columns = differences([run.settings for run in runs], {key for run in runs for key in run.summary.params})
    return [
        replace(run, summary=replace(run.summary, differs={key: columns[key][index] for key in columns}))
        for index, run in enumerate(runs)
    ]
