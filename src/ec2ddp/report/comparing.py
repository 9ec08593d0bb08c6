"""Sums up fetched runs side by side."""

import os
from collections.abc import Sequence
from pathlib import Path

from ec2ddp import state
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.errors import Ec2ddpError
from ec2ddp.report import folders, page
from ec2ddp.report.folders import Summary
from ec2ddp.settings.fields import words

Place = str | os.PathLike[str]


def compare(
    runs: Place | Sequence[Place] = (),
    root: Place = state.RESULTS_FOLDER,
    html: Place | None = None,
    cluster: str | None = None,
    console: Console = UNATTENDED,
) -> list[Summary]:
    """Sum up fetched runs, named by id, sweep or folder. By default all that are in `root`."""
    paths = folders.find(words("runs", runs), Path(root), cluster)
    found = [folders.read_run(path, console) for path in paths]
    if html:
        try:
            Path(html).parent.mkdir(parents=True, exist_ok=True)
            Path(html).write_text(page.render(found), encoding="utf-8")
        except OSError as error:
            raise Ec2ddpError(f"Cannot write {html}: {error.strerror}. Give --html another path.") from None
    return [run.summary for run in found]
