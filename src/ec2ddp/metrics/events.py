"""Reads TensorBoard's event files, in pieces of any size.

TensorBoard's own loader imports TensorFlow where there is one, and without it cannot start in the middle of a
file. So the records are cut here, and checked and decoded by TensorBoard's code.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from ec2ddp.metrics.readings import Reading, number

# Larger ones hold images or graphs, and are passed over without being kept.
LARGEST_RECORD_BYTES = 1 << 20
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
# What a header of a small record looks like. Its checksum decides.
_LIKELY_HEADER = re.compile(rb"(?=(?!\0\0)..\0{6}(?!\0{4})....)", re.DOTALL)
_PACKED = {(types_pb2.DT_FLOAT, 4): "<f", (types_pb2.DT_DOUBLE, 8): "<d"}


@functools.lru_cache(maxsize=4096)
def _header_checksum(size: int) -> int:
    return int(masked_crc32c(struct.pack("<Q", size)))


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return number(value.simple_value)
    tensor = value.tensor
    if form := _PACKED.get((tensor.dtype, len(tensor.tensor_content))):
        return number(struct.unpack(form, tensor.tensor_content)[0])
    listed = [*tensor.float_val, *tensor.double_val]
    return number(listed[0]) if len(listed) == 1 else None


def _decode(record: bytes, checksum: int, wanted: Callable[[str], object]) -> list[Reading] | None:
    try:
        event = event_pb2.Event.FromString(record)
    except Exception:  # protobuf's own DecodeError, and it is TensorBoard that brings protobuf.
        return None
    found = [
        Reading(value.tag, event.step, scalar, event.wall_time)
        for value in event.summary.value
        if wanted(value.tag) and (scalar := _scalar(value)) is not None
    ]
    # The checksum is slow, so only what is used gets one.
    return None if found and masked_crc32c(record) != checksum else found


class EventReader:
    """Decodes a stream of events from any offset. There, and after damage, it seeks the next record."""

    def __init__(self, wanted: Callable[[str], object] = bool) -> None:
        self._wanted = wanted
        self.unfinished = b""
        self._to_skip, self._is_lost = 0, False

    def feed(self, piece: bytes) -> Iterator[Reading | None]:
        data, at = self.unfinished + piece, self._to_skip
        while at + _HEADER.size <= len(data):
            size, checksum = _HEADER.unpack_from(data, at)
            start, end = at + _HEADER.size, at + _HEADER.size + size
            is_whole = checksum == _header_checksum(size)
            if is_whole and size <= LARGEST_RECORD_BYTES:
                if end + _CHECKSUM.size > len(data):
                    break
                found = _decode(data[start:end], _CHECKSUM.unpack_from(data, end)[0], self._wanted)
                is_whole = found is not None
                yield from found or ()
            if is_whole:
                at = end + _CHECKSUM.size
            else:
                if not self._is_lost:
                    yield None
                likely = _LIKELY_HEADER.search(data, at + 1)
                at = likely.start() if likely else len(data) - _HEADER.size + 1
            self._is_lost = not is_whole
        self.unfinished, self._to_skip = data[at:], max(0, at - len(data))


def read_events(file: IO[bytes]) -> Iterator[Reading | None]:
    reader = EventReader()
    while piece := file.read(1 << 16):
        yield from reader.feed(piece)
    if reader.unfinished:
        yield None
