"""The agent that a scheduler starts on each node. It calls the head, since pbsdsh gives it no input."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import typing
from typing import NamedTuple

from ec2ddp.core import entry, interrupts, parallel
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import read_json
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import Caller, serve
from ec2ddp.core.rpc.wire import Hello, Wire, dial
from ec2ddp.core.run.info import StopReason
from ec2ddp.node.agent.runner_calls import signal_ranks
from ec2ddp.node.batch.run_folder import RunFolder
from ec2ddp.node.machine import facts, processes
from ec2ddp.node.runner.signals import WARNINGS
from ec2ddp.node.runs import records

CONNECT_WAIT_S = 5


class Call(NamedTuple):
    """How agents reach the head. It is in a file, because anyone can read a process's arguments."""

    addresses: list[str]
    port: int
    token: str
    # What the nodes would lack of the head's variables.
    env: dict[str, str]


def enter_work(caller: Caller, run: str) -> None:
    """Change to the working folder, to which the paths in the job's activation are relative."""
    os.chdir(caller.root.run(run).work)


def stop_run(caller: Caller, run: str, why: StopReason) -> None:
    records.ask_to_stop(caller.root.run(run), why)


def warn_ranks(caller: Caller, run: str, number: int) -> None:
    signal_ranks(caller.root.run(run), number)


def _connect(call: Call, rank: int) -> tuple[Wire, Wire]:
    """Open two connections to the head: one for calls, and one for the log."""
    for address in call.addresses:
        with contextlib.suppress(OSError):
            calls = dial(address, call.port, Hello(call.token, "join", str(rank)), CONNECT_WAIT_S)
            return calls, dial(address, call.port, Hello(call.token, "files", str(rank)), CONNECT_WAIT_S)
    sys.exit(f"{socket.gethostname()} cannot reach the batch script at {', '.join(call.addresses)}.")


def _serve(call: Call, paths: RunPaths, rank: int) -> None:
    wires = _connect(call, rank)
    for wire in wires:
        typing.cast(socket.socket, wire.stream).settimeout(None)
    # Gloo listens wherever the host's name leads.
    if (facts.resolve_name(socket.gethostname()) or "127.").startswith("127."):
        own = typing.cast(socket.socket, wires[0].stream).getsockname()[0]
        os.environ.setdefault("GLOO_SOCKET_IFNAME", facts.interface_of(own) or "lo")
    threading.Thread(target=serve, args=(wires[1], paths.root), daemon=True).start()
    serve(wires[0], paths.root)


def main() -> None:
    path, *given = sys.argv[1:]
    if not (call := read_json(path, Call)):
        sys.exit(
            f"{socket.gethostname()} does not see {path}. Give a --workdir on a disk that all nodes share."
        )
    rank = int(given[0] if given else os.environ["SLURM_PROCID"])
    paths = RunFolder(os.path.dirname(path)).node(rank)
    os.environ.update(call.env)
    # With cgroups, Slurm signals a step's own process, and none below it.
    interrupts.handle(
        [signal.SIGTERM], lambda *_: parallel.background(records.ask_to_stop, paths, "scheduler")
    )
    interrupts.handle(WARNINGS, lambda number, _: parallel.background(signal_ranks, paths, number))
    sweeper, lifeline = entry.spawn(entry.command("batch.sweeper", paths.folder), start_new_session=True)
    entry.helpers.add(sweeper.pid)
    with lifeline:
        _serve(call, paths, rank)
        processes.kill_run(paths.folder, os.getpid())
        discard(f"{paths.root.ballast}.runner")
