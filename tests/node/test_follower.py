"""The follower, with the test in the coordinator's place, and steps that start no process."""

import threading
import time
import types
from dataclasses import replace

import pytest

from ec2ddp.core import parallel
from ec2ddp.core.files.documents import write_json
from ec2ddp.core.rpc.server import Request
from ec2ddp.core.run.outcomes import Outcome
from ec2ddp.errors import NodeError
from ec2ddp.node.machine import guard
from ec2ddp.node.runner.follower import Follower
from ec2ddp.node.runner.messages import StepOrder, StepReport
from ec2ddp.node.runner.steps import Steps


class Workload:
    def __init__(self):
        self.halted = threading.Event()

    def launch(self, processes):
        return not self.halted.wait(20)

    def halt(self, grace_s, *_):
        self.halted.set()
        return []

    def reset(self):
        raise NodeError("the token hunter2 was refused")


@pytest.fixture
def following(paths, plan_of, facts, wires):
    steps = Steps(paths, plan_of(secret=("TOKEN",)), facts, {}, {"TOKEN": "hunter2"})
    steps.workload = Workload()
    head, theirs = wires()
    return head, parallel.background(Follower(theirs, "node0", steps).follow)


def answer(head):
    while (report := head.receive(StepReport)).event == "beat":
        pass
    return report


def test_a_halt_cuts_a_step_short_and_each_answer_bears_its_order_s_number(following):
    head, outcome = following
    head.send(StepOrder(4, Request("launch", [None], {})))
    head.send(StepOrder(5, Request("halt", [0], {})))
    assert {answer(head)[:2], answer(head)[:2]} == {("ranks_failed", 4), ("done", 5)}
    head.send(StepOrder(6, None, Outcome("stopped")))
    assert outcome.result(20) == Outcome("stopped")


def test_an_error_is_reported_without_secrets(following):
    head, _ = following
    head.send(StepOrder(1, Request("restore", [None], {})))
    assert answer(head) == StepReport("error", 1, error="the token *** was refused")


def test_a_request_to_stop_is_passed_on_once(following, paths):
    head, _ = following
    write_json(paths.stop, "deadline")
    assert answer(head) == StepReport("stop", why="deadline", left_s=600)
    assert [head.receive(StepReport).event for _ in range(2)] == ["beat", "beat"]


def test_without_its_coordinator_it_ends_the_run(following):
    head, outcome = following
    head.close()
    assert (outcome.result(20).state, outcome.result().lost) == ("interrupted", "node0")


@pytest.mark.parametrize(("took_s", "why"), [(5, None), (200, "deadline")])
def test_a_run_whose_copies_are_slow_stops_early_enough_to_make_the_last(
    paths, plan_of, facts, monkeypatch, took_s, why
):
    monkeypatch.setattr(guard, "STATUS_FILE", f"{paths.folder}/guard.json")
    write_json(guard.STATUS_FILE, {"deadline": time.time() + 120})
    steps = Steps(paths, replace(plan_of(), ephemeral=True), facts, {}, {})
    steps.uploader = types.SimpleNamespace(took_s=took_s, rival=None)
    assert steps.why_to_stop() == why
