"""What `up` asks of a fresh EC2 host: SSH to the others, its limits, and a warm disk."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import time

from ec2ddp.errors import NodeError
from ec2ddp.node import entry
from ec2ddp.node.environment import interpreter
from ec2ddp.node.files.documents import Document, read_cache, write_json, write_text
from ec2ddp.node.machine import scratch
from ec2ddp.node.machine.guard import LAST_BOOT_END, PORT, STATUS_FILE
from ec2ddp.node.paths import Root
from ec2ddp.node.rpc.server import Caller

GUARD_WAIT_S = 60
_GUEST = " (guest of ec2ddp)"


def install_access(
    caller: Caller,
    private_key: str,
    public_key: str,
    config: str,
    known_hosts: str,
    is_gated: bool,
    guests: list[str],
) -> None:
    """Make `ssh node0` work here, with a key that opens this cluster and nothing else.

    Where it `is_gated`, that key opens this host's store alone.
    """
    folder = os.path.expanduser("~/.ssh")
    if is_gated:
        gate = shlex.join(entry.command("store.gate", caller.root.path))
        write_text(f"{folder}/ec2ddp_gate", f"#!/bin/sh\nexec {gate}\n", 0o700)
        public_key = f'restrict,command="{folder}/ec2ddp_gate" {public_key}'
    write_text(f"{folder}/ec2ddp_key", private_key)
    write_text(f"{folder}/ec2ddp_known_hosts", known_hosts)
    write_text(f"{folder}/ec2ddp_config", config)
    _put_first(f"{folder}/config", "Include ec2ddp_config")
    _put_first(f"{folder}/authorized_keys", public_key)
    set_guests(caller, guests)


def set_guests(caller: Caller, keys: list[str]) -> None:
    """Make these the teammates who may log in. Other keys stay."""
    lines = _lines(path := os.path.expanduser("~/.ssh/authorized_keys"))
    wanted = [*(line for line in lines if not line.endswith(_GUEST)), *(key + _GUEST for key in keys)]
    if wanted != lines:
        write_text(path, "\n".join([*wanted, ""]))


def _lines(path: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8") as file:
        return file.read().splitlines()
    return []


def _put_first(path: str, line: str) -> None:
    if line not in (lines := _lines(path)):
        write_text(path, "\n".join([line, *lines, ""]))


def set_limits(caller: Caller, deadline: int | None, idle_s: int | None, peers: list[str]) -> None:
    """Returns once a guard that is running has taken them up."""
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
    """Its status file outlasts it."""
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


def try_import(caller: Caller, library: str, module: str) -> None:
    """Check that this host's Python can load a module from a library that the laptop has sent."""
    program = f"import sys; sys.path.insert(0, sys.argv[1]); import {module}"
    argv = [sys.executable, "-I", "-S", "-c", program, caller.path(library)]
    done = subprocess.run(argv, capture_output=True, timeout=120)
    if done.returncode:
        error = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise NodeError(
            f"its python3 ({sys.version.split()[0]}) cannot load {module}: {error}. "
            "--store and --unattended need an image with Python 3.10 or later."
        )


def warm_up(caller: Caller) -> None:
    """AWS fetches a new disk from S3 block by block, so the first `import torch` can take minutes."""
    root = caller.root
    scratch.claim(root)
    if os.path.ismount(scratch.MOUNT):
        scratch.ready(root, str)
    elif scratch.folder_of(root):
        entry.in_background("machine.scratch", root.path)
    if not os.path.exists(f"{root.path}/warmed"):
        write_text(f"{root.path}/warmed", "")
        entry.in_background("machine.first_boot")


def main() -> None:
    with contextlib.suppress(NodeError):
        if (found := interpreter.find(None, None, None)).torch:
            os.execve(found.python, [found.python, "-c", "import torch"], found.env)
