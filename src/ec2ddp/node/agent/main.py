"""The process that the laptop talks to on a host. It lives as long as the connection does."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time

from ec2ddp.core import interrupts
from ec2ddp.core.files.documents import carry_ballast, write_json
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import StandardStreams, at_hang_up, serve
from ec2ddp.core.rpc.wire import GREETING, Wire


def _hang_up() -> None:
    for action in at_hang_up:
        with contextlib.suppress(OSError):
            action()
    os._exit(0)


def main() -> None:
    interrupts.handle([signal.SIGTERM], lambda *_: _hang_up())
    streams = StandardStreams()
    streams.sendall(b"\n" + GREETING)
    root = Root(os.path.abspath(os.path.expanduser(sys.argv[1])))
    carry_ballast(root.ballast)
    with contextlib.suppress(OSError):
        write_json(root.visited, time.time())
    serve(Wire(streams), root, on_hang_up=_hang_up)
    _hang_up()
