"""What a host's agent asks of a runner there, while the run goes on."""

from __future__ import annotations

import contextlib
from typing import List

from ec2ddp.errors import NodeError
from ec2ddp.node.files import locks
from ec2ddp.node.output.stacks import Stack
from ec2ddp.node.paths import RunPaths
from ec2ddp.node.planning.plan import PLAN
from ec2ddp.node.rpc.server import Caller
from ec2ddp.node.rpc.wire import Hello, Purpose, Wire, dial

CONNECT_WAIT_S = 3


def take_stacks(caller: Caller, run: str) -> list[Stack]:
    with contextlib.closing(dial_runner(caller.root.run(run), "stacks")) as wire:
        return wire.reply(List[Stack])


def signal_ranks(paths: RunPaths, number: int) -> None:
    with contextlib.closing(dial_runner(paths, "signal")) as wire:
        wire.send(number)
        wire.reply(object)


def give_up_on(caller: Caller, run: str, node: str) -> None:
    """That node is known to be gone, so the runner need not wait for it any longer."""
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
