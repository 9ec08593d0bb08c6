"""Gives an EC2 host's guard its deadline and idle limit."""

from __future__ import annotations

import contextlib
import socket
import time

from ec2ddp.core.files.documents import Document, read_cache, write_json
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.errors import NodeError
from ec2ddp.node.machine.guard import LAST_BOOT_END, PORT, STATUS_FILE

GUARD_WAIT_S = 60


def set_limits(caller: Caller, deadline: int | None, idle_s: int | None, peers: list[str]) -> None:
    """Give the guard new limits, and wait until it has taken them up."""
    limits = {"format": 1, "deadline": deadline, "idle_s": idle_s, "peers": peers}
    write_json(caller.root.limits, limits)
    give_up_at = time.monotonic() + GUARD_WAIT_S
    while read_cache(STATUS_FILE, object) != limits or not _guard_listens():
        if time.monotonic() > give_up_at:
            raise NodeError(
                "the guard that enforces the deadline is not running. The image needs cloud-init and "
                "python3; see /var/log/ec2ddp-guard.log."
            )
        _wake_guard()
        time.sleep(0.02)


def _guard_listens() -> bool:
    """Whether the guard is alive, which its status file cannot prove."""
    with open("/proc/net/udp") as sockets:
        return any(row.split()[1].endswith(f":{PORT:04X}") for row in sockets)


def power_off(caller: Caller) -> None:
    end_limits(caller.root)


def end_limits(root: Root) -> None:
    """Have the guard do as at the deadline, now."""
    write_json(
        root.limits,
        {"idle_s": None, **(read_cache(root.limits, Document) or {}), "deadline": int(time.time())},
    )
    _wake_guard()


def _wake_guard() -> None:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as guard_socket:
        guard_socket.sendto(b"limits", ("127.0.0.1", PORT))


def last_power_off(caller: Caller) -> float | None:
    """When this host's previous boot ended. AWS does not record a power-off from within."""
    return read_cache(LAST_BOOT_END, float)
