"""What `up` asks of a fresh EC2 host: SSH to the others, its limits, and a warm disk."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from typing import Any

from . import entry, files
from .guard import LAST_BOOT_END, PORT, STATUS_FILE
from .serving import Caller
from .wire import NodeError

GUARD_WAIT_S = 60


def install_access(caller: Caller, private_key: str, public_key: str, config: str, known_hosts: str) -> None:
    """Make `ssh node0` work here, with a key that opens this cluster and nothing else."""
    folder = os.path.expanduser("~/.ssh")
    files.write_text(f"{folder}/ec2ddp_key", private_key)
    files.write_text(f"{folder}/ec2ddp_known_hosts", known_hosts)
    files.write_text(f"{folder}/ec2ddp_config", config)
    _put_first(f"{folder}/config", "Include ec2ddp_config")
    _put_first(f"{folder}/authorized_keys", public_key)


def _put_first(path: str, line: str) -> None:
    text = ""
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8") as file:
        text = file.read()
    if line not in text.splitlines():
        files.write_text(path, f"{line}\n{text}")


def set_limits(caller: Caller, limits: dict[str, Any]) -> None:
    """Returns once the guard has taken them up, which also proves that it is running."""
    files.write_json(caller.root.limits, limits)
    deadline = time.monotonic() + GUARD_WAIT_S
    while files.read_json(STATUS_FILE) != limits:
        if time.monotonic() > deadline:
            raise NodeError(
                "the guard that enforces the deadline is not running. The image needs cloud-init and "
                "python3; see /var/log/ec2ddp-guard.log."
            )
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as radio:
            radio.sendto(b"limits", ("127.0.0.1", PORT))
        time.sleep(0.02)


def last_power_off(caller: Caller) -> Any:
    """When this host's previous boot ended. AWS does not record a power-off from within."""
    return files.read_json(LAST_BOOT_END)


def warm_up(caller: Caller) -> None:
    """On a new disk the first `import torch` can take minutes."""
    if not os.path.exists(f"{caller.root.path}/warmed"):
        files.write_text(f"{caller.root.path}/warmed", "")
        entry.in_background("warming")
