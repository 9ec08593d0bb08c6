"""Progress bars, which redraw their line many times a second, thinned to a frame now and then."""

from __future__ import annotations

import re
import time

FRAME_EVERY_S = 2

_CURSOR_MOVES = re.compile(rb"\x1b\[[0-9;?]*[A-HJKhl]")
_CURSOR_UP = re.compile(rb"\x1b\[\d*A")


class Bars:
    """The progress bars of one stream of output."""

    def __init__(self) -> None:
        self._drawn = time.monotonic()
        self._stacked = False

    def frame_is_due(self) -> bool:
        if due := time.monotonic() - self._drawn >= FRAME_EVERY_S:
            self._drawn = time.monotonic()
        return due

    def thinned(self, lines: bytes) -> bytes:
        """Drop the frames that are not due from whole lines."""
        if not (may_redraw(lines) or self._stacked):
            return lines
        return b"".join(text + b"\n" for line in lines[:-1].split(b"\n") for text in self.shown(line))

    def shown(self, line: bytes) -> list[bytes]:
        """A bar below another is drawn by line feeds, a frame, and moves back up. Those are no lines."""
        if not line and self._stacked:
            return []
        *lower, rest = _CURSOR_UP.split(line)
        self._stacked = bool(lower)
        if not may_redraw(line):
            return [line]
        if not lower:
            return [frame] if (frame := last_frame(line)) or b"\x1b" not in line else []
        frame = last_frame(b"".join(lower))
        is_wanted = frame and (b"\r" not in line or self.frame_is_due())
        return [text for text in (frame if is_wanted else b"", last_frame(rest)) if text]


def may_redraw(text: bytes) -> bool:
    return b"\r" in text or b"\x1b" in text


def last_frame(line: bytes) -> bytes:
    """What a terminal would show of a line that carriage returns have redrawn."""
    frames = _CURSOR_MOVES.sub(b"", line).split(b"\r")
    return next((frame for frame in reversed(frames) if frame.strip()), b"")


def thinned_log(lines: bytes, sources: dict[bytes, Bars]) -> bytes:
    """Thin the bars in whole, prefixed lines. `sources` is kept from one call to the next."""
    if not may_redraw(lines):
        return lines
    return b"".join(
        prefix + text + b"\n"
        for prefix, line in re.findall(rb"(\[[\w ]+\] |)([^\n]*)\n", lines)
        for text in sources.setdefault(prefix, Bars()).shown(line)
    )
