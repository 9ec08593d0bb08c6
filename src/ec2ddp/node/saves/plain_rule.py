"""Pure: the plain rule, which says whether the job's files are of one moment where no step comes to show it.

They are, if their formats pass, they have rested, and all that changed together before has changed again.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from os.path import splitext
from typing import Container, Dict, NamedTuple, Sequence

from ec2ddp.node.saves.manifests import shown
from ec2ddp.node.saves.watcher import Changed

REST_S = 0.5
# For files that have no earlier group to go by. A job that never rests so long has shown its pace by then.
FIRST_REST_S, FIRST_WAIT_S = 3.5, 10
# A job without steps that leaves a part of a group out for this long does without it.
LONG_S = 60
MAX_GROUPS = 8

# How many files were written together, by node and by name without its numbers.
Group = Dict[str, int]


class Round(NamedTuple):
    """The files that were last written together, and why they may not be all."""

    files: list[Changed]
    doubt: str | None = None


def pattern_of(name: str) -> str:
    return re.sub("[0-9]+", "#", name)


def key_of(file: Changed) -> str:
    return f"{file.node} {pattern_of(file.name)}"


def cut_short(files: Sequence[Changed], groups: Sequence[Group], is_at_step: bool) -> str | None:
    """Name a file that is half written. At a step only an open one can be."""
    for file in files:
        if file.is_log or file.is_gone or (is_at_step and not file.is_open):
            continue
        if file.is_complete is False and not _is_left_so(file, files, groups):
            return f"{shown(file.name)} on node{file.node} is cut short"
        if file.is_open and not (file.is_complete or (file.is_text and file.entry.size and not is_at_step)):
            return f"{shown(file.name)} on node{file.node} is still being written"
    return None


def _is_left_so(file: Changed, files: Sequence[Changed], groups: Sequence[Group]) -> bool:
    """Whether the job has closed it and gone on to others, and has never had its like in a checkpoint."""
    later = {pattern_of(one.name) for one in files if one.writes and one.age_s < file.age_s - 1}
    is_known = pattern_of(file.name) in later or any(key_of(file) in group for group in groups)
    return bool(later) and not (file.is_open or is_known)


def last_round(
    files: Sequence[Changed],
    groups: Sequence[Group],
    whole: Container[str],
    has_steps: bool,
    failed_nodes: set[int] | None,
    failed_for_s: float = 0,
) -> Round:
    """Judge the files that were written since the last save or, in a job with steps, since the last step.

    `whole` names those that hold an optimizer beside the rest. `failed_nodes` is None while the job goes on.
    Files do not rest after a process has failed, because it may be the one that had yet to write.
    """
    written = [file for file in files if file.writes and not file.is_log]
    steady = [file for file in written if not file.is_restless] or written
    # Text beside weights may keep a time of its own, so the weights set the pace.
    if not (pacing := [file for file in steady if not file.is_text] or steady):
        return Round([])
    writes = sorted((age_s, key_of(file)) for file in pacing for age_s in file.writes)
    counts, rest_s = Counter(key for _, key in writes), REST_S
    expected = Counter({key: n for one in groups if counts.keys() & one.keys() for key, n in one.items()})
    if not expected:
        expected, rest_s = (Counter(), FIRST_REST_S) if has_steps else _round_before(writes, pacing)
    has_repeated = not has_steps and any(counts[key] > n for key, n in expected.items())
    has_repeated |= bool(expected) and rest_s != REST_S
    ages, size = [age_s for age_s, key in writes if expected[key]], sum(expected[key] for key in counts)
    # Where the job has been through several rounds, the last lies closer together than to the one before.
    gap_s = ages[size] - ages[size - 1] if has_repeated and size < len(ages) else math.inf
    since_s = ages[size - 1] + gap_s / 2 if gap_s < math.inf else math.inf
    found = [file for file in written if file.writes[0] < since_s and not file.is_gone]
    quiet_s = min(file.age_s for file in (pacing if has_repeated else steady)) - failed_for_s
    missing = expected - Counter(map(key_of, [*found, *(file for file in files if file.is_log)]))
    if lacking := set(missing) - _done_without(missing, written, whole, quiet_s, has_steps, has_repeated):
        return Round(found, "node{} has not written {}".format(*min(lacking).split(" ", 1)))
    if gap_s < math.inf and gap_s < ages[size - 1] - ages[0] and quiet_s < LONG_S:
        return Round(found, "some of its files are a checkpoint ahead of the others")
    # One file that passes its check need not rest: some scripts save more often than that.
    if quiet_s >= rest_s or (len(found) == size == 1 and found[0].is_complete):
        return Round(found)
    if failed_nodes is None:
        return Round(found, "its files are still changing")
    nodes = {file.node for file in found}
    is_whole = not has_steps or nodes <= {file.node for file in found if file.name in whole}
    is_over = expected or (failed_nodes <= nodes and is_whole)
    return Round(found, None if is_over else "it may have ended within its first checkpoint")


def _round_before(writes: list[tuple[float, str]], files: list[Changed]) -> tuple[Counter[str], float]:
    """With no group to go by: the round of writes before the last, and the pause that ends a round."""
    pauses = [earlier[0] - later[0] for later, earlier in zip(writes, writes[1:])]
    between_s = max(pauses, default=0) / 2
    rounds: list[Counter[str]] = [Counter()]
    for (_, key), pause_s in zip(writes, [0, *pauses]):
        rounds += [Counter()] if pause_s >= between_s > 0 else []
        rounds[-1][key] += 1
    is_series = rounds[1:] and between_s >= REST_S and rounds[0].keys() & rounds[1].keys()
    if rounds[1:] and (is_series or writes[-1][0] > FIRST_WAIT_S or any(file.writes[1:] for file in files)):
        return rounds[1], min(between_s, FIRST_REST_S)
    return Counter(), FIRST_REST_S


def _done_without(
    missing: Group,
    written: list[Changed],
    whole: Container[str],
    quiet_s: float,
    has_steps: bool,
    has_repeated: bool,
) -> set[str]:
    """Which of the missing files the job has shown that it does not write each time."""
    if quiet_s > LONG_S and not has_steps:
        return set(missing)
    # More weights beside a checkpoint that is whole in itself, as a best model is.
    kinds = {
        (str(f.node), splitext(f.name)[1]) for f in written if f.name in whole and quiet_s >= FIRST_REST_S
    }
    spare = {key for key in missing if (key.partition(" ")[0], splitext(key)[1]) in kinds}
    return spare | (missing.keys() - set(map(key_of, written)) if has_repeated else set())


def learn(groups: Sequence[Group], files: Sequence[Changed], is_more_of_last: bool) -> list[Group]:
    """The groups, once these files have been written together. A group keeps what it has had every time."""
    now = Counter(map(key_of, files))
    if is_more_of_last and groups:
        return [dict(now | Counter(groups[0])), *groups[1:]]
    before = Counter({key: n for group in groups if now.keys() & group.keys() for key, n in group.items()})
    others = [group for group in groups if not now.keys() & group.keys()]
    return [dict(now & before or now), *others][:MAX_GROUPS]
