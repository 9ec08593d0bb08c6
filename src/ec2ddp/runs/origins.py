"""Which save a new run starts from: that of the run it names, or of the very same unfinished job."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import Attempt
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import SettingError
from ec2ddp.model.runs import is_own, matching, own_first, select_runs
from ec2ddp.remote.session import Session
from ec2ddp.runs import results, saves
from ec2ddp.runs.querying import survey_runs
from ec2ddp.settings.job import Job
from ec2ddp.state import RESULTS_FOLDER


def locate(
    wanted: str, known: Sequence[RunInfo], other: Session | None, owner: str | None = None
) -> RunInfo | Path:
    """Find what --from names: a folder, a run of the cluster or of the `other` store, or a fetched run."""
    if Path(wanted).is_dir():
        return Path(wanted)
    if run := _among(own_first(known, wanted, owner), wanted) or (
        other and _among(survey_runs(other)[0], wanted)
    ):
        is_of_a_release = run.batch and not run.owner  # The first one's record shows no checkpoint.
        if run.over and not (run.lineage or run.saves or is_of_a_release):
            raise SettingError("from_run", f"run {run.id} has saved no checkpoint. Name another run.")
        return run
    if len(found := matching(wanted, results.names_in(Path(RESULTS_FOLDER)))) == 1:
        return found[0]
    places = f"on this cluster, in its store or in {RESULTS_FOLDER}/"
    raise SettingError("from_run", f"{wanted!r} names no one run {places}. Fetch it first.")


def _among(runs: Sequence[RunInfo], wanted: str) -> RunInfo | None:
    is_there = matching(wanted, {index: (run.id, None, run.label) for index, run in enumerate(runs)})
    return select_runs(runs, wanted)[-1] if is_there else None


@contextlib.contextmanager
def within_reach(
    found: RunInfo | Path | None, known: Sequence[RunInfo], other: Session | None, console: Console
) -> Iterator[RunInfo | Path | None]:
    """Yield what --from names: a run that this cluster holds, or else a folder with a fetched one."""
    if other and isinstance(found, RunInfo) and found not in known:
        with fetched(other, found, console) as folder:
            yield folder
    else:
        yield found


@contextlib.contextmanager
def fetched(session: Session, run: RunInfo, console: Console) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        saves.fetch_save(session, run, Path(folder), console, any_files=True)
        yield Path(folder)


def with_origin(
    head: Store,
    attempt: Attempt,
    job: Job,
    named: RunInfo | Path | None,
    known: Sequence[RunInfo],
    console: Console,
) -> Attempt:
    """Have an attempt start from the named save, or else go on with the very same job."""
    run = attempt.about
    if isinstance(named, Path):
        saves.give_save(head, named, job, run.id, console)
        return attempt
    if named or job.fresh:
        return replace(attempt, origin=named.id if named else None)
    # One that ended before its first save has nothing of its own to pass on.
    same = [old for old in known if old.inputs == run.inputs and (old.saves or old.state == "succeeded")]
    if same and same[-1].over and same[-1].state != "succeeded":
        last = same[-1]
        console.say(
            f"Going on from run {last.id}, the very same job, which is unfinished (--fresh starts anew)"
        )
        return replace(attempt, about=replace(run, needs=[*run.needs, last.id]), origin=last.id)
    suggest_from(run, [old for old in known if old.saves], console)
    return attempt


def suggest_from(run: RunInfo, known: Sequence[RunInfo], console: Console) -> None:
    like = [old for old in known if run.lineage and old.lineage == run.lineage and is_own(old, run.owner)]
    if like and like[-1].over:
        console.say(
            f"This run starts from nothing. `--from {like[-1].id}` would go on from that run's checkpoint"
        )
