"""Pure: what `{latest}` stands for, which is the file or folder that holds the whole of a checkpoint."""

from __future__ import annotations

import os
import re
from typing import Literal, Sequence

from ec2ddp.node.saves.checkpoints import Checkpoint
from ec2ddp.node.saves.manifests import File, Save
from ec2ddp.node.saves.places import is_within
from ec2ddp.node.saves.plain_rule import pattern_of
from ec2ddp.node.saves.watcher import Changed


def latest_of(new: Checkpoint, last: Save, fresh: Sequence[File], folders: Sequence[Changed] = ()) -> str:
    """`folders` are those that the job has made since the last save."""
    named = [(f.age_s, c.name) for f, c in new.weights if c and c.detail.startswith(("fit", "named"))]
    if named:  # A framework has said so itself.
        return min(named)[1]
    kinds = {file.name: call and call.detail for file, call in new.weights}
    files, is_whole = [file for file, _ in new.weights], "whole" in kinds.values()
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
    return os.path.dirname(main.name) if _has_own_folder(main, last, folders) else main.name


def form_of(new: Checkpoint) -> Literal["text", "weights", "whole"]:
    if any(call and call.detail for _, call in new.weights):
        return "whole"
    return "text" if all(file.is_text for file, _ in new.weights) else "weights"


def is_export(new: Checkpoint, last: Save) -> bool:
    """Whether these are other files than the last checkpoint had, and less, as a best model is."""
    before = [file for file in last.checkpoint if is_within(file.name, last.latest) and file.role == "state"]
    files = [file for file, _ in new.weights]
    if not (before and last.count) or form_of(new) == "whole":
        return False
    if form_of(new) == "text" and last.form != "text" and all(file.name != last.path for file in files):
        return True
    is_less = last.form == "whole" or sum(f.entry.size for f in files) < 0.9 * sum(
        f.entry.size for f in before
    )
    return is_less and {pattern_of(file.name) for file in before}.isdisjoint(
        pattern_of(f.name) for f in files
    )


def _has_own_folder(file: Changed, last: Save, folders: Sequence[Changed]) -> bool:
    """Whether it lies in one of a series of folders, as `step-4/model.pt` does."""
    folder, name = os.path.split(file.name)
    known = {*(os.path.dirname(old.name) for old in last.checkpoint), *(one.name[:-1] for one in folders)}
    if not folder[-1:].isdigit() or pattern_of(name) != name or folder == last.path or file.writes[1:]:
        return False
    if any(old.name == file.name for old in last.checkpoint):
        return False
    # The first of a series is made with its checkpoint, and has a number of its own, unlike `gpt2`.
    is_new = any(
        one.name == f"{folder}/" and one.step == file.step and one.age_s < file.age_s + 2 for one in folders
    )
    is_first = is_new and re.search(rf"(\b|_)\d+$|\D{file.step}$", folder)
    return bool(is_first) or any(pattern_of(one) == pattern_of(folder) for one in known - {folder})
