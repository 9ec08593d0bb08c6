"""The probe in a real process, with the runner's side of it here."""

import json
import os
import subprocess
import sys
import time

import pytest

from ec2ddp.bundled import TRAINERS
from ec2ddp.core.paths import Root
from ec2ddp.node.probe import page
from ec2ddp.node.saves.probes import Probes
from tests.lab.harness import wait_until

# Prints how many steps each way of training has added.
WAYS = """
import io, json, os, sys, threading, torch, safetensors.torch
import torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from ec2ddp_probe.rank import probe

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model, counts = torch.nn.Linear(2, 2), {}
new = lambda parameters=None: torch.optim.Adam(parameters or model.parameters())
backward = lambda scale=lambda loss: loss: scale(model(torch.ones(2)).sum()).backward()

def count(name, step):
    step(), step()
    before = probe.steps
    for _ in range(3):
        step()
    counts[name] = probe.steps - before

get_optimizer_state_dict(model, new())
counts["making the state"] = probe.steps
one, two, three = new(), new(), new()
count("one", lambda: (backward(), one.step()))
count("three", lambda: (backward(), one.step(), two.step(), three.step()))
zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
count("zero", lambda: (backward(), zero.step()))
class Own(torch.optim.Adam):
    def step(self): return super().step()
own = Own(model.parameters())
count("subclass", lambda: (backward(), own.step()))
scaler = torch.amp.GradScaler("cpu")
count("scaler", lambda: (backward(scaler.scale), scaler.step(one), scaler.update()))
compiled = torch.compile(lambda: one.step(), backend="eager")
count("compiled", lambda: (backward(), compiled()))
each = {parameter: new([parameter]) for parameter in model.parameters()}
for parameter in each:
    parameter.register_post_accumulate_grad_hook(lambda parameter: each[parameter].step())
count("in the backward pass", backward)
before = probe.steps
if not (child := os.fork()):
    os._exit(probe.steps)
counts["a fork"] = os.waitpid(child, 0)[1]

torch.save({"model": model.state_dict(), "optimizer": one.state_dict()}, "whole.pt")
torch.save(one.state_dict(), f=open("optimizer.pt", "wb"))
torch.save(1, io.BytesIO())
safetensors.torch.save_file(model.state_dict(), "model.safetensors")
class Held(dcp.FileSystemWriter):
    def finish(self, *args, **kwargs):
        go.wait()
        return super().finish(*args, **kwargs)
go = threading.Event()
saving = dcp.async_save(model.state_dict(), storage_writer=Held("async"))
counts["writers"] = bool(probe.writers)
go.set(), saving.result()
print(json.dumps(counts))
dist.destroy_process_group()
"""
COUNTING = """
import ec2ddp_job, sys, time
for step in range(1, int(sys.argv[1]) + 1):
    ec2ddp_job.step()
    time.sleep(0.002)
print("took", step)
"""


class Node:
    def __init__(self, folder):
        self.paths = Root(str(folder)).run("run")
        os.makedirs(self.paths.work)
        self.probes = Probes(self.paths, self.paths.work, lambda: None)
        open(self.paths.stacks, "w").close()
        self.probes.begin({"unread": [], "fits": {}, "shares": False, "nproc": 1})

    def start(self, source, *args):
        env = {**os.environ, "PYTHONPATH": f"{self.paths.site}:{TRAINERS}"}
        argv = [sys.executable, "-c", source, *map(str, args)]
        return subprocess.Popen(argv, cwd=self.paths.work, env=env, stdout=-1, stderr=-1, text=True)


@pytest.fixture
def node(tmp_path):
    yield (node := Node(tmp_path))
    node.probes.close()


def test_every_way_of_training_counts_one_step_and_writers_are_seen(node):
    output, errors = node.start(WAYS).communicate(timeout=240)
    ways = dict.fromkeys(
        ("one", "three", "zero", "subclass", "scaler", "compiled", "in the backward pass"), 3
    )
    assert json.loads(output or "{}") == {"making the state": 0, **ways, "a fork": 0, "writers": True}, errors
    wrote = {os.path.basename(e.name): e.detail for e in node.probes.take_events() if e.kind == "wrote"}
    assert wrote == {"whole.pt": "whole", "optimizer.pt": "part", "model.safetensors": "", "async": "part"}


def test_a_rank_stands_at_the_bar_and_goes_on_when_it_is_lifted(node):
    job = node.start(COUNTING, 10**6)
    wait_until(lambda: node.probes.ranks().steps)
    node.probes.set_bar(1)
    [step] = wait_until(lambda: [at for at in node.probes.ranks().standing if at])
    node.probes.set_bar(step + 3)
    wait_until(lambda: node.probes.ranks().standing == [step + 3])
    node.probes.set_bar(0)
    wait_until(lambda: node.probes.ranks().steps[0] > step + 10)
    job.kill(), job.communicate()


@pytest.mark.parametrize("lease", [lambda: time.monotonic() + 1, lambda: 1e300, lambda: float("nan")])
def test_no_bar_outlasts_a_runner_that_has_died_or_gone_wrong(node, lease):
    node.probes._renew_leases = lambda: None
    job = node.start(COUNTING, 500)
    [pid] = wait_until(lambda: node.probes.ranks().steps and os.listdir(node.paths.pages))
    shared = page.mapped(f"{node.paths.pages}/{pid}")
    shared[page.LEASE], shared[page.BAR] = lease(), 1
    assert job.communicate(timeout=60)[0] == "took 500\n"


@pytest.mark.parametrize("broken", ["pages", "attempt.json", "events", "stacks", "ec2ddp_probe/hooks.py"])
def test_a_broken_probe_leaves_the_job_as_it_is(node, broken):
    os.unlink(f"{node.paths.site}/{broken}")
    results = [node.start(COUNTING, 3).communicate(timeout=60) for _ in range(2)]
    assert [output for output, _ in results] == ["took 3\n"] * 2
    told = [event.detail for event in node.probes.take_events()] + [errors for _, errors in results if errors]
    assert len(told) == {"events": 0, "pages": 2, "attempt.json": 2}.get(broken, 1), told


def test_step_does_nothing_outside_ec2ddp():
    assert subprocess.check_output([sys.executable, "-c", COUNTING, "2"], cwd=TRAINERS) == b"took 2\n"
