"""The latest losses of a run on one node, from the ends of its files."""

import io
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from ec2ddp.node.agent.metric_files import CSV, EVENTS, TRAINER_STATE, MetricFile
from ec2ddp.runs.metrics import tags, trainer_state
from ec2ddp.runs.metrics.files import KINDS, oldest_first, readings
from ec2ddp.runs.metrics.values import Reading

if TYPE_CHECKING:
    from ec2ddp.runs.metrics.events import EventReader

MOST_LOSSES = 5000
MOST_FILES = 64
TEXT_TAIL_BYTES = 256 << 10
# Also about what one look takes in all. Older files then wait for the next.
EVENTS_TAIL_BYTES = 2 << 20

# Gives the bytes of a file from an offset on, up to a size.
Read = Callable[[MetricFile, int, int], bytes]
Losses = deque[tuple[float, float]]


def _add(losses: Losses, step: float, value: float) -> None:
    while losses and losses[-1][0] >= step:  # A restart repeats steps, and its values count.
        losses.pop()
    losses.append((step, value))


def _text_tail(kind: str, file: MetricFile, read: Read) -> bytes:
    """The end of a long file, behind the opening that its reader needs."""
    if file.size <= TEXT_TAIL_BYTES:
        return read(file, 0, TEXT_TAIL_BYTES)
    tail = read(file, file.size - TEXT_TAIL_BYTES, TEXT_TAIL_BYTES)
    if kind == CSV:
        return read(file, 0, 1 << 16).partition(b"\n")[0] + b"\n" + tail.partition(b"\n")[2]
    return trainer_state.OPENING + b"{" + tail.partition(b"{")[2]


class _Tail:
    def __init__(self, split: str) -> None:
        self.split = split
        self.best: tags.Meaning | None = None
        self.losses: Losses = deque(maxlen=MOST_LOSSES)
        self._seen: MetricFile | None = None
        self._offset = 0
        self._reader: EventReader | None = None

    def update(self, kind: str, file: MetricFile, read: Read) -> int:
        """Returns how many bytes that took."""
        if file == self._seen:
            return 0
        size = self._read_events(file, read) if kind == EVENTS else self._read_text(kind, file, read)
        self._seen = file
        return size

    def _read_text(self, kind: str, file: MetricFile, read: Read) -> int:
        data = _text_tail(kind, file, read)  # Their writers replace them, and do not only append.
        self._take(readings(kind, io.BytesIO(data)))
        return len(data)

    def _read_events(self, file: MetricFile, read: Read) -> int:
        from ec2ddp.runs.metrics.events import EventReader

        if not (self._reader and 0 <= file.size - self._offset <= EVENTS_TAIL_BYTES):
            self._reader, self._offset = EventReader(), max(0, file.size - EVENTS_TAIL_BYTES)
        data = read(file, self._offset, file.size - self._offset)
        self._offset += len(data)
        self._take(self._reader.feed(data))
        return len(data)

    def _take(self, found: Iterable[Reading | None]) -> None:
        for reading in filter(None, found):
            meant = tags.meaning(reading.tag, self.split)
            if not meant or meant.quantity != tags.LOSS:
                continue
            if not self.best or meant < self.best:
                self.best = meant
                self.losses.clear()
            if meant == self.best and math.isfinite(reading.value):
                _add(self.losses, reading.step, reading.value)


class Tails:
    def __init__(self) -> None:
        self._tails: dict[str, _Tail] = {}

    def losses(self, files: Sequence[MetricFile], read: Read) -> list[float]:
        chosen = {kind: oldest_first(files, kind)[-MOST_FILES:] for kind in KINDS}
        splits = tags.splits(file.name for file in files)
        known = {name: tail for name, tail in self._tails.items() if tail.split == splits.get(name)}
        self._tails = {
            file.name: known.get(file.name) or _Tail(splits[file.name])
            for of_kind in chosen.values()
            for file in of_kind
        }
        return next(filter(None, (self._of_kind(kind, chosen[kind], read) for kind in KINDS)), [])

    def _of_kind(self, kind: str, files: Sequence[MetricFile], read: Read) -> list[float]:
        taken = 0
        for file in reversed(files):
            taken += self._tails[file.name].update(kind, file, read) if taken < EVENTS_TAIL_BYTES else 0
        tails = [tail for file in files if (tail := self._tails[file.name]).losses]
        if kind == TRAINER_STATE:
            tails.sort(key=lambda tail: tail.losses[-1][0])
        best = min((tail.best for tail in tails if tail.best), default=None)
        merged: Losses = deque(maxlen=MOST_LOSSES)
        for step, value in (point for tail in tails if tail.best == best for point in tail.losses):
            _add(merged, step, value)
        return [value for _, value in merged]
