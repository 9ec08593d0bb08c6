"""Chooses the files that hold a run's metrics, and reads each with the reader for its kind."""

import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from ec2ddp.core.files.text import as_text
from ec2ddp.metrics import text_files
from ec2ddp.metrics.curves import MOST_TAGS, Metrics
from ec2ddp.metrics.readings import Reading, spelling, splits
from ec2ddp.model.units import count
from ec2ddp.node.agent.metric_files import CSV, EVENTS, JSONL, TRAINER_STATE, MetricFile, kind_of
from ec2ddp.node.saves.places import SET_ASIDE

# Each has the whole history. The older ones stand in for one that is half written.
MOST_TRAINER_STATES = 3
# What a restart has put aside is not part of the run's history.
_SET_ASIDE = set(SET_ASIDE.values())
_LOSS_ADVICE = "log it as train/loss"

Readings = Iterable[Reading | None]


def files_in(folder: Path) -> Iterator[MetricFile]:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if kind_of(name)):
            name = path.relative_to(folder)
            if path.is_file() and (path.name == JSONL or not _SET_ASIDE & set(name.parts)):
                yield MetricFile(name.as_posix(), str(path), path.stat().st_size, path.stat().st_mtime_ns)


def parse(name: str, content: io.BufferedReader) -> Readings:
    if (kind := kind_of(name)) == EVENTS:
        from ec2ddp.metrics.events import read_events  # Importing TensorBoard is slow.

        yield from read_events(content)
    else:
        readers = {JSONL: text_files.read_jsonl, CSV: text_files.read_csv}
        with as_text(content) as text:
            yield from readers.get(str(kind), text_files.read_trainer_state)(text)


def _whole_file(file: MetricFile) -> Readings:
    with open(file.path, "rb") as content:
        yield from parse(file.name, content)


def find_metrics(
    files: Sequence[MetricFile],
    before_reading: Callable[[list[MetricFile]], object],
    read: Callable[[MetricFile], Readings] = _whole_file,
) -> Metrics:
    """Reads one group of files after another, until one has a loss or is a metrics.jsonl with any curve."""
    lossless = []
    for group in _groups(files):
        before_reading(group)
        metrics, is_own = _collect(group, read), kind_of(group[0].name) == JSONL
        if metrics.loss.points or (is_own and (metrics.accuracy.points or metrics.pace.points)):
            return metrics
        metrics.notes.append(f"no training loss in {_names(group)}; {_LOSS_ADVICE}")
        lossless.append(metrics)
    (nothing := Metrics()).notes.append("no metrics.jsonl, event file, metrics.csv or trainer_state.json")
    return min(lossless, key=lambda metrics: not metrics.accuracy.points, default=nothing)


def all_metrics(files: Sequence[MetricFile], before_reading: Callable[[list[MetricFile]], object]) -> Metrics:
    """As `find_metrics`, with the scalars that the first node to log any has in its other files."""
    taken: list[list[MetricFile]] = []
    before_reading(list(files))
    metrics = find_metrics(files, taken.append)
    source = taken[-1] if metrics.loss.points else None
    rank = min(map(_rank, source or files), default=0)
    for group in _groups(files):
        if _rank(group[0]) == rank and group != source and not _SET_ASIDE & set(group[0].name.split("/")):
            # The Trainer writes `eval_loss` to its state, and the same as `eval/loss` to its events.
            known, more = set(map(spelling, metrics.curves)), _collect(group, _whole_file).curves
            metrics.curves.update({tag: curve for tag, curve in more.items() if spelling(tag) not in known})
    if metrics.curves:  # A report has other things to show than the training loss.
        metrics.notes = [note for note in metrics.notes if not note.endswith(_LOSS_ADVICE)]
    return metrics


def _groups(files: Sequence[MetricFile]) -> Iterator[list[MetricFile]]:
    """Yields the files that are read together. Attempts may write to folders of their own, at one depth."""
    own = sorted((file for file in files if kind_of(file.name) == JSONL), key=_depth)
    by_depth = [list(group) for _, group in itertools.groupby(own, lambda file: _depth(file)[:-1])]
    return filter(None, [*by_depth[:1], *_library_groups(files), *by_depth[1:]])


def _library_groups(files: Sequence[MetricFile]) -> Iterator[list[MetricFile]]:
    """Yields each node's files of each kind, the oldest file first."""
    for rank in sorted(set(map(_rank, files))):
        of_node = sorted((file for file in files if _rank(file) == rank), key=_age)
        yield from ([file for file in of_node if kind_of(file.name) == kind] for kind in (EVENTS, CSV))
        # The Trainer's state comes last, as only a checkpoint writes it. A fetched run has each one twice.
        states = [file for file in of_node if kind_of(file.name) == TRAINER_STATE]
        distinct = {(PurePosixPath(file.name).parent.name, file.size): file for file in states}
        yield list(distinct.values())[-MOST_TRAINER_STATES:]


def _rank(file: MetricFile) -> int:
    # What is outside the nodes' folders, such as the save, counts as the head's.
    return int(found[1]) if (found := re.match(r"node(\d+)/", file.name)) else 0


def _depth(file: MetricFile) -> tuple[object, ...]:
    parts = file.name.split("/")
    is_set_aside = bool(_SET_ASIDE & set(parts))
    return is_set_aside, len(parts) > 1, parts[0] != "node0", _rank(file), len(parts), parts


def _age(file: MetricFile) -> tuple[object, ...]:
    """Orders files by the numbers in their names before their times, which a copy may have lost."""
    numbers = [int(digits) for digits in re.findall(r"\d+", PurePosixPath(file.name).name)]
    folders = [int(digits) for digits in re.findall(r"(?:version_|checkpoint-)(\d+)/", file.name)]
    is_final = kind_of(file.name) == TRAINER_STATE and not folders
    return numbers[:1], is_final, folders, numbers, file.modified_ns, file.size, file.name


def _names(group: Sequence[MetricFile]) -> str:
    return group[-1].name + (f" and {count(len(group) - 1, 'earlier file')}" if group[1:] else "")


def _collect(group: list[MetricFile], read: Callable[[MetricFile], Readings]) -> Metrics:
    kind = kind_of(group[0].name)
    metrics, split_of = Metrics(has_own_steps=kind == JSONL), splits(file.name for file in group)

    def readings(file: MetricFile) -> Readings:
        try:
            yield from read(file)
        except OSError as error:
            if (note := f"{file.name}: {error.strerror}") not in metrics.notes:
                metrics.notes.append(note)

    if kind == TRAINER_STATE:  # The one that got furthest counts, since the newest may be half written.
        group.sort(key=lambda file: max((one.step for one in readings(file) if one), default=0))
    if kind == JSONL and group[1:]:
        starts = {file: next((one.step for one in readings(file) if one), 0) for file in group}
        group = sorted(group, key=lambda file: (file.modified_ns, starts[file]))
        if len({(start, split_of[file.name]) for file, start in starts.items()}) < len(group):
            metrics.notes.append(
                f"{_names(group)} begin at one step, so of a tag in several, the last counts"
            )
    for file in group:
        for reading in readings(file):
            metrics.add(reading, split_of[file.name] if kind != JSONL or group[1:] else "")
    if metrics.has_too_many:
        metrics.notes.append(f"only {MOST_TAGS} of the tags in {_names(group)} were read")
    if metrics.unreadable:
        metrics.notes.append(f"{metrics.unreadable} unreadable part(s) of {_names(group)} skipped")
    if metrics.not_finite:
        metrics.notes.append(f"{metrics.not_finite} NaN or infinite value(s) left out")
    return metrics
