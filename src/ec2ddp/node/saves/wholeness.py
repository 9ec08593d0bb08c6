"""Pure: whether what the nodes have written since the last save is one whole state of the job.

It is, once every file is at rest and nothing is awaited. `shapes` and `layouts` say what to await.
"""

from __future__ import annotations

import fnmatch
import os
import stat
from collections import Counter
from typing import Container, NamedTuple, Sequence

from ec2ddp.node.saves import layouts, shapes
from ec2ddp.node.saves.checkpoint_formats import is_never_side_file
from ec2ddp.node.saves.layouts import Piece, is_best, key_of, split_key
from ec2ddp.node.saves.manifests import File, Save
from ec2ddp.node.saves.shapes import Awaited, Shape
from ec2ddp.node.saves.watcher import Look, folders_of

# Nothing has changed for this long.
REST_S = 0.5
# The same for a first save, whose shape is not known. A job that never rests so long has shown it by then.
FIRST_REST_S, FIRST_WAIT_S = 2, 10
# What is still awaited after this long may have no part in this save, and after two such in any.
LONG_S, MAX_MISSES = 60, 2
# No one save is taken to go on for this long.
VERY_LONG_S = 600


class Whole(NamedTuple):
    """What the next save adds to the last."""

    parts: list[Piece]
    deleted: list[str]
    latest: str
    shape: Shape
    misses: dict[str, int]


def is_deleted(name: str, deleted: Container[str]) -> bool:
    return name in deleted or any(folder in deleted for folder in folders_of(name))


def judge(last: Save | None, looks: list[Look], waited_s: float, ending: str | None) -> Whole | str | None:
    """The next save, or why there is none yet, or None if nothing has been written.

    `ending` is None while the job goes on, and then `succeeded`, `failed`, or `given` for files that were
    there before the job.
    """
    deleted = {name for look in looks for name in look.deleted}
    saved = [file for file in (last.files if last else ()) if not file.rider]
    left = [file for file in saved if not is_deleted(file.name, deleted)]
    parts = _with_side_files(_written(looks, deleted), left)
    state = [part for part in parts if not part.file.rider]
    if not state:
        return _amended(last, parts, deleted, left, ending) if last and left and ending else None
    current = layouts.newest_steps(state)
    shape, misses = (last.shape, last.misses) if last else ({}, {})
    if ending not in ("succeeded", "given"):
        if why := _not_at_rest(state, current, looks, ending):
            return why
        expected = shapes.expected(shape, state, current, len(looks))
        awaited = _awaited(expected, current, saved, len(looks))
        # Ranks that have all ended with status 0 have written all that they meant to.
        is_trusted = all(look.ended_well for look in looks)
        if ending and not expected and not is_trusted:
            awaited.update(shapes.not_overwritten(current, left))
        awaited = {key: why for key, why in awaited.items() if misses.get(key, 0) < MAX_MISSES}
        if not (ending or awaited or expected) and _may_go_on(state, current, looks, waited_s):
            return "the first save may not be over"
        for key, why in awaited.items():
            if not is_trusted and (ending or not _is_given_up(key, state, current, waited_s)):
                return why
        misses = {**misses, **{key: misses.get(key, 0) + 1 for key in awaited}}
    learnt = {} if ending == "given" else shapes.learn(shape, current, saved)
    return Whole(parts, sorted(deleted), _latest(last, current, left), learnt, misses)


def _written(looks: list[Look], deleted: set[str]) -> list[Piece]:
    """What nodes have written, less what lies in a folder that one of them has deleted."""
    folders = {name for name in deleted if name.endswith("/")}
    return [
        Piece(node, file)
        for node, look in enumerate(looks)
        for file in look.written
        if not is_deleted(file.name, folders)
    ]


def _with_side_files(parts: list[Piece], left: list[File]) -> list[Piece]:
    """Mark as side files the text that changes all the time, or on its own beside weights."""
    state = [part.file for part in parts if not part.file.rider]
    names = {file.name for file in state}
    others = [file for file in left if file.name not in names]
    has_steady = any(not file.is_busy for file in state) or bool(others)
    beside_weights = all(file.is_text for file in state) and any(file.is_weights for file in others)
    is_stateless = beside_weights or all(is_never_side_file(name) for name in names)
    return [
        Piece(node, file._replace(rider=True))
        if is_stateless or (file.is_busy and has_steady and not is_never_side_file(file.name))
        else Piece(node, file)
        for node, file in parts
    ]


def _amended(
    last: Save, side_files: list[Piece], deleted: set[str], left: list[File], ending: str
) -> Whole | None:
    """The last save with the deletions that followed it, which matter once the job has ended."""
    if ending == "succeeded" and (deleted or side_files):
        return Whole(side_files, sorted(deleted), last.latest, last.shape, last.misses)
    if deleted and _keeps_newest(last, left):
        # Without the text, which may be how the next save began.
        return Whole([], sorted(deleted), last.latest, last.shape, last.misses)
    return None


def _keeps_newest(last: Save, left: list[File]) -> bool:
    """Whether only older saves have gone. Some jobs delete the newest to make room for the next."""
    saved = [file for file in last.files if not file.rider]
    newest = [max(saved, key=lambda file: file.entry.modified_ns)]
    newest += [file for file in saved if last.latest and f"{file.name}/".startswith(f"{last.latest}/")]
    needed = {key: count for shape in shapes.unpack(last.shape) for key, count in shape.items()}
    had, has = (Counter(key_of(file.writer, file.name) for file in files) for files in (saved, left))
    return set(newest) <= set(left) and all(has[key] >= min(n, needed.get(key, 1)) for key, n in had.items())


def _not_at_rest(
    state: list[Piece], current: list[Piece], looks: list[Look], ending: str | None
) -> str | None:
    # One file that passes its check need not rest: some scripts save more often than that.
    is_lone = len(state) == 1 and state[0].file.is_complete
    for node, file in state:
        if file.is_complete is False:
            return f"{file.name} on node{node} is cut short"
        if ending:
            is_vouched_for = looks[node].ended_well or file.name.endswith((".distcp", ".metadata"))
            if not (file.is_complete or file.is_closed or is_vouched_for):
                return f"{file.name} on node{node} may be cut short"
        elif not is_lone and (file.age_s < REST_S or not (file.is_closed or file.age_s > LONG_S)):
            return f"{file.name} on node{node} is still being written"
    mark = layouts.unfinished_dcp(current)
    return mark and f"{mark} has not been written"


def _awaited(expected: Shape, current: list[Piece], saved: list[File], nodes: int) -> Awaited:
    marks = sorted(layouts.missing_marks(current, [file.name for file in saved]))
    return {
        **shapes.behind_by_number(expected, current, saved),
        **shapes.unwritten(expected, current, nodes),
        **shapes.behind_by_count(expected, current, nodes),
        **shapes.behind_by_age(current),
        **{key_of(0, mark): f"{mark} has not been written" for mark in marks},
    }


def _may_go_on(state: list[Piece], current: list[Piece], looks: list[Look], waited_s: float) -> bool:
    """Whether a save of unknown shape may be unfinished. Only a longer rest says otherwise."""
    # Weights that are written twice have shown a whole round. Text that is may be a status file.
    has_shown_its_end = any(
        (file.before_s and not file.is_text) or file.name.endswith(".metadata") for _, file in current
    )
    is_young = min(file.age_s for _, file in state) < FIRST_REST_S and waited_s < FIRST_WAIT_S
    is_drafting = waited_s < VERY_LONG_S and any(
        look.draft_age_s is not None and look.draft_age_s < FIRST_REST_S for look in looks
    )
    return (is_young or is_drafting) and not has_shown_its_end and not looks[state[0].node].is_file


def _is_given_up(key: str, state: list[Piece], current: list[Piece], waited_s: float) -> bool:
    """Whether the job does without what is awaited. Time alone does not say so: it may be slow, or hung."""
    if waited_s < LONG_S or any(part.key == key and part.file.age_s < LONG_S / 2 for part in current):
        return False
    ages = [file.age_s for _, file in state]
    has_saved_twice = len(state) > len(current) or any(
        file.before_s and file.before_s < waited_s and not file.is_text for _, file in state
    )
    if has_saved_twice and all(part.key != key for part in state):
        return True
    # A job that deletes its older files leaves no trace of them, but is seen to go on writing.
    if waited_s >= VERY_LONG_S and min(ages) < waited_s / 2:
        return True
    # A shard, or a file of a step folder, is no leftover from the start of the job. Its writer is stuck.
    pattern = split_key(key)[1]
    is_essential = "#" in os.path.dirname(pattern) or any(
        part.key != key and split_key(part.key)[1] == pattern for part in current
    )
    return not is_essential and max(ages) >= LONG_S


def _latest(last: Save | None, current: list[Piece], left: list[File]) -> str:
    """What the job resumes from, which is neither a best model nor a stray file at the top."""
    latest = layouts.latest_of(current)
    if not last or not any(f"{file.name}/".startswith(f"{last.latest}/".lstrip("/")) for file in left):
        return latest
    if all(is_best(file.name) for _, file in current) and not all(is_best(file.name) for file in left):
        return last.latest
    return latest or (last.latest if layouts.pattern_of(last.latest) != last.latest else "")


def merge(
    last: Save | None, whole: Whole, hashes: list[dict[str, str]], per_node: Sequence[str], folder: str
) -> tuple[list[File], list[str]]:
    """The next save's files, and the names under which nodes wrote different contents."""
    deleted, contested = set(whole.deleted), set()
    files = {
        (f.name, f.own and f.writer): f
        for f in (last.files if last else ())
        if not is_deleted(f.name, deleted)
    }
    fresh: dict[tuple[str, int], File] = {}
    # The node that wrote last wins every name, so that two nodes' states are never mixed.
    state = sorted((part for part in whole.parts if not part.file.rider), key=lambda part: -part.file.age_s)
    finished = {part.node: place for place, part in enumerate(state)}
    for node, written in sorted(whole.parts, key=lambda part: finished.get(part.node, -1)):
        if found := hashes[node].get(written.name):
            own = any(
                fnmatch.fnmatchcase(f"/{folder}/{written.name}", f"*/{pattern}") for pattern in per_node
            )
            blob, link = ("", found) if stat.S_ISLNK(written.entry.mode) else (found, None)
            file = File(
                written.name, written.entry, blob, node, own, link, written.rider, not written.is_text
            )
            if (other := fresh.get((file.name, own and node))) and other.hash != blob and not file.rider:
                contested.add(file.name)
            fresh[file.name, own and node] = file
    return list({**files, **fresh}.values()), sorted(contested)
