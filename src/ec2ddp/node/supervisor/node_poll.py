"""The supervisor's connections to the nodes, and what each node last said of itself."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from concurrent.futures import Future, wait
from typing import Iterator, NamedTuple

from ec2ddp.core import parallel
from ec2ddp.core.rpc import openssh
from ec2ddp.core.rpc.bootstrap import Agent, ProcessStream, agent_command, talking
from ec2ddp.core.rpc.client import NodeClient
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.rpc.wire import Hello, Wire, dial
from ec2ddp.core.run.roster import Member, Roster
from ec2ddp.errors import Ec2ddpError, UnreachableError
from ec2ddp.node.machine import guard
from ec2ddp.node.runs import records
from ec2ddp.node.supervisor.config import QueuePaths

ANSWER_WAIT_S = 0.5
CONNECT_WAIT_S = 6
RECONNECT_EVERY_S = 2


class NodeStatus(NamedTuple):
    going: list[str]
    # Whether it has a run, or one that is not all in the store yet.
    is_busy: bool
    has_notice: bool
    # On EC2, when it first answered.
    joined: float | None = None


def node_status(caller: Caller) -> NodeStatus:
    root = caller.root
    locks = set(guard.active_runs(root.path)) - {QueuePaths(root).busy}
    joined = os.path.getmtime(root.warmed) if os.path.exists(root.warmed) else None
    return NodeStatus(records.going(root), bool(locks), os.path.exists(guard.NOTICE_FILE), joined)


class NodePoll:
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self._wires: dict[str, Wire] = {}
        self._pending: dict[str, Future[NodeStatus]] = {}
        self._asked: dict[str, float] = {}
        # When each node last answered, by the wall clock. One that never has counts from the first question.
        self.heard: dict[str, float] = {}
        # Of the nodes that answered the last look at once. Only they are free to be called.
        self.answers: dict[str, NodeStatus] = {}

    @property
    def client(self) -> NodeClient:
        return NodeClient(self.roster, self._talking)

    def follow(self, roster: Roster) -> None:
        for node in self.roster.nodes:
            if node not in roster.nodes:
                self._forget(node.name)
        self.roster = roster

    def look(self) -> None:
        asked = {}
        for name in (node.name for node in self.roster.nodes):
            self.heard.setdefault(name, time.time())
            # A late answer shows that the node lives, but may no longer be true.
            late = self._pending.get(name)
            if late and late.done() and not self._pending.pop(name).exception():
                self.heard[name] = time.time()
            if name not in self._pending and (
                name in self._wires or time.monotonic() - self._asked.get(name, -60) > RECONNECT_EVERY_S
            ):
                self._asked[name] = time.monotonic()
                asked[name] = self._pending[name] = parallel.background(self.client.call, name, node_status)
        wait(asked.values(), ANSWER_WAIT_S)
        answers = {name: one.result() for name, one in asked.items() if one.done() and not one.exception()}
        for name in answers:
            self.heard[name] = time.time()
            del self._pending[name]
        self.answers = answers

    def close(self) -> None:
        for node in self.roster.nodes:
            self._forget(node.name)

    def _forget(self, name: str) -> None:
        for known in (self._pending, self._asked, self.heard):
            known.pop(name, None)
        self._hang_up(name, self._wires.get(name))

    def _hang_up(self, name: str, wire: Wire | None) -> None:
        if wire:
            if self._wires.get(name) is wire:
                del self._wires[name]
            parallel.background(wire.close)

    @contextlib.contextmanager
    def _talking(self, name: str) -> Iterator[Wire]:
        node = self.roster.member(name)
        wire = self._wires.get(name) or _connect(node)
        if node in self.roster.nodes:  # It may have been replaced during the login.
            self._wires[name] = wire
        try:
            with talking(name, wire):
                yield wire
        except Ec2ddpError:
            self._hang_up(name, wire)
            raise


def _connect(node: Member) -> Wire:
    if node.way == "process":
        return Agent(node.name, ProcessStream(agent_command(sys.executable, node.root))).wire
    if node.way == "ssh" and node.address:  # By its address, since its name passes to its replacement.
        argv = openssh.command(node.address, agent_command("python3", node.root))
        return Agent(node.name, ProcessStream(argv)).wire
    with contextlib.suppress(OSError):
        if post := node.post:
            return dial(post.address, post.port, Hello(post.token), CONNECT_WAIT_S)
    raise UnreachableError(node.name, "it does not answer.")
