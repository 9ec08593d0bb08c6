"""Pure: what `{latest}` stands for, which is the file or folder that holds the whole of a checkpoint."""

from __future__ import annotations

import os
from typing import Sequence

from ec2ddp.node.saves.checkpoints import Checkpoint
from ec2ddp.node.saves.manifests import File, Save
from ec2ddp.node.saves.places import is_within
from ec2ddp.node.saves.plain_rule import pattern_of
from ec2ddp.node.saves.watcher import Changed


def latest_of(new: Checkpoint, last: Save, fresh: Sequence[File]) -> str:
    named = [(f.age_s, c.name) for f, c in new.weights if c and c.detail.startswith(("fit", "named"))]
    if named:  # A framework has said so itself.
        return min(named)[1]
    kinds = {file.name: call and call.detail for file, call in new.weights}
    files, is_whole = [file for file, _ in new.weights], "whole" in kinds.values()
    if last.count and not is_whole and _is_export(files, last):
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
    return os.path.dirname(main.name) if _has_own_folder(main, last) else main.name


def _is_export(files: list[Changed], last: Save) -> bool:
    """Whether these are other files than the last checkpoint had, and less, as a best model is."""
    before = [file for file in last.checkpoint if is_within(file.name, last.latest) and file.role == "state"]
    is_new_kind = {pattern_of(file.name) for file in before}.isdisjoint(pattern_of(f.name) for f in files)
    return is_new_kind and sum(f.entry.size for f in files) < 0.9 * sum(f.entry.size for f in before)


def _has_own_folder(file: Changed, last: Save) -> bool:
    """Whether it lies in one of a series of folders, as `step-4/model.pt` does."""
    folder, name = os.path.split(file.name)
    was_there = folder == last.path or any(is_within(old.name, folder) for old in last.checkpoint)
    return folder[-1:].isdigit() and pattern_of(name) == name and not (was_there or file.writes[1:])
