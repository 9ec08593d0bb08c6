"""Pure: which of the changed files are a new checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ec2ddp.core.files.listing import folders_of
from ec2ddp.node.probe.page import ON_DEMAND
from ec2ddp.node.saves.manifests import Save
from ec2ddp.node.saves.places import ASIDE, is_within
from ec2ddp.node.saves.probes import Event
from ec2ddp.node.saves.watcher import Changed

# Any file of an unknown writer could hold this many parameters, and a larger model needs a bit for each.
FEW_PARAMETERS = 8192


@dataclass(frozen=True)
class Checkpoint:
    # The files that hold the state, each with the call that wrote it where the probe saw one.
    weights: list[tuple[Changed, Event | None]]
    # Those, and what was written between the same two steps.
    files: list[Changed]
    step: int
    # The names of its files, and of those of earlier checkpoints since the last save.
    names: frozenset[str] = frozenset()


def in_scope(name: str, checkpoint: str) -> bool:
    """Whether a file could be a part of the checkpoint."""
    return (
        is_within(name, checkpoint) or name.startswith(ON_DEMAND)
        if checkpoint
        else not name.startswith(ASIDE)
    )


def after_rename(wrote: Sequence[Event], rename: Event) -> list[Event]:
    return [
        one._replace(name=rename.detail + one.name[len(rename.name) :])
        if is_within(one.name, rename.name)
        else one
        for one in wrote
    ]


def recognise(
    files: Sequence[Changed], wrote: Sequence[Event], last: Save, parameters: int | None
) -> Checkpoint | None:
    """The newest checkpoint among the files in scope. `parameters` is None for a job with no optimizer."""
    # Where --checkpoint is one file, any change to it counts.
    named = [file for file in files if file.name == last.path and not file.is_gone]
    fresh = [file for file in named if all(file.entry != old.entry for old in last.checkpoint)]
    fresh += [file for file in files if file.writes and not (file.is_log or file.is_gone or named)]
    calls = {event.name: event for event in wrote}
    pairs = [(file, _call(file, calls)) for file in fresh]
    # What is written before the first step is set-up, unless --checkpoint names that very file.
    pairs = [(f, call) for f, call in pairs if _step(f, call) or parameters is None or f.name == last.path]
    weights = [(file, call) for file, call in pairs if call or file.name == last.path]
    # A writer's file may have got another name out of the probe's sight.
    if not weights and (last.known_by != "writer" or any(in_scope(name, last.path) for name in calls)):
        weights = [(file, None) for file in _by_content([file for file, _ in pairs], last, parameters)]
    if not weights:
        return None
    steps = {_step(file, call) for file, call in weights}
    step = max(steps)
    names = frozenset(file.name for file, call in pairs if _step(file, call) in steps)
    weights = [(file, call) for file, call in weights if _step(file, call) == step]
    return Checkpoint(weights, [file for file, call in pairs if _step(file, call) == step], step, names)


def _step(file: Changed, call: Event | None) -> int:
    """The step of a checkpoint. A child process that writes one has counted none itself."""
    return call.step if call and call.step else file.step


def _call(file: Changed, calls: dict[str, Event]) -> Event | None:
    """The outermost call that wrote a file."""
    names = [*(folder[:-1] for folder in folders_of(file.name)), file.name]
    return next((calls[name] for name in names if name in calls), None)


def _by_content(files: list[Changed], last: Save, parameters: int | None) -> list[Changed]:
    """Find the state among files whose writer the probe does not know."""
    found = [file for file in files if not file.is_text]
    if not found and (last.form == "text" or parameters is not None):
        found = [file for file in files if not file.is_restless] or files
    size = sum(file.entry.size for file in found)
    return found if max(8 * size, FEW_PARAMETERS) >= (parameters or 0) else []
