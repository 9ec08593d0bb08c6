"""A node's log of one run: whole lines, each with its source's prefix, and no secrets."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from typing import Iterable

MAX_LINE_BYTES = 1 << 20
TAIL_BYTES = 16384
# A progress bar redraws its line many times a second. The log keeps one frame this often.
REDRAW_EVERY_S = 2

_CURSOR_MOVES = re.compile(rb"\x1b\[[0-9;?]*[A-HJKhl]")
_CURSOR_UP = re.compile(rb"\x1b\[\d*A")


def batching_s(began: float) -> float:
    """How long lines may wait for others: hardly at all in a short job, and up to a second in a long one."""
    return min(1, 0.05 + (time.monotonic() - began) / 20)


class Logbook:
    def __init__(self, path: str, node: str, secrets: Iterable[str]) -> None:
        self.node = node
        self.last_output = time.monotonic()
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._lock = threading.Lock()
        lines = {line for secret in secrets for line in os.fsencode(secret).splitlines() if line.strip()}
        self.secrets = sorted(lines, key=len, reverse=True)

    def note(self, message: str) -> None:
        """A line from ec2ddp itself."""
        self.append(self.node, f"ec2ddp: {message}\n".encode(errors="replace"))

    def redact(self, text: bytes) -> bytes:
        for secret in self.secrets:
            text = text.replace(secret, b"***")
        return text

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
        self._drawn = time.monotonic()
        self._in_stacked_bars = False

    def feed(self, data: bytes) -> None:
        self._logbook.last_output = time.monotonic()
        lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self._write(lines + newline)
        finished_frames, redrawn, frame = self._unfinished.rpartition(b"\r")
        if redrawn and _last_frame(finished_frames):
            if self._frame_is_due():
                self._write(finished_frames + b"\n")
                self._unfinished = b"\r" + frame
            else:
                self._unfinished = _last_frame(finished_frames) + b"\r" + frame
        if len(self._unfinished) > MAX_LINE_BYTES:
            # The end is held back, in case the cut would fall inside a secret.
            text = self._logbook.redact(self._unfinished)
            cut = len(text) - max(map(len, self._logbook.secrets), default=0)
            self._write(text[:cut] + b"\n")
            self._unfinished = text[cut:]

    def finish(self) -> None:
        if self._unfinished.strip():
            self._write(self._unfinished + b"\n")
        self._unfinished = b""

    def _frame_is_due(self) -> bool:
        if due := time.monotonic() - self._drawn >= REDRAW_EVERY_S:
            self._drawn = time.monotonic()
        return due

    def _shown(self, line: bytes) -> list[bytes]:
        """A bar below another is drawn by line feeds, a frame, and moves back up. Those are no lines."""
        if not line and self._in_stacked_bars:
            return []
        *lower, rest = _CURSOR_UP.split(line)
        self._in_stacked_bars = bool(lower)
        if not lower:
            return [frame] if (frame := _last_frame(line)) or b"\x1b" not in line else []
        frame = _last_frame(b"".join(lower))
        is_wanted = frame and (b"\r" not in line or self._frame_is_due())
        return [text for text in (frame if is_wanted else b"", _last_frame(rest)) if text]

    def _write(self, lines: bytes) -> None:
        if b"\r" in lines or b"\x1b" in lines or self._in_stacked_bars:
            lines = b"".join(text + b"\n" for line in lines[:-1].split(b"\n") for text in self._shown(line))
        if lines:
            self.tail = (self.tail + self._logbook.append(self._label, lines)[-TAIL_BYTES:])[-TAIL_BYTES:]


def of_rank(lines: bytes, rank: int) -> bytes:
    """Those of a log's lines that one rank printed."""
    return b"".join(re.findall(rb"^\[\w+ rank%d\] .*\n" % rank, lines, re.MULTILINE))


def _last_frame(line: bytes) -> bytes:
    """What a terminal would show of a line that carriage returns have redrawn."""
    frames = _CURSOR_MOVES.sub(b"", line).split(b"\r")
    return next((frame for frame in reversed(frames) if frame.strip()), b"")
