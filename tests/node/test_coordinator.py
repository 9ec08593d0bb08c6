"""The coordinator, with the test in the place of every node's follower."""

import socket
import threading
from dataclasses import replace

import pytest

from ec2ddp.core.run.outcomes import Exit
from ec2ddp.node.runner import coordinator
from ec2ddp.node.runner.messages import StepOrder, StepReport


class Nodes:
    def __init__(self, paths, plan, wires, joining):
        self.notes, self.wires = [], []
        self._head = coordinator.Coordinator(paths, plan, self.notes.append)
        for peer in plan.peers[:joining]:
            self.join(peer.name, wires)
        self._head.start()

    def join(self, name, wires):
        ours, theirs = wires()
        self.wires.append(ours)
        threading.Thread(target=self._head.attend, args=(name, theirs), daemon=True).start()

    def expect(self, step):
        """Every node gets the same order next, apart from those for the head's saves. Returns it."""
        [order, *others] = [wire.receive(StepOrder) for wire in self.wires]
        if order.step and order.step.function in ("save", "conclude"):
            self.wires[0].send(StepReport("done", order.number))
            return self.expect(step)
        assert (order.step and order.step.function) == step and all(other == order for other in others)
        return order

    def do(self, step, *results):
        order = self.expect(step)
        for wire, result in zip(self.wires, results or [None] * len(self.wires), strict=True):
            wire.send(StepReport("done", order.number, result))
        return order

    def launch(self, first=True):
        for step in ("check", "prepare") if first else ():
            self.do(step)
        self.do("restore")
        return self.expect("launch")

    def halt(self, *exits):
        parts = [[one for one in exits if one.node == f"node{rank}"] for rank in range(len(self.wires))]
        return self.do("halt", *parts)

    @property
    def outcome(self):
        return self.expect(None).outcome


@pytest.fixture
def start(paths, plan_of, wires):
    return lambda joining=2, **job: Nodes(paths, plan_of(**job), wires, joining)


def test_a_run_succeeds_only_once_every_node_has(start):
    nodes = start()
    launch = nodes.launch()
    nodes.wires[0].send(StepReport("done", launch.number))
    nodes.wires[1].send(StepReport("ranks_failed", launch.number))
    nodes.halt(Exit("node0", 0, 0, True, ""), Exit("node1", 1, 7, True, "boom"))
    assert nodes.outcome[:6] == ("failed", 7, "rank 1 on node1 exited with status 7", "node1", 1, "boom")


def test_a_restart_takes_no_late_answer_for_a_new_one(start):
    nodes = start(restarts=1)
    first = nodes.launch()
    nodes.wires[0].send(StepReport("ranks_failed", first.number))
    nodes.halt(Exit("node0", 0, 1, True, ""))
    nodes.wires[1].send(StepReport("ranks_failed", first.number))
    second = nodes.launch(first=False)
    for wire in nodes.wires:
        wire.send(StepReport("done", second.number))
    nodes.halt()
    nodes.do("store")
    assert nodes.outcome.state == "succeeded"
    assert nodes.notes == ["rank 0 on node0 exited with status 1; restart 1 of 1"]


def test_a_lost_node_is_the_cause_even_if_a_rank_noticed_first(start):
    nodes = start(restarts=3)
    nodes.wires[0].send(StepReport("ranks_failed", nodes.launch().number))
    halt = nodes.expect("halt")
    nodes.wires.pop().close()
    nodes.wires[0].send(StepReport("done", halt.number, [Exit("node0", 0, 1, True, "")]))
    outcome = nodes.outcome
    assert (outcome.state, outcome.lost, outcome.vanished) == ("interrupted", "node1", True)


@pytest.mark.parametrize(("why", "state", "grace_s"), [("user", "stopped", 10), ("spot", "interrupted", 60)])
def test_a_stop_gives_every_node_its_time_and_is_not_restarted(start, why, state, grace_s):
    nodes = start(restarts=3)
    nodes.launch()
    nodes.wires[1].send(StepReport("stop", why=why))
    assert nodes.halt().step.args[:2] == [grace_s, why]
    outcome = nodes.outcome
    assert (outcome.state, outcome.vanished) == (state, False)


def test_a_hang_is_when_every_node_is_silent(start):
    nodes = start(hang_timeout_s=5)
    nodes.launch()
    for wire in nodes.wires:
        wire.send(StepReport("beat", quiet_s=6))
    waiting = ["/env/torch/distributed/c10d.py:9 in all_reduce", "t.py:5 in <module>"]
    nodes.do("stacks", [["node0", 0, waiting]], [["node1", 1, ["t.py:3 in <module>"]]])
    nodes.halt()
    assert nodes.outcome.reason.endswith(
        "(--hang-timeout). The odd one is rank 1 on node1, at t.py:3 in <module>"
    )


@pytest.fixture
def late(paths, plan_of, wires, monkeypatch):
    """A run whose node1 has not joined, and that node's port, which nothing listens on yet."""
    monkeypatch.setattr(coordinator, "JOIN_WAIT_S", 0)
    monkeypatch.setattr(coordinator, "BEAT_S", 0.01)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        plan = plan_of()
        peers = [plan.peers[0], replace(plan.peers[1], port=port.getsockname()[1])]
        yield lambda: Nodes(paths, replace(plan, peers=peers), wires, 1), port


def test_a_runner_that_has_ended_before_it_joined_is_named(late):
    nodes = late[0]()
    nodes.halt()
    assert "connection to node1 (127.0.0.1). Its runner has ended" in nodes.outcome.reason


def test_a_runner_that_is_only_late_is_waited_for(late, wires):
    start, port = late
    port.listen()
    port.settimeout(20)
    nodes = start()
    for _ in range(3):
        port.accept()[0].close()
    nodes.join("node1", wires)
    nodes.expect("check")


def test_a_fault_of_the_hardware_is_told_from_the_script_s_and_not_restarted(start):
    nodes = start(restarts=3)
    nodes.do("check", [], [])
    nodes.do("prepare")
    nodes.wires[0].send(StepReport("ranks_failed", nodes.launch(first=False).number))
    nodes.halt(Exit("node0", 0, 1, True, "CUDA error"))
    nodes.do("diagnose", [], ["Xid 79 on PCI:0000:00:1e"])
    outcome = nodes.outcome
    assert (outcome.cause, outcome.node, outcome.tail) == ("hardware", "node1", "CUDA error")


def test_a_node_with_a_fault_starts_nothing(start):
    nodes = start()
    nodes.do("check", ["nvidia-smi finds 3 of its 4 GPUs"], [])
    nodes.halt()
    assert nodes.outcome.reason == "the hardware of node0 failed: nvidia-smi finds 3 of its 4 GPUs"
