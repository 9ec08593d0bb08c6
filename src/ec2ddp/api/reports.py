"""Showing runs' metrics: comparing them, and opening TensorBoard."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ec2ddp import state
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError, SettingError, UsageError
from ec2ddp.model.runs import is_own, runs_named
from ec2ddp.report import folders, table as table
from ec2ddp.report.comparing import Place, compare as compare
from ec2ddp.report.ranking import columns_of as columns_of
from ec2ddp.settings.cluster import DEFAULT_TARGET, Target
from ec2ddp.settings.fields import words

if TYPE_CHECKING:
    from ec2ddp.report.board import Board


def fetch_metrics(
    runs: Place | Sequence[Place] = (),
    root: Place = state.RESULTS_FOLDER,
    cluster: str | None = None,
    console: Console = UNATTENDED,
    store: str | None = None,
) -> None:
    """Bring what `compare` needs to `root`, from a cluster, a store or a scheduler. By default of your runs.

    What cannot be reached is left out with a warning, unless it is a `store` that you have named.
    """
    target, names = Target(cluster or Target.name, store=store), words("runs", runs)
    if names and all(map(os.path.isdir, names)):
        return

    def lacking(known: Sequence[RunInfo], owner: str | None) -> list[RunInfo]:
        named = {run.id: run for name in names for run in runs_named(known, name)}
        chosen = named.values() if names else [run for run in known if store or is_own(run, owner)]
        return [run for run in chosen if run.attempts and not metric_copies.is_here(run, Path(root))]

    from ec2ddp.api.runs import open_runs
    from ec2ddp.runs import metric_copies
    from ec2ddp.schedulers import records, runs as submitted

    with _warning_of_failure(console):
        for run in lacking(submitted.statuses(records.recorded(target.name, console.warn), console), None):
            submitted.copy_metrics(run, Path(root), console)
    if store or state.cluster_folder(target.name).exists() or state.last_store(target.name).exists():
        with (
            contextlib.nullcontext() if store else _warning_of_failure(console),
            open_runs(target, console) as live,
        ):
            if wanted := lacking(live.runs(), live.session.owner()):
                live.copy_metrics(wanted, Path(root))


@contextlib.contextmanager
def _warning_of_failure(console: Console) -> Iterator[None]:
    try:
        yield
    except Ec2ddpError as error:
        console.warn(f"only what is on this machine is shown. {error}")


def tensorboard(
    run: Place | None = None,
    target: Target = DEFAULT_TARGET,
    console: Console = UNATTENDED,
    root: Place | None = None,
    port: int | None = None,
) -> "Board":
    """Open TensorBoard on loopback for a run or a sweep, or else for all: the cluster's and those fetched.

    With `root`, it shows the runs that were fetched to there, and no cluster is asked.
    """
    from ec2ddp.api.runs import on_scheduler, open_runs
    from ec2ddp.report.board import open_board
    from ec2ddp.schedulers.disk import session_of

    if port is not None and not (isinstance(port, int) and 0 <= port <= 65535):
        raise SettingError("port", "give a number up to 65535, or 0 for any free port.")
    wanted = str(run) if run else None
    names = [wanted] if wanted else []
    if root is not None:
        return open_board(wanted, folders.find(names, Path(root)), None, [], port, console)
    fetched, session, live = [], None, []
    with contextlib.suppress(Ec2ddpError):
        fetched = folders.find(names, Path(state.RESULTS_FOLDER))
    scheduler = on_scheduler(wanted, target, console)
    with contextlib.ExitStack() as on_failure:
        if scheduler and len((submitted := scheduler.select(wanted)).runs) == 1:
            session, live = session_of(submitted.runs[0]), list(submitted.status().values())
        # Someone with fetched runs and no cluster is not kept waiting for AWS.
        elif not fetched or target.store or state.cluster_folder(target.name).exists():
            try:
                cluster = on_failure.enter_context(contextlib.closing(open_runs(target, console)))
                live, session = cluster.runs(wanted), cluster.session
            except Ec2ddpError as error:
                on_failure.close()
                if not fetched:
                    hint = f"Nothing fetched to {state.RESULTS_FOLDER} fits either. See --from."
                    error.args = (f"{error}\n{hint}",)
                    raise
                if not isinstance(error, UsageError) and not wanted:
                    console.warn(f"only fetched runs are shown. {error}")
        board = open_board(wanted, fetched, session, live, port, console)
        on_failure.pop_all()
        return board
