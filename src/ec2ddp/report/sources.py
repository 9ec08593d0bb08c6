"""Which files of a fetched run hold its metrics, and the curves of those that other libraries wrote."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.model.units import count, format_size
from ec2ddp.node.agent.metric_files import JSONL, TRAINER_STATE, MetricFile, kind_of
from ec2ddp.report.curves import Curve, Metrics, no_metrics, read_metrics
from ec2ddp.runs.metrics import tags
from ec2ddp.runs.metrics.files import KINDS, oldest_first, readings
from ec2ddp.runs.metrics.values import Reading, finite

SLOW_TO_READ_BYTES = 20_000_000
# What a restart has put aside is not part of the run's history.
_SET_ASIDE = {"incomplete-checkpoint", "replaced-checkpoint"}


def metric_files(folder: Path) -> Iterator[MetricFile]:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if kind_of(name)):
            name = path.relative_to(folder)
            if path.is_file() and (path.name == JSONL or not _SET_ASIDE & set(name.parts)):
                yield MetricFile(name.as_posix(), str(path), path.stat().st_size, path.stat().st_mtime_ns)


def read_folder(folder: Path, console: Console) -> Metrics:
    files = list(metric_files(folder))
    own = _from_jsonl([file for file in files if kind_of(file.name) == JSONL], console)
    if own and (own.loss.points or own.accuracy.points or own.pace.points):
        return own
    lossless = []
    for rank in sorted(set(map(_rank, files))):
        for kind in KINDS:
            if group := oldest_first((file for file in files if _rank(file) == rank), kind):
                if (metrics := _from_group(kind, group, console)).loss.points:
                    return metrics
                lossless.append(metrics)
    lossless.sort(key=lambda metrics: not metrics.accuracy.points)
    nothing = no_metrics("no metrics.jsonl, event file, metrics.csv or trainer_state.json")
    return own or next(iter(lossless), nothing)


def _rank(file: MetricFile) -> int:
    """What is outside the nodes' folders, such as the save, counts as the head's."""
    return int(found[1]) if (found := re.match(r"node(\d+)/", file.name)) else 0


def _announce(files: Sequence[MetricFile], console: Console) -> None:
    if (size := sum(file.size for file in files)) > SLOW_TO_READ_BYTES:
        console.say(f"Reading {format_size(size)} of metrics")


def _from_jsonl(files: Sequence[MetricFile], console: Console) -> Metrics | None:
    """The file nearest to the top of the lowest node's outputs."""

    def depth(file: MetricFile) -> tuple[object, ...]:
        parts = file.name.split("/")
        return len(parts) > 1, parts[0] != "node0", len(parts), parts

    if not (file := min(files, key=depth, default=None)):
        return None
    _announce([file], console)
    try:
        metrics = read_metrics(Path(file.path))
    except OSError as error:
        return no_metrics(f"{file.name}: {error.strerror}")
    choice = [f"read {file.name}, one of {len(files)} metrics files"] * (len(files) > 1)
    return replace(metrics, notes=(*choice, *metrics.notes))


class _Collector:
    """For each quantity, the curve of the best tag so far."""

    def __init__(self) -> None:
        self.curves = {tags.LOSS: Curve(), tags.ACCURACY: Curve()}
        self.latest: dict[str, float] = {}
        self.unreadable = self.not_finite = 0
        self._best: dict[str, tags.Meaning] = {}
        self._began: float | None = None

    def take(self, reading: Reading | None, split: str) -> None:
        self.unreadable += not reading
        if not (reading and (meant := tags.meaning(reading.tag, split))):
            return
        if meant < self._best.setdefault(meant.quantity, meant):
            self._best[meant.quantity], self.curves[meant.quantity] = meant, Curve()
        if meant != self._best[meant.quantity]:
            return
        if meant.quantity == tags.LOSS or tags.LOSS not in self._best:  # Accuracy may be counted in epochs.
            self.latest["step"] = reading.step
        if math.isnan(reading.value):
            self.not_finite += 1
            self.curves[meant.quantity].last = None
        else:
            self.curves[meant.quantity].add(reading.step, self._seconds(reading), reading.value)

    def _seconds(self, reading: Reading) -> float | None:
        if not (now := finite(reading.wall_time)):
            return None
        self._began = self._began or now
        return max(0, now - self._began)


def _read(kind: str, file: MetricFile) -> Iterator[Reading | None]:
    try:
        with open(file.path, "rb") as opened:
            yield from readings(kind, opened)
    except OSError:
        yield None


def _from_group(kind: str, files: list[MetricFile], console: Console) -> Metrics:
    _announce(files, console)
    if kind == TRAINER_STATE:  # The one that got furthest counts, be the newest half written.
        files.sort(key=lambda file: max((one.step for one in _read(kind, file) if one), default=0))
    found, splits = _Collector(), tags.splits(file.name for file in files)
    for file in files:
        for reading in _read(kind, file):
            found.take(reading, splits[file.name])
    where = files[-1].name + (f" and {count(len(files) - 1, 'earlier file')}" if files[1:] else "")
    notes = {
        f"{found.unreadable} unreadable or half-written part(s) of {where} skipped": found.unreadable,
        f"{found.not_finite} NaN or infinite value(s) left out": found.not_finite,
        f"no training loss in {where}; log it as train/loss": not found.curves[tags.LOSS].points,
    }
    loss, accuracy = found.curves.values()
    return Metrics(loss, accuracy, Curve(), found.latest, tuple(filter(notes.get, notes)))
