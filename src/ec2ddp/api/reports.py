"""Comparing runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from ec2ddp import state
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.report import table as table
from ec2ddp.report.comparing import Place, compare as compare
from ec2ddp.settings.cluster import Target
from ec2ddp.settings.fields import words


def fetch_metrics(
    runs: Place | Sequence[Place] = (),
    root: Place = state.RESULTS_FOLDER,
    cluster: str | None = None,
    console: Console = UNATTENDED,
    store: str | None = None,
) -> None:
    """Bring what `compare` needs of the runs in `store` to `root`.

    With no `store` and nothing fetched yet, that is the last store used, if there is one.
    """
    target = Target(cluster or Target.name, store=store) if store else Target()
    if store or (not os.path.isdir(root) and state.last_store(target.name).exists()):
        from ec2ddp.clusters.lookup import store_session
        from ec2ddp.runs import fetching

        if session := store_session(target):
            fetching.fetch_metrics(session, words("runs", runs), Path(root), console)
