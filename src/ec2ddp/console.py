"""How workflows talk to whoever started them: progress, warnings, questions and a run's output."""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from dataclasses import dataclass
from typing import TextIO

from ec2ddp.core import interrupts
from ec2ddp.errors import DeclinedError, UsageError
from ec2ddp.model.units import format_size

_printing = threading.Lock()


@dataclass(frozen=True)
class Console:
    """Progress goes to stderr and a run's output to stdout. Subclass it to send them elsewhere."""

    yes: bool = False
    quiet: bool = False
    # Set where stdout is kept for a JSON document.
    json: bool = False
    # Set where a closed pipe or terminal must not end the command.
    outlives_pipe: bool = False

    def say(self, message: str) -> None:
        if not self.quiet:
            self._write(message)

    def warn(self, message: str) -> None:
        self._write(f"warning: {message}")

    def output(self, lines: bytes) -> None:
        """Whole lines from a run, each with its node's prefix, or what its debugger prints."""
        stream = sys.stderr if self.json else sys.stdout
        with _printing:
            try:
                if hasattr(stream, "buffer"):
                    stream.buffer.write(lines)
                else:  # A notebook takes text alone.
                    stream.write(lines.decode(errors="replace"))
                stream.flush()
            except OSError:
                if not self.outlives_pipe:
                    raise
                discard(stream)

    def read_line(self, wait_s: float) -> str | None:
        """The next line for the debugger: None if there is none yet, and empty at the end of the input."""
        try:
            if not select.select([0], [], [], wait_s)[0]:
                return None
            line = b""
            # Unbuffered, for `select` knows nothing of a buffer.
            while not line.endswith(b"\n") and (byte := os.read(0, 1)):
                line += byte
        except OSError:
            line = b""
        if not (line and os.isatty(0)):
            self.output(line.rstrip(b"\r\n") + b"\n")
        return line.decode(errors="replace")

    def confirm(self, question: str) -> None:
        """Return if the user agrees, and raise otherwise."""
        if self.yes:
            return
        if not sys.stdin.isatty():
            raise UsageError(f"{question} There is no terminal to ask on. Add --yes to go ahead.")
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise DeclinedError("Nothing was changed.")

    def _write(self, message: str) -> None:
        try:
            sys.stderr.write(message + "\n")
            sys.stderr.flush()
        except OSError:
            discard(sys.stderr)  # A closed terminal must not cut a clean-up short.


# Calling a function is consent, so the API asks no questions unless it is given a console that does.
UNATTENDED = Console(yes=True)


@dataclass(frozen=True)
class _CleaningUp(Console):
    inner: Console = UNATTENDED

    def say(self, message: str) -> None:
        with contextlib.suppress(Exception):
            self.inner.say(message)

    def warn(self, message: str) -> None:
        with contextlib.suppress(Exception):
            self.inner.warn(message)


def for_clean_up(console: Console) -> Console:
    """Reports through `console`, but asks nothing, and goes on whatever a subclass raises."""
    return _CleaningUp(yes=True, inner=console)


def discard(stream: TextIO) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def end_as_on_ctrl_c() -> None:
    """Have a closed terminal or a `kill` clean up too. Under nohup, SIGHUP stays ignored."""
    heeded = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]
    interrupts.handle(heeded, signal.default_int_handler)


class Progress:
    """Reports a long transfer every few seconds."""

    EVERY_S = 3

    def __init__(self, console: Console, label: str, total_bytes: int) -> None:
        self._console, self._label, self._total = console, label, total_bytes
        self._done = 0
        self._reported = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            if time.monotonic() - self._reported >= self.EVERY_S:
                self._reported = time.monotonic()
                self._console.say(f"{self._label}: {format_size(self._done)} of {format_size(self._total)}")
