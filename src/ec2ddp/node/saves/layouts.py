"""Pure: what the names and ages of a checkpoint's files say about the saves that they belong to."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ec2ddp.node.saves.checkpoint_formats import STEP_FOLDER
from ec2ddp.node.saves.watcher import Written, folders_of

# How closely two nodes can tell which of their files was written first.
SLACK_S = 0.1
_SHARD = re.compile(r"rank|shard|node|distcp|rng_state_|random_states_")
_NUMBER_ZERO = re.compile(r"(^|[_-])0+\.\w+$|[a-z]0\.\w+$")
_TRAINER_FOLDER = re.compile(r"(^|/)checkpoint-\d+$")
_LIGHTNING_LAST = re.compile(r"(^|/)last(-v\d+)?\.ckpt$")
_LIGHTNING_TOP = re.compile(r"=[^/]*\.ckpt$")


class Piece(NamedTuple):
    node: int
    file: Written

    @property
    def key(self) -> str:
        return key_of(self.node, self.file.name)


def pattern_of(name: str) -> str:
    return re.sub("[0-9]+", "#", name)


def key_of(node: int, name: str) -> str:
    """What stays the same from one save to the next: `1 step-#/rank#.pt`."""
    return f"{node} {pattern_of(name)}"


def split_key(key: str) -> tuple[int, str]:
    node, pattern = key.split(" ", 1)
    return int(node), pattern


def is_best(name: str) -> bool:
    """Whether it is a best model, whose age says nothing about the other files."""
    return "best" in name


def is_optional(name: str, beside: list[str]) -> bool:
    """A whole state in one file, which a save may or may not add: `best.pt`, or Lightning's top k."""
    if _LIGHTNING_TOP.search(name):
        return any(map(_LIGHTNING_LAST.search, beside))
    return is_best(name) and not is_best(os.path.dirname(name))


def step_folder(name: str) -> str:
    """The folder, such as `checkpoint-500/`, that holds one save of a series."""
    folders = [(folder, folder.split("/")[-2]) for folder in folders_of(name)]
    numbered = [(folder, base) for folder, base in folders if re.search(r"\d", base)]
    numbered = [(folder, base) for folder, base in numbered if not _SHARD.search(base)]
    # In `gpt2/checkpoint-500/` both have a number.
    named = [(folder, base) for folder, base in numbered if re.fullmatch(STEP_FOLDER, base)]
    return next((folder for folder, _ in named or numbered), "")


def newest_steps(state: list[Piece]) -> list[Piece]:
    """Of each series of step folders, only the one that was begun last."""
    begun: dict[str, float] = {}
    for _, file in state:
        folder = step_folder(file.name)
        begun[folder] = max(file.age_s, begun.get(folder, 0))
    newest = {pattern_of(folder): folder for folder in sorted(begun, key=lambda name: -begun[name])}
    return [part for part in state if step_folder(part.file.name) in newest.values()]


def looks_sharded(current: list[Piece]) -> bool:
    """Whether every node is likely to write a part. Otherwise it is node0 that saves."""
    return all(node for node, _ in current) or any(
        _SHARD.search(file.name) or _NUMBER_ZERO.search(os.path.basename(file.name)) for _, file in current
    )


def unfinished_dcp(current: list[Piece]) -> str | None:
    """The distributed checkpoints that lack `.metadata`. A cut shard can look whole."""
    ages = {file.name: file.age_s for _, file in current}
    for name in (name for name in ages if name.endswith(".distcp")):
        mark = os.path.join(os.path.dirname(name), ".metadata")
        if mark not in ages or ages[mark] > ages[name] + SLACK_S:
            return mark
    return None


def missing_marks(current: list[Piece], saved: list[str]) -> set[str]:
    """The files that DeepSpeed, the Hugging Face Trainer and Lightning write last, if they have not yet."""
    ages: dict[str, float] = {}
    for _, file in current:
        name = _LIGHTNING_LAST.sub(r"\1last.ckpt", file.name)
        ages[name] = min(file.age_s, ages.get(name, file.age_s))
    lasts = {os.path.dirname(name) for name in [*saved, *ages] if _LIGHTNING_LAST.search(name)}
    missing = set()
    for name, age_s in ages.items():
        folder, base = os.path.split(name)
        if base.endswith("_model_states.pt"):
            mark = os.path.join(os.path.dirname(folder), "latest")
        elif _LIGHTNING_TOP.search(base) and folder in lasts:
            mark = os.path.join(folder, "last.ckpt")
        elif base.startswith("rng_state") or (base == "training_args.bin" and _TRAINER_FOLDER.search(folder)):
            # Other ranks may well write their part after rank 0 has written this.
            mark, age_s = os.path.join(folder, "trainer_state.json"), float("inf")
        else:
            continue
        if mark not in ages or ages[mark] > age_s + SLACK_S:
            missing.add(mark)
    return missing


def latest_of(current: list[Piece]) -> str:
    """What `{latest}` stands for: a step folder, a file that is a whole state, or the folder of the files."""
    current = [part for part in current if not is_best(part.file.name)] or current
    names = [file.name for _, file in sorted(current, key=lambda part: part.file.age_s)]
    if names[0].endswith(".ckpt"):
        return names[0]
    if steps := list(filter(None, map(step_folder, names))):
        return steps[0].rstrip("/")
    is_series = len({part.key for part in current}) == 1 and "#" in current[0].key
    if is_series and not looks_sharded(current):
        return names[0]
    return os.path.commonpath([os.path.dirname(name) for name in names])
