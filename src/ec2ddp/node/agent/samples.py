"""What `status --watch` asks of a node."""

from __future__ import annotations

import contextlib
import glob
import json
import math
import os
import time
from typing import NamedTuple

from ec2ddp.core.files import locks
from ec2ddp.core.rpc.client import call
from ec2ddp.core.rpc.server import Caller
from ec2ddp.node.agent.runner_calls import dial_runner
from ec2ddp.node.machine import facts
from ec2ddp.node.machine.facts import Gpu

METRICS_TAIL_BYTES = 256 * 1024


class Sample(NamedTuple):
    gpus: list[Gpu]
    network_bytes: list[int] | None
    clock_s: float
    quiet_s: float | None
    losses: list[float]


def take_sample(caller: Caller, address: str, run: str | None) -> Sample:
    if run and locks.is_held_elsewhere(caller.root.run(run).lock):  # This is a scheduler's login node.
        with contextlib.closing(dial_runner(caller.root.run(run), "files")) as wire:
            return call(wire, take_sample, wire.stream.getpeername()[0], run)  # type: ignore[attr-defined]
    quiet_s, losses = None, []
    if run:
        paths = caller.root.run(run)
        with contextlib.suppress(OSError):
            if os.path.getsize(paths.log):
                quiet_s = time.time() - os.path.getmtime(paths.log)
        losses = _losses(paths.work)
    moved = facts.network_bytes(facts.interface_of(address))
    return Sample(facts.gpus(), moved, time.monotonic(), quiet_s, losses)


def _losses(work: str) -> list[float]:
    """The most recent ones in metrics.jsonl, in the working folder or one below it."""
    losses = []
    folder = glob.escape(work)
    for path in (glob.glob(f"{folder}/metrics.jsonl") or glob.glob(f"{folder}/*/metrics.jsonl"))[:1]:
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - METRICS_TAIL_BYTES))
            for line in file:
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    losses.append(float(json.loads(line)["loss"]))
    return list(filter(math.isfinite, losses))
