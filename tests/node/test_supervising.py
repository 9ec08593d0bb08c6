"""The supervisor's decisions, and the gate that keeps jobs from its host."""

import contextlib
import os
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ec2ddp import RunInfo
from ec2ddp.core import entry
from ec2ddp.core.files.listing import Entry, list_files
from ec2ddp.core.rpc import transfer
from ec2ddp.core.rpc.client import call
from ec2ddp.core.rpc.wire import GREETING, Wire
from ec2ddp.core.run import goodput
from ec2ddp.core.run.queue import Ticket
from ec2ddp.core.store.folder import RemoteFolder
from ec2ddp.errors import NodeError
from ec2ddp.node.agent import commands
from ec2ddp.node.supervisor.dispatch import Dispatcher, place
from ec2ddp.node.supervisor.node_poll import NodeStatus
from ec2ddp.node.supervisor.replacement import Replacement

RUN = RunInfo("r", "r", "c", "queued", 2, 1, 0)


@pytest.mark.parametrize("seed", range(20))
def test_no_gpu_is_given_twice_and_no_run_waits_that_would_fit(seed):
    rng, nodes, holding = random.Random(seed), ["node0", "node1", "node2"], []
    for number in range(60):
        size, gpus = rng.choice([(1, 1), (1, 1), (1, 2), (1, 3), (1, 4), (2, 4), (3, 4)])
        ticket = Ticket(replace(RUN, id=str(number), nodes=size), share=[gpus, 4])
        used = [(node, slot) for one in holding for node in one.about.hosts for slot in one.slots or range(4)]
        assert len(used) == len(set(used))
        roomy = [node for node in nodes if 4 - sum(host == node for host, _ in used) >= gpus]
        spot = place(ticket, {node: [] for node in nodes}, holding)
        assert bool(spot) == (len(roomy) >= size)
        if spot:
            assert len(spot[0]) == size and (len(spot[1]) or 4) == gpus
            holding.append(replace(ticket, about=replace(ticket.about, hosts=spot[0]), slots=spot[1]))
        else:
            holding.pop(rng.randrange(len(holding)))


def test_a_run_from_outside_the_queue_has_its_whole_node():
    small = Ticket(replace(RUN, nodes=1), share=[1, 4])
    assert place(small, {"node0": ["by-hand"], "node1": None, "node2": []}, []) == (["node2"], [0])


@pytest.mark.parametrize(
    ("head_now", "told"), [("i-0", "failed: no connection"), ("i-new", "was interrupted: node0 was lost")]
)
def test_a_node_counts_as_lost_even_if_its_replacement_answers_before_the_run_has_ended(head_now, told):
    members = {
        name: SimpleNamespace(name=name, id=one) for name, one in (("node0", head_now), ("node1", "i-1"))
    }
    poll, notifier = Mock(answers=dict.fromkeys(members, NodeStatus([], False, False))), Mock()
    poll.roster = SimpleNamespace(nodes=members.values(), member=members.get)
    poll.client.each.return_value = {
        "node0": None,
        "node1": replace(RUN, state="failed", reason="no connection"),
    }
    poll.heard = dict.fromkeys(members, 0)
    replacement = Replacement(None, poll, print)
    ticket = Ticket(RUN, is_begun=True, instances={"node0": "i-0", "node1": "i-1"})
    Dispatcher(Mock(), poll, replacement, notifier, {}).update(ticket)
    notifier.announce.assert_called_once_with(f"Run r {told}", ticket)
    assert not replacement.unfit()


def test_every_second_of_a_recovery_is_counted_once():
    run = goodput.launched(replace(RUN, started=100), 110)
    run = goodput.after_failure(replace(run, saved_at=200), goodput.Gap(noticed=233, ready=263, broke=230))
    run = replace(goodput.launched(run, 270), ended=1100, hourly_usd=36)
    assert run.lost_s == {"detection": 3, "capacity": 30, "setup": 17, "repeated": 30}
    assert (run.attempts, run.goodput, run.lost_usd["capacity"]) == (2, 0.92, 0.3)
    assert goodput.after_pause(run, 5000).paused_s == 3900


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "root").mkdir()
    process, stream = entry.spawn(entry.command("agent.store_gate", str(tmp_path / "root")))
    wire = Wire(stream)
    while wire.read_line() != GREETING:
        pass
    yield wire
    process.kill()
    process.wait()


def test_the_gate_opens_the_store_and_nothing_else(gate, tmp_path):
    store = RemoteFolder(lambda: contextlib.nullcontext(gate))
    (tmp_path / "key").write_text("private")
    (sent := tmp_path / "sent").mkdir()
    (sent / "out").symlink_to(tmp_path)
    store.write("mirror/a", "text")
    store.put("mirror", list_files(str(sent)), str(sent))
    store.get("mirror", store.listing("mirror"), str(tmp_path / "back"))
    assert (tmp_path / "back/a").read_text() == "text" and os.readlink(tmp_path / "back/out") == str(tmp_path)
    assert store.get("mirror", {"out/key": Entry(7, 0, 0o100600)}, str(tmp_path / "back")) == {}
    for key in (
        "queue/start",
        "mirror/../limits.json",
        "mirror/out/key",
        str(tmp_path / "key"),
        "~/.profile",
    ):
        with pytest.raises(NodeError):
            store.write(key, "changed")
        with pytest.raises(NodeError):
            store.read(key)
    with pytest.raises(NodeError, match="would lie outside"):
        call(gate, transfer.list_folder, "mirror", "../..")
    with pytest.raises(NodeError, match="not offered"):
        call(gate, commands.execute, ["true"], "", None)
    assert (tmp_path / "key").read_text() == "private"
