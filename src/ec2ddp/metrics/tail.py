"""Follows a run's loss on one node, from the ends of its files."""

import io
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ec2ddp.metrics.find import Readings, find_metrics, parse
from ec2ddp.metrics.readings import LOSS, Reading, meaning
from ec2ddp.metrics.text_files import HISTORY_KEY
from ec2ddp.node.agent.metric_files import CSV, EVENTS, TRAINER_STATE, MetricFile, kind_of

if TYPE_CHECKING:
    from ec2ddp.metrics.events import EventReader

MOST_LOSSES = 5000
MOST_FILES = 64
TEXT_TAIL_BYTES = 256 << 10
# Also about what one look takes in all. Older files then wait for the next.
EVENTS_TAIL_BYTES = 2 << 20

# Gives the bytes of a file from an offset on, up to a size.
Read = Callable[[MetricFile, int, int], bytes]


def _text_tail(file: MetricFile, read: Read) -> bytes:
    """Returns the end of a long file, behind the opening that its reader needs."""
    tail = read(file, max(0, file.size - TEXT_TAIL_BYTES), TEXT_TAIL_BYTES)
    if file.size <= TEXT_TAIL_BYTES:
        return tail
    if kind_of(file.name) == TRAINER_STATE:
        return HISTORY_KEY.encode() + b"{" + tail.partition(b"{")[2]
    header = read(file, 0, 1 << 16).partition(b"\n")[0] + b"\n" if kind_of(file.name) == CSV else b""
    return header + tail.partition(b"\n")[2]


class _FileTail:
    def __init__(self) -> None:
        self.losses: deque[Reading] = deque(maxlen=MOST_LOSSES)
        self.seen: MetricFile | None = None
        self._offset = 0
        self._events: EventReader | None = None

    def update(self, file: MetricFile, read: Read) -> int:
        """Reads what has changed, and returns how many bytes that took."""
        found: Readings
        if kind_of(file.name) == EVENTS:
            from ec2ddp.metrics.events import EventReader

            if not (self._events and 0 <= file.size - self._offset <= EVENTS_TAIL_BYTES):
                self._events, self._offset = EventReader(meaning), max(0, file.size - EVENTS_TAIL_BYTES)
            data = read(file, self._offset, file.size - self._offset)
            found, self._offset = self._events.feed(data), self._offset + len(data)
        else:
            data = _text_tail(file, read)
            found = parse(file.name, io.BufferedReader(io.BytesIO(data)))
            self.losses.clear()  # Writers of text may replace the file, and do not only append.
        self.losses += (
            one for one in found if one and (meant := meaning(one.tag)) and meant.quantity == LOSS
        )
        self.seen = file
        return len(data)


class LossTail:
    """Remembers what it has read, so that each look asks only for what has changed."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._tails: dict[str, _FileTail] = {}

    def losses(self, files: Sequence[MetricFile]) -> list[float]:
        self._tails = {file.name: self._tails.get(file.name) or _FileTail() for file in files}
        curve = find_metrics(files, self._update, lambda file: self._tails[file.name].losses).loss
        values = [point.value for point in curve.points]
        return values if curve.last is None else [*values[:-1], curve.last]

    def _update(self, group: Sequence[MetricFile]) -> None:
        taken = 0
        for file in reversed(group[-MOST_FILES:]):
            if taken < EVENTS_TAIL_BYTES and file != self._tails[file.name].seen:
                taken += self._tails[file.name].update(file, self._read)
