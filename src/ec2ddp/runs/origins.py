"""Which save a new run starts from: that of the run it is told to, or of the last run of its script."""

import contextlib
import difflib
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import Attempt
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import SettingError
from ec2ddp.model.runs import matching, select_runs
from ec2ddp.remote.session import Session
from ec2ddp.runs import results, saves
from ec2ddp.runs.querying import survey_runs
from ec2ddp.settings.job import Job
from ec2ddp.state import RESULTS_FOLDER


def locate(wanted: str, known: Sequence[RunInfo], other: Session | None) -> RunInfo | Path:
    """Find what --from names: a folder, a run of the cluster or of the `other` store, or a fetched run."""
    if Path(wanted).is_dir():
        return Path(wanted)
    if run := _among(known, wanted) or (other and _among(survey_runs(other)[0], wanted)):
        if run.over and not (run.lineage or run.saves):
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
def named_origin(
    job: Job, known: Sequence[RunInfo], other: Session | None, console: Console
) -> Iterator[RunInfo | Path | None]:
    """Yield what --from names: a run that this cluster holds, or else a folder with a fetched one."""
    found = locate(job.from_run, known, other) if job.from_run else None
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
    """Have an attempt start from the named save, or else from that of the last run of its lineage."""
    run = attempt.about
    if isinstance(named, Path):
        saves.give_save(head, named, job, run.id, console)
        return attempt
    if named:
        return replace(attempt, origin=named.id)
    earlier = [old for old in known if (old.lineage, old.cluster) == (run.lineage, run.cluster) and old.over]
    if job.fresh or not (run.lineage and earlier):
        return attempt
    # One that ended before it was launched has nothing of its own to pass on.
    last = next((old for old in reversed(earlier) if old.saves), earlier[-1])
    console.say(f"Taking over {job.checkpoint_path} from run {last.id} (--fresh starts anew)")
    if last.args != run.args:
        changes = [
            f"`{shlex.join(last.args[a:b]) or 'nothing'}` is now `{shlex.join(run.args[c:d]) or 'nothing'}`"
            for a, b, c, d in _differences(last.args, run.args)
        ]
        console.warn(
            f"the arguments have changed: {'; '.join(changes)}. Give --fresh if this is another experiment."
        )
    return replace(attempt, origin=last.id)


def _differences(old: list[str], new: list[str]) -> Iterator[tuple[int, int, int, int]]:
    """Yield the slices in which two lists of arguments differ. A changed value takes its flag along."""
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "replace" and a > 0 and old[a - 1].startswith("-") and not old[a].startswith("--"):
            yield a - 1, b, c - 1, d
        elif kind != "equal":
            yield a, b, c, d
