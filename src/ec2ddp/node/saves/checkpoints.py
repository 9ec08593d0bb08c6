"""Pure: which of the changed files are a new checkpoint, and what a script should be handed of it."""

from __future__ import annotations

import os
from typing import NamedTuple, Sequence

from ec2ddp.node.saves.manifests import File, Save
from ec2ddp.node.saves.places import ASIDE, folders_of, is_within
from ec2ddp.node.saves.plain_rule import pattern_of
from ec2ddp.node.saves.probes import Event
from ec2ddp.node.saves.watcher import Changed

# Any file of an unknown writer could hold this many parameters, and a larger model needs a bit for each.
FEW_PARAMETERS = 8192
# The kinds of call by which a framework has named a checkpoint itself.
_NAMED = ("fit", "named")


class Checkpoint(NamedTuple):
    # The files that hold the state, each with the call that wrote it where the probe saw one.
    weights: list[tuple[Changed, Event | None]]
    # Those, and what was written between the same two steps.
    files: list[Changed]
    step: int


def in_scope(name: str, checkpoint: str) -> bool:
    """Whether a file could be a part of the checkpoint."""
    return is_within(name, checkpoint) if checkpoint else not name.startswith(ASIDE)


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
    fresh = [file for file in files if file.writes and not (file.is_log or file.is_gone)]
    calls = {event.name: event for event in wrote}
    pairs = [(file, _call(file, calls)) for file in fresh]
    # What is written before the first step is set-up, unless --checkpoint names that very file.
    pairs = [(f, call) for f, call in pairs if (call or f).step or parameters is None or f.name == last.path]
    weights = [(file, call) for file, call in pairs if call or file.name == last.path]
    # A writer's file may have got another name out of the probe's sight.
    if not weights and (last.known_by != "writer" or any(in_scope(name, last.path) for name in calls)):
        weights = [(file, None) for file in _by_content([file for file, _ in pairs], last, parameters)]
    if not weights:
        return None
    step = max((call or file).step for file, call in weights)
    weights = [(file, call) for file, call in weights if (call or file).step == step]
    return Checkpoint(weights, [file for file, call in pairs if (call or file).step == step], step)


def _call(file: Changed, calls: dict[str, Event]) -> Event | None:
    """The outermost call that wrote a file."""
    names = [*(folder[:-1] for folder in folders_of(file.name)), file.name]
    return next((calls[name] for name in names if name in calls), None)


def _by_content(files: list[Changed], last: Save, parameters: int | None) -> list[Changed]:
    """Find the state among files whose writer the probe does not know."""
    found = [file for file in files if not file.is_text]
    if not found and not last.has_weights:
        found = [file for file in files if not file.is_restless] or files
    size = sum(file.entry.size for file in found)
    return found if max(8 * size, FEW_PARAMETERS) >= (parameters or 0) else []


def latest_of(new: Checkpoint, last: Save, fresh: Sequence[File]) -> str:
    """What `{latest}` stands for: the file or folder that holds the whole of a new checkpoint."""
    if named := [(f.age_s, call.name) for f, call in new.weights if call and call.detail.startswith(_NAMED)]:
        return min(named)[1]
    kinds = {file.name: call and call.detail for file, call in new.weights}
    files, is_whole = [file for file, _ in new.weights], "whole" in kinds.values()
    before = [file for file in last.checkpoint if is_within(file.name, last.latest) and file.role == "state"]
    is_new_kind = not {pattern_of(file.name) for file in before} & set(map(pattern_of, kinds))
    is_less = sum(file.entry.size for file in files) < 0.9 * sum(file.entry.size for file in before)
    if last.count and is_new_kind and is_less and not is_whole:  # An export, or a best model.
        return last.latest
    main = max(files, key=lambda file: (kinds[file.name] == "whole", file.entry.size))
    contents = {file.name: file.content for file in fresh}
    # The same state under several names, as against the parts or shards of one.
    are_copies = all(contents.get(name) == contents.get(main.name) for name in kinds) or (
        set(kinds.values()) == {""} and all(file.entry.size > 0.99 * main.entry.size for file in files)
    )
    are_shards = len(set(map(pattern_of, kinds))) < len(kinds)
    if are_shards or "part" in kinds.values() or not (is_whole or are_copies):
        near = [name for name in kinds if os.path.isabs(name) == os.path.isabs(main.name)]
        return os.path.commonpath([os.path.dirname(name) for name in near]) or "."
    folder = os.path.dirname(main.name)
    is_numbered = folder[-1:].isdigit() and pattern_of(os.path.basename(main.name)) == os.path.basename(
        main.name
    )
    was_there = (
        folder == last.path or main.writes[1:] or any(is_within(f.name, folder) for f in last.checkpoint)
    )
    return folder if is_numbered and not was_there else main.name  # One of a series of folders, or the file.
