"""The record that this machine keeps of each submitted run."""

from collections.abc import Callable

from ec2ddp import state
from ec2ddp.core.files.documents import Document, Format
from ec2ddp.core.run.info import BatchJob, RunInfo
from ec2ddp.errors import DamagedError


def _as_run(old: Document) -> Document:
    """Convert a record of format 1, in which `name` was the cluster's."""
    named = {"name": old["job_name"], "cluster": old["name"], "created": old["submitted"]}
    return {**old, **named, "state": "queued", "batch": old}


_RECORD = Format(
    RunInfo,
    "Its job may still be going: `ec2ddp queue` lists and cancels jobs. Then delete the file.",
    _as_run,
    dict,  # Format 3 has only gained fields.
)


def save(run: RunInfo) -> None:
    _RECORD.write(state.home() / "batch" / run.cluster / f"{run.id}.json", run)


def forget(run: RunInfo) -> None:
    (state.home() / "batch" / run.cluster / f"{run.id}.json").unlink(missing_ok=True)


def recorded(name: str, on_damage: Callable[[str], object] | None = None) -> list[RunInfo]:
    """List the runs submitted under a name, oldest first. A damaged one raises, or goes to `on_damage`."""
    found = []
    for path in (state.home() / "batch").glob(f"{name}/*.json"):
        try:
            found.append(_RECORD.read(path))
        except DamagedError as error:
            if not on_damage:
                raise
            on_damage(str(error))
    return sorted(filter(None, found), key=lambda run: run.created)


def batch(run: RunInfo) -> BatchJob:
    assert run.batch
    return run.batch
