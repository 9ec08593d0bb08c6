"""`Averaged` in a loop of the user's own."""

import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from ec2ddp_sync import Averaged
from ec2ddp_sync.compression import BLOCK, decode, encode
from trainkit.world import everyones, free_port

from ec2ddp.model.checks import advise
from tests.trainers import ranks


class Loop:
    """AdamW, accumulation, mixed precision, a frozen layer and a step that one node skips."""

    def __init__(self, world, **options):
        torch.manual_seed(world.rank)
        layers = torch.nn.Linear(4, 8).requires_grad_(False), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        self.world, self.model = world, Averaged(torch.nn.Sequential(*layers), **{"warmup": 2, **options})
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.02)

    def loss(self, seed):
        inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(seed))
        with torch.autocast("cpu"):
            return (self.model(inputs).float() - inputs[:, :1]).square().mean()

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            with self.model.no_sync():
                self.loss(100 * step + self.world.rank).backward()
            self.loss(100 * step + 50 + self.world.rank).backward()
            if (step, self.world.node) != (3, 1):
                self.optimizer.step()
            self.model.exchange()

    def state(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def load(self, state):
        self.model.load_state_dict(state[0]), self.optimizer.load_state_dict(state[1])
        return self

    def result(self):
        self.model.average()
        weights = everyones(self.world, self.model.module.state_dict())
        ranks.assert_identical(weights[0], weights[-1])
        return weights[0]


def trains_and_resumes(world, method):
    whole = Loop(world, method=method)
    first_loss = whole.loss(0).item()
    whole.train(range(15))
    assert len(set(everyones(world, whole.model.period))) == 1 and whole.model.period
    state = whole.state()
    whole.train(range(15, 40))
    resumed = Loop(world, method=method).load(copy.deepcopy(state))
    resumed.train(range(15, 40))
    ranks.assert_identical(resumed.result(), whole.result())
    assert whole.loss(0).item() < first_loss / 2

    # Most scripts save rank 0's state alone.
    from_one = Loop(world, method=method).load(everyones(world, state)[0])
    from_one.train(range(15, 40))
    from_one.result()
    assert from_one.loss(0).item() < first_loss / 2

    # Its options may also be others. With no outer momentum, nodes that stop training come to agree.
    from_one = Loop(world, method=method, period=2, outer="none").load(everyones(world, state)[0])
    from_one.train(range(15, 40))
    for _ in range(60):
        from_one.model.exchange()
    apart = everyones(world, from_one.model.module[2].weight.detach())
    torch.testing.assert_close(apart[0], apart[-1], rtol=0, atol=1e-5)
    from_one.result()


@pytest.mark.parametrize(("method", "nodes"), [("gossip", [2, 1, 1]), ("two-step", [1, 1, 1])])
def test_a_loop_trains_and_resumes_from_its_own_state_or_from_rank_0_s(tmp_path, method, nodes):
    ranks.run(tmp_path, trains_and_resumes, method, nodes=nodes)


def goes_on_from_the_sample(world):
    """It was saved after three steps, each of which adds the rank to the bias, with an exchange in flight."""
    model = Averaged(torch.nn.Linear(2, 1), warmup=0)
    model.load_state_dict(torch.load(Path(__file__).parents[1] / "stored/c86483a/averaged.pt")[world.rank])
    before = model.module.bias.item()
    model.exchange()
    assert (model.period, model.module.bias.item() - before) == (2, pytest.approx([1, -1][world.rank]))

    # As it would be before its period was measured.
    state = torch.load(Path(__file__).parents[1] / "stored/c86483a/averaged.pt")[world.rank]
    state["_extra_state"]["period"] = None
    early = Averaged(torch.nn.Linear(2, 1))
    early.load_state_dict(state)
    for _ in range(12):
        early.exchange()
    assert (early.settings.method, early.settings.outer) == ("gossip", "none") and early.period


def test_the_stored_state_resumes(tmp_path):
    ranks.run(tmp_path, goes_on_from_the_sample, nodes=[1, 1])


LEAVES_EARLY = """
import time, torch
from ec2ddp_sync import Averaged
torch.distributed.init_process_group("gloo")
model = Averaged(torch.nn.Linear(2, 1), period=1, warmup=0)
is_late = torch.distributed.get_rank()
time.sleep(3 * is_late)
model.exchange()
if is_late:
    model.wait()
"""


def test_a_script_may_end_with_an_exchange_in_flight():
    """In processes of their own, because a forked rank runs no exit handlers."""
    env = os.environ | ranks.SEALED | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"WORLD_SIZE": "2", "PYTHONPATH": str(ranks.TRAINERS)}
    both = [subprocess.Popen([sys.executable, "-c", LEAVES_EARLY], env=env | {"RANK": rank}) for rank in "01"]
    assert [process.wait(ranks.DEADLINE_S) for process in both] == [0, 0]


def warns(world):
    loop = Loop(world, period=50, warmup=0)
    loop.train(range(12))
    with pytest.warns(UserWarning, match="exchanged nothing in 12 steps"):
        loop.model.average()


def test_a_loop_that_is_shorter_than_its_period_is_told(tmp_path):
    ranks.run(tmp_path, warns, nodes=[1, 1])


def test_alone_it_changes_nothing_and_wrong_settings_are_named():
    model = Averaged(layer := torch.nn.Linear(2, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.exchange(), model.average(), model.load_state_dict(model.state_dict())
    assert torch.equal(model(torch.ones(2)), layer(torch.ones(2)))
    for options in (
        {"method": "ring"},
        {"period": 0},
        {"delay": 1},
        {"compress": "zip"},
        {"compress": "int8", "blend": "published"},
        {"outer": "adam"},
        {"outer_lr": float("nan")},
        {"outer_momentum": 1},
        {"outer_lr": 0.5, "outer": "none"},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            Averaged(layer, **options)


@pytest.mark.parametrize("compress", ["bf16", "int8"])
def test_compression_is_close_at_any_scale_and_keeps_zeros(compress):
    random = torch.Generator().manual_seed(0)
    blocks = torch.randn(3, 4, BLOCK, generator=random) * torch.tensor([0, 1e-20, 1, 1e20]).view(4, 1)
    back = decode(encode(blocks.view(3, -1), compress), compress).view_as(blocks)
    assert ((back - blocks).abs() <= blocks.abs().amax(2, keepdim=True) / 250).all()


@pytest.mark.parametrize(("gbit", "advice"), [(25, "Keep DDP"), (0.6, "fp16"), (0.2, "gossip")])
def test_doctor_s_advice_follows_the_link(gbit, advice):
    check = advise(44.7, 485, gbit, 2)
    assert advice in f"{check.detail} {check.fix}"
