"""Sets who may log in to an EC2 host: the cluster's other hosts, and teammates."""

from __future__ import annotations

import contextlib
import os
import shlex

from ec2ddp.core import entry
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller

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
        public_key = f'restrict,command="{write_store_gate(caller.root)}" {public_key}'
    write_text(f"{folder}/ec2ddp_key", private_key)
    write_text(f"{folder}/ec2ddp_known_hosts", known_hosts)
    write_text(f"{folder}/ec2ddp_config", config)
    _put_first(f"{folder}/config", "Include ec2ddp_config")
    _put_first(f"{folder}/authorized_keys", public_key)
    set_guests(caller, guests)


def write_store_gate(root: Root) -> str:
    """Write the one command that the nodes' key may run here, and return its path."""
    gate, path = entry.command("agent.store_gate", root.path), os.path.expanduser("~/.ssh/ec2ddp_gate")
    write_text(path, f"#!/bin/sh\nexec {shlex.join(gate)}\n", 0o700)
    return path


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
