"""Starts a runner for a command, and passes requests on to one that is going.

If the caller goes away between the two, nothing has been started.
"""

from __future__ import annotations

import contextlib
import os
import socket
import typing
from typing import Dict, List

from ec2ddp.core import entry, parallel
from ec2ddp.core.files import locks
from ec2ddp.core.files.documents import read_cache
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.rpc.wire import Hello, Purpose, Wire, dial
from ec2ddp.core.run import variables
from ec2ddp.core.run.plan import PLAN
from ec2ddp.errors import NodeError
from ec2ddp.node.machine import facts, gpu_health, interpreter
from ec2ddp.node.machine.interpreter import Interpreter
from ec2ddp.node.output.stacks import Stack
from ec2ddp.node.planning.planner import NodeFacts
from ec2ddp.node.runner.messages import Opening, Ports, Start
from ec2ddp.node.runs import records

# What `probe` found, whose variables stay on this host, and the runners that await their attempts.
_found: list[Interpreter] = []
_waiting: dict[str, Wire] = {}
CONNECT_WAIT_S, SAVE_WAIT_S = 3, 900


def probe(
    caller: Caller,
    address: str,
    python: str | None,
    activate: str | None,
    preferred: str | None,
    group: str | None = None,
) -> NodeFacts:
    """Describe this node, as a run of this `group` finds it."""
    root = caller.root.path
    found = interpreter.find(python, activate, preferred, variables_of(caller.root, group))
    _found[:] = [found]
    gpus, visible = [gpu.name for gpu in facts.gpus()], found.env.get("CUDA_VISIBLE_DEVICES")
    going = records.going(caller.root)
    interface, free_bytes = facts.interface_of(address), facts.free_bytes(root)
    return NodeFacts(
        found.python,
        found.activate,
        found.torch,
        root,
        gpus,
        visible,
        interface,
        free_bytes,
        going,
        gpu_health.has_driver(),
        found.lacks_cuda,
        found.launchers,
    )


def variables_of(root: Root, group: str | None) -> dict[str, str]:
    """This host's variables. On a local node, a run has those that it began with."""
    if group and (fixed := read_cache(root.variables(group), Dict[str, str])) is not None:
        return {
            **{name: value for name, value in os.environ.items() if not variables.is_fixed(name)},
            **fixed,
        }
    return dict(os.environ)


def open_run(caller: Caller, run: str, opening: Opening) -> Ports:
    paths = caller.root.run(run)
    os.makedirs(paths.folder, exist_ok=True)
    # Its own session and streams: a hang-up cannot reach it, and it keeps no SSH channel open.
    with open(paths.runner_log, "a") as errors:
        argv = entry.command("runner.main", caller.root.path, run)
        _, stream = entry.spawn(argv, stderr=errors, cwd="/", start_new_session=not opening.is_batch)
    runner = _waiting[run] = Wire(stream)
    runner.send(opening)
    runner.send(_found[0])
    return runner.reply(Ports)


def start_run(caller: Caller, run: str, start: Start) -> None:
    with contextlib.closing(_waiting.pop(run)) as runner:
        runner.send(start)
        runner.reply(object)


def take_stacks(caller: Caller, run: str) -> list[Stack]:
    with contextlib.closing(dial_runner(caller.root.run(run), "stacks")) as wire:
        return wire.reply(List[Stack])


def signal_ranks(paths: RunPaths, number: int) -> None:
    with contextlib.closing(dial_runner(paths, "signal")) as wire:
        wire.send(number)
        wire.reply(object)


def stop_for_switch(caller: Caller, runs: list[str], patience_s: float) -> bool:
    """Have those runs whose head this is end at a step that is saved. False if one trains on."""

    def stop(paths: RunPaths) -> bool:
        if not (locks.is_held(paths.lock) and (plan := PLAN.read(paths.plan))) or plan.node_rank:
            return True
        with contextlib.suppress(OSError, NodeError), contextlib.closing(
            dial_runner(paths, "switch")
        ) as wire:
            typing.cast(socket.socket, wire.stream).settimeout(patience_s + SAVE_WAIT_S)
            wire.send(patience_s)
            return wire.reply(bool)
        return not locks.is_held(paths.lock)

    return all(parallel.each(stop, map(caller.root.run, runs)))


def give_up_on(caller: Caller, run: str, node: str) -> None:
    """Tell the runner that a node is gone, so that it waits for it no longer."""
    with contextlib.suppress(OSError, NodeError):
        dial_runner(caller.root.run(run), "lost", node).close()


def dial_runner(paths: RunPaths, purpose: Purpose, node: str = "") -> Wire:
    if not (locks.is_held(paths.lock) and (plan := PLAN.read(paths.plan))):
        raise NodeError(f"run {paths.id} is not going here.")
    own = plan.peers[plan.node_rank]
    try:
        return dial(own.address, own.port, Hello(plan.token, purpose, node), CONNECT_WAIT_S)
    except OSError as error:
        raise NodeError(f"its runner at {own.address} cannot be reached from here: {error}.") from None
