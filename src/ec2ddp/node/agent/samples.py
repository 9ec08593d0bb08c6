"""Measures a node's GPUs, network and last output for `status --watch`."""

from __future__ import annotations

import contextlib
import os
import time
from typing import NamedTuple

from ec2ddp.core.files import locks
from ec2ddp.core.rpc.client import call
from ec2ddp.core.rpc.server import Caller
from ec2ddp.node.agent.runner_calls import dial_runner
from ec2ddp.node.machine import facts
from ec2ddp.node.machine.facts import Gpu


class Sample(NamedTuple):
    gpus: list[Gpu]
    network_bytes: list[int] | None
    clock_s: float
    quiet_s: float | None
    # The laptop fills these in, from the node's metrics files.
    losses: list[float]


def take_sample(caller: Caller, address: str, run: str | None) -> Sample:
    if run and locks.is_held_elsewhere(caller.root.run(run).lock):  # This is a scheduler's login node.
        with contextlib.closing(dial_runner(caller.root.run(run), "files")) as wire:
            return call(wire, take_sample, wire.stream.getpeername()[0], run)  # type: ignore[attr-defined]
    quiet_s = None
    if run:
        paths = caller.root.run(run)
        with contextlib.suppress(OSError):
            if os.path.getsize(paths.log):
                quiet_s = time.time() - os.path.getmtime(paths.log)
    moved = facts.network_bytes(facts.interface_of(address))
    return Sample(facts.gpus(), moved, time.monotonic(), quiet_s, [])
