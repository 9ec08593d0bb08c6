"""What the laptop asks of a host about its runs."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from ec2ddp.core.files import locks
from ec2ddp.core.files.documents import read_listing, write_json
from ec2ddp.core.files.listing import CHUNK_BYTES, checksum
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import PLAN, Plan
from ec2ddp.errors import NodeError
from ec2ddp.node.machine import processes
from ec2ddp.node.output.logbook import batching_s, start_of_tail
from ec2ddp.node.runs import records

# A large last save is written, and then stored.
STOP_WAIT_S = 1800


class RunOnNode(NamedTuple):
    """What a node holds for a run's next attempt."""

    plan: Plan | None
    has_code: bool
    log_size: int
    run: RunInfo | None


def list_runs(caller: Caller, only: str | None = None) -> list[RunInfo]:
    return [*filter(None, [describe_run(caller, only)])] if only else records.describe_all(caller.root)


def describe_run(caller: Caller, run: str) -> RunInfo | None:
    return records.describe(caller.root.run(run))


def read_run(caller: Caller, run: str) -> RunOnNode:
    paths = caller.root.run(run)
    log_size = os.path.getsize(paths.log) if os.path.exists(paths.log) else 0
    # The first release's store gave a node the list of its code, and only node0 the files.
    listed = () if os.path.exists(paths.code) else read_listing(paths.deployed)
    is_bare = bool(listed) and not any(os.path.lexists(f"{paths.work}/{name}") for name in listed)
    has_code = os.path.exists(paths.deployed) and not is_bare
    return RunOnNode(PLAN.read(paths.plan), has_code, log_size, records.describe(paths))


def read_log(caller: Caller, run: str, offset: int, follow: bool, ticks: bool = False) -> RunInfo | None:
    """Send the log from `offset`, in whole lines, and return the run as it then stands.

    With `ticks`, the node is heard from every second even while the job prints nothing.
    """
    paths = caller.root.run(run)
    if not os.path.exists(paths.log):
        return records.describe(paths)
    with open(paths.log, "rb") as log:
        log.seek(min(offset, os.path.getsize(paths.log)))
        unfinished, ended = b"", locks.when_released(paths.lock) if follow else None
        began = time.monotonic()
        while True:
            going = ended and not ended.is_set()
            while chunk := log.read(CHUNK_BYTES):
                lines, newline, unfinished = (unfinished + chunk).rpartition(b"\n")
                if newline:
                    caller.wire.send_data(lines + newline)
            if not (ended and going):
                return records.describe(paths)
            if ticks:
                caller.wire.tick()
            ended.wait(batching_s(began))  # Each message costs the node time that the job could use.


def find_tail(caller: Caller, run: str, count: int, rank: int | None) -> int:
    return start_of_tail(caller.root.run(run).log, count, rank)


def log_checksum(caller: Caller, run: str, size: int) -> str | None:
    log = caller.root.run(run).log
    return checksum(log, size) if os.path.exists(log) else None


def stop_runs(caller: Caller, ids: list[str]) -> None:
    active = [paths for paths in map(caller.root.run, ids) if locks.is_held(paths.lock)]
    for paths in active:
        records.ask_to_stop(paths, "user")
    wait_until(lambda: not any(locks.is_held(paths.lock) for paths in active), STOP_WAIT_S)
    # A runner that was killed outright has left its processes behind.
    for folder in filter(os.path.isdir, (caller.root.run(run).folder for run in ids)):
        if stuck := processes.kill_run(folder):
            raise NodeError(f"processes {sorted(stuck)} do not die even on SIGKILL. Reboot this host.")


def note_replaced(caller: Caller) -> None:
    """Tell runs that train on after a spot notice that the next node is ready."""
    write_json(caller.root.replaced, True)
