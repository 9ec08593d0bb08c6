"""Telling a node that is gone from one that is busy, or cut off for a moment."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
import typing

from ec2ddp.core.rpc.wire import SILENCE_S, Wire

PROBE_EVERY_S = 0.3
# Both ends speak once a second, so this much silence is worth a probe.
SUSPECT_AFTER_S = 1.5
FROZEN_AFTER_S = 3


def hang_up_if_gone(wire: Wire, address: str, port: int, patience_s: float, may_freeze: bool = False) -> None:
    """The kernel takes a new connection even when the node is too busy to answer.

    It also does so as soon as a link is back, while the old connection still waits to send again.
    With `may_freeze`, a scheduler can suspend both ends for any length of time.
    """
    connection = typing.cast(socket.socket, wire.stream)
    connection.settimeout(None if may_freeze else 2 * patience_s + SILENCE_S)

    def watch() -> None:
        reached = woke = time.monotonic()
        while True:
            last, woke = woke, time.monotonic()
            reached = woke if may_freeze and woke - last > FROZEN_AFTER_S else reached
            if (silent_s := woke - max(wire.heard, reached)) >= patience_s:
                break
            if silent_s < SUSPECT_AFTER_S:
                time.sleep(SUSPECT_AFTER_S - silent_s)
                continue
            with contextlib.suppress(OSError), socket.create_connection((address, port), PROBE_EVERY_S):
                reached = time.monotonic()
            time.sleep(max(0, woke + PROBE_EVERY_S - time.monotonic()))
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=watch, daemon=True).start()
