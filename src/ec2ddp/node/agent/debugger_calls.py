"""Passes lines between the user's command and a rank's debugger."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from ec2ddp.core.parallel import wait_until
from ec2ddp.core.rpc.server import Caller
from ec2ddp.node.probe.page import PIPE, PROMPTING, TRANSCRIPT

ANSWER_WAIT_S = 0.5


class Stop(NamedTuple):
    """One stay of a process in the debugger. Each step of `next` makes another."""

    rank: int
    pid: int
    name: str


def _is_alive(stop: Stop) -> bool:
    with contextlib.suppress(OSError):
        os.kill(stop.pid, 0)
        return True
    return False


def list_stops(caller: Caller, run: str) -> list[Stop]:
    with contextlib.suppress(OSError):
        names = map(os.path.splitext, os.listdir(caller.root.run(run).pages))
        parts = [name.split("-") for name, suffix in names if suffix == TRANSCRIPT]
        return list(filter(_is_alive, (Stop(int(one[0]), int(one[1]), "-".join(one)) for one in parts)))
    return []


def send_transcript(caller: Caller, run: str, stop: Stop, offset: int) -> bool:
    """Send what has been added, once there is something. False if the process has left the debugger."""
    path = f"{caller.root.run(run).pages}/{stop.name}{TRANSCRIPT}"
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as transcript:
        wait_until(lambda: os.path.getsize(path) > offset, ANSWER_WAIT_S, 0.005)
        transcript.seek(offset)
        caller.wire.send_data(transcript.read(1 << 20))
        return _is_alive(stop)
    return False


def type_line(caller: Caller, run: str, stop: Stop, line: str) -> None:
    """Give the debugger a line. An empty text is the end of the input."""
    with contextlib.suppress(OSError):  # It has gone meanwhile.
        pipe = os.open(f"{caller.root.run(run).pages}/{stop.name}{PIPE}", os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(pipe, True)
        with open(pipe, "w", encoding="utf-8", errors="replace") as file:
            file.write((line or PROMPTING).rstrip("\n") + "\n")
