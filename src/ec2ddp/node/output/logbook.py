"""A node's log of one run: whole lines, each with its source's prefix, and no secrets."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import threading
import time
from typing import Callable, Sequence

from ec2ddp.node.output.progress_bars import Bars, last_frame

MAX_LINE_BYTES = 1 << 20
TAIL_BYTES = 16384


def batching_s(began: float) -> float:
    """How long lines may wait for others: hardly at all in a short job, and up to a second in a long one."""
    return min(1, 0.05 + (time.monotonic() - began) / 20)


class Logbook:
    def __init__(self, path: str, node: str, secrets: Sequence[str]) -> None:
        self.node = node
        self.last_output = time.monotonic()
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._lock = threading.Lock()
        self.redact: Callable[[bytes], bytes] = bytes
        # No form of a secret is longer: escaping one byte twice gives at most this many.
        self.longest_secret = 10 * max((len(os.fsencode(secret)) for secret in secrets), default=0)
        if secrets:
            from ec2ddp.node.output.masking import masker

            self.redact = masker(secrets)

    def note(self, message: str) -> None:
        """Add a line from ec2ddp itself."""
        self.append(self.node, f"ec2ddp: {message}\n".encode(errors="replace"))

    def append(self, label: str, lines: bytes) -> bytes:
        """Write whole lines, and return them as written but without the prefix."""
        lines = self.redact(lines)
        prefix = f"[{label}] ".encode()
        # A full disk must not block the job on its pipe.
        with self._lock, contextlib.suppress(OSError):
            os.write(self._file, prefix + lines[:-1].replace(b"\n", b"\n" + prefix) + b"\n")
        return lines


class Source:
    """One stream of output, cut into lines."""

    def __init__(self, logbook: Logbook, rank: int | None) -> None:
        self.tail = b""
        self._logbook = logbook
        self._label = logbook.node if rank is None else f"{logbook.node} rank{rank}"
        self._unfinished = b""
        self._bars = Bars()

    def feed(self, data: bytes) -> None:
        self._logbook.last_output = time.monotonic()
        lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self._write(lines + newline)
        finished_frames, redrawn, frame = self._unfinished.rpartition(b"\r")
        if redrawn and last_frame(finished_frames):
            if self._bars.frame_is_due():
                self._write(finished_frames + b"\n")
                self._unfinished = b"\r" + frame
            else:
                self._unfinished = last_frame(finished_frames) + b"\r" + frame
        if len(self._unfinished) > MAX_LINE_BYTES:
            # The end is held back, in case the cut would fall inside a secret.
            text = self._logbook.redact(self._unfinished)
            cut = len(text) - min(self._logbook.longest_secret, len(text) // 2)
            self._write(text[:cut] + b"\n")
            self._unfinished = text[cut:]

    def finish(self) -> None:
        if self._unfinished.strip():
            self._write(self._unfinished + b"\n")
        self._unfinished = b""

    def _write(self, lines: bytes) -> None:
        if lines := self._bars.thinned(lines):
            self.tail = (self.tail + self._logbook.append(self._label, lines)[-TAIL_BYTES:])[-TAIL_BYTES:]


def of_rank(lines: bytes, rank: int) -> bytes:
    """Those of a log's lines that one rank printed."""
    return b"".join(re.findall(rb"^\[\w+ rank%d\] .*\n" % rank, lines, re.MULTILINE))


def start_of_tail(path: str, count: int, rank: int | None) -> int:
    """Where the last `count` lines of a log begin, or the last of one rank's."""
    if not (os.path.exists(path) and os.path.getsize(path)):
        return 0
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        start = log.rfind(b"\n") + 1
        while start and count:
            start, end = log.rfind(b"\n", 0, start - 1) + 1, start
            count -= rank is None or bool(of_rank(log[start:end], rank))
        return start


def end_of(path: str, size: int = 32_000) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - size))
        return file.read().decode(errors="replace")
    return ""
