"""Pure: what a save is expected to write, and what of that is still missing.

A save's shape counts, for each node, the files it wrote under each name with the digits left out. The next
save is whole once it has that shape again. A job may have several, such as its checkpoint and an export.
"""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict
from typing import Dict, Iterable

from ec2ddp.node.saves import layouts
from ec2ddp.node.saves.layouts import Piece, is_best, key_of, split_key
from ec2ddp.node.saves.manifests import File

MAX_SHAPES = 8
# How many files, by key. A manifest holds all shapes in one, with a `+` before a key for each newer shape.
Shape = Dict[str, int]
# Why each key is waited for.
Awaited = Dict[str, str]


def unpack(packed: Shape) -> list[Shape]:
    shapes: dict[int, Shape] = defaultdict(dict)
    for key, count in packed.items():
        shapes[len(key) - len(key.lstrip("+"))][key.lstrip("+")] = count
    return [shapes[index] for index in sorted(shapes)]


def matching(packed: Shape, current: list[Piece]) -> Shape:
    """The shape that these files have begun to fill. Empty if the job has never written their like."""
    keys = {part.key for part in current}
    return {key: count for shape in unpack(packed) if keys & shape.keys() for key, count in shape.items()}


def learn(packed: Shape, current: list[Piece], saved: list[File]) -> Shape:
    """The shapes once `current` is a save. Those that it has not touched are kept."""
    names, before = [file.name for _, file in current], matching(packed, current)
    regular = [part for part in current if not layouts.is_optional(part.file.name, names)]
    old_names = {file.name for file in saved}
    in_place = Counter(part.key for part in regular if part.file.name in old_names)
    # More files than before may be two saves of a series. Not so if they were written over the old ones.
    counts = {
        key: max(min(count, before.get(key, count)), in_place[key])
        for key, count in Counter(part.key for part in regular).items()
    }
    shapes = [{key: counts[key] for key in counts if is_best(key) == best} for best in (False, True)]
    shapes += [shape for shape in unpack(packed) if not shape.keys() & counts.keys()]
    kept = list(filter(None, shapes))[:MAX_SHAPES]
    return {"+" * index + key: count for index, shape in enumerate(kept) for key, count in shape.items()}


def expected(packed: Shape, state: list[Piece], current: list[Piece], nodes: int) -> Shape:
    """What is awaited, by the last save and by an earlier step folder that never became one."""
    earlier = layouts.newest_steps(list(set(state) - set(current)))
    shape = {**Counter(part.key for part in earlier), **matching(packed, current)}
    return {key: count for key, count in shape.items() if split_key(key)[0] < nodes}


def unwritten(shape: Shape, current: list[Piece], nodes: int) -> Awaited:
    if not shape and layouts.looks_sharded(current):
        silent = sorted(set(range(nodes)) - {part.node for part in current})
        return {f"{node} shard": f"node{node} has not written its shard" for node in silent}
    counts = Counter(part.key for part in current)
    return {
        key: "node{} has not written {}".format(*split_key(key)) for key in shape if counts[key] < shape[key]
    }


def behind_by_count(shape: Shape, current: list[Piece], nodes: int) -> Awaited:
    """Find nodes that lag, among those that write as many files in each save."""
    counts, awaited = Counter(part.key for part in current), {}
    for key, count in counts.items():
        ahead, pattern = split_key(key)
        for node in range(nodes):
            twin = key_of(node, pattern)
            if 0 < counts[twin] < count and shape.get(twin) == shape.get(key):
                awaited[twin] = f"node{node} is a save behind node{ahead}"
    return awaited


def behind_by_number(shape: Shape, current: list[Piece], saved: list[File]) -> Awaited:
    """Find names that lag, where numbers that were equal in the last save have grown.

    Counting does not show this where the job deletes its older files as it goes.
    """
    old = _numbers((file.writer, file.name) for file in saved)
    new = _numbers((node, file.name) for node, file in current)
    grown = [
        place
        for place in new
        if place[0] in shape and not is_best(place[0]) and max(new[place]) > max(old.get(place, [math.inf]))
    ]
    furthest: dict[float, float] = {}
    for place in grown:
        furthest[max(old[place])] = max(*new[place], furthest.get(max(old[place]), 0))
    return {
        place[0]: "node{} is a save behind with {}".format(*split_key(place[0]))
        for place in grown
        if new[place].count(furthest[max(old[place])]) < old[place].count(max(old[place]))
    }


def _numbers(files: Iterable[tuple[int, str]]) -> dict[tuple[str, int], list[float]]:
    """The numbers in files' names, by key and by their place in the name."""
    found = defaultdict(list)
    for node, name in files:
        for index, number in enumerate(re.findall(r"[0-9]+(?:\.[0-9]+)?", name)):
            found[key_of(node, name), index].append(float(number))
    return dict(found)


def halfway_s(current: list[Piece]) -> float:
    """The age halfway between a file's last two writes. What is older is a save behind."""
    # Text may be a status file, which keeps a time of its own.
    files = [file for _, file in current if not file.is_text] or [file for _, file in current]
    return min(((file.age_s + file.before_s) / 2 for file in files if file.before_s), default=math.inf)


def behind_by_age(current: list[Piece]) -> Awaited:
    cut_s, names = halfway_s(current), [file.name for _, file in current]
    return {
        key_of(node, file.name): f"{file.name} on node{node} is a save behind"
        for node, file in current
        if file.age_s > cut_s and not is_best(file.name) and not layouts.is_optional(file.name, names)
    }


def not_overwritten(current: list[Piece], left: list[File]) -> Awaited:
    """With no shape to go by: weights that are as they were, beside others that have been overwritten."""
    names, old = {file.name for _, file in current}, [file for file in left if not is_best(file.name)]
    folders = {os.path.dirname(file.name) for file in old if file.name in names}
    series = {layouts.pattern_of(name) for name in names - {file.name for file in old}}
    return {
        key_of(file.writer, file.name): f"{file.name} has not been written again"
        for file in old
        if file.is_weights and file.name not in names and os.path.dirname(file.name) in folders
        if layouts.pattern_of(file.name) not in series
    }
