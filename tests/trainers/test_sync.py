"""Exact properties of the exchanges, on real Gloo processes."""

import pytest
import torch
from ec2ddp_sync.link import peers
from trainkit.sync import SyncSettings, averaged, make_sync
from trainkit.world import everyones

from tests.trainers import ranks


class Node:
    """A model in which each node's weights differ, and its Sync, which only averages."""

    def __init__(self, world, **settings):
        self.world, self.model = world, torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        settings = SyncSettings(**{"outer": "none", "compress": "none", **settings})
        self.sync = make_sync(world, self.model, torch.zeros(1, 2, 2, 2), settings)
        self.random = torch.Generator().manual_seed(world.node)

    @torch.no_grad()
    def move(self, by=None):
        """Whole numbers, so that halving is exact."""
        for parameter in self.model.parameters():
            parameter += torch.randint(-99, 99, parameter.shape, generator=self.random) if by is None else by

    @torch.no_grad()
    def scatter(self):
        for parameter in self.model.parameters():
            parameter.zero_()
        self.move()

    def all_weights(self):
        """A row per node. Also checks that the ranks of a node agree."""
        rows = everyones(self.world, torch.cat([p.detach().reshape(-1) for p in self.model.parameters()]))
        assert all(torch.equal(rows[rank], rows[node[0]]) for node in self.world.nodes for rank in node)
        return torch.stack([rows[node[0]] for node in self.world.nodes])


def mixing_preserves_the_mean(world):
    plain = [
        ("two-step", 0.35, 0),
        ("two-step", 0.35, 2),
        ("gossip", 0.5, 1),
        ("gossip", 0.5, 2),
        ("gossip", 1.0, 0),
    ]
    cases = [(*case, "none") for case in plain]
    cases += [
        (method, 1.0, 2, compress) for method in ("two-step", "gossip") for compress in ("bf16", "int8")
    ]
    for method, alpha, delay, compress in cases:
        node = Node(world, method=method, period=2, alpha=alpha, delay=delay, compress=compress)
        for step in range(1, 9):
            node.move()
            before = node.all_weights()
            node.sync.after_step(step)
            torch.testing.assert_close(node.all_weights().mean(0), before.mean(0), rtol=0, atol=1e-4)
        for step in range(9, 41 if compress == "none" else 61):
            node.sync.after_step(step)
        # With compression too, what one message leaves out must come later.
        closer = 20 if compress == "none" else 10_000
        assert node.all_weights().std(0).max() < before.std(0).max() / closer, (method, compress)
        node.sync.drain()


@pytest.mark.parametrize("nodes", [[1, 1], [2, 1, 1], [1] * 4, [1] * 5], ids=len)
def test_mixing_preserves_the_mean(tmp_path, nodes):
    ranks.run(tmp_path, mixing_preserves_the_mean, nodes=nodes)


def four_agree_after_two_rounds(world):
    # Overlapped, a round takes effect a period after it starts.
    for delay, calls in [(0, 2), (40, 3)]:
        node = Node(world, method="gossip", period=40, delay=delay)
        node.scatter()
        mean = node.all_weights().mean(0).expand(4, -1)
        for call in range(1, calls + 1):
            assert not torch.equal(node.all_weights(), mean)
            for step in range(40):
                node.sync.after_step(40 * call + step)
        assert torch.equal(node.all_weights(), mean)
        node.sync.drain()


def test_four_nodes_agree_after_two_gossip_rounds(tmp_path):
    ranks.run(tmp_path, four_agree_after_two_rounds, nodes=[1] * 4)


def progress_kept(world):
    for blend, expected in [("mean", 1), ("published", 0.65)]:
        node = Node(world, method="two-step", period=1, delay=1, alpha=0.35, blend=blend)
        start = node.all_weights()
        for step in range(1, 11):
            node.move(by=1)
            node.sync.after_step(step)
        torch.testing.assert_close(node.all_weights() - start, torch.full_like(start, 10 * expected))
        node.sync.drain()


def test_the_published_blend_gives_up_a_share_of_progress(tmp_path):
    ranks.run(tmp_path, progress_kept, nodes=[1, 1])


def overlaps(world):
    for method in ("two-step", "gossip"):
        node = Node(world, method=method, period=1, delay=1)
        # Rank 1 joins in only once rank 0 has returned: a blocking exchange would time out.
        for turn in range(2):
            if world.rank == turn:
                node.sync.after_step(1)
            assert everyones(world, turn) == [turn, turn]
        node.sync.drain()


def test_an_exchange_runs_in_the_background(tmp_path):
    ranks.run(tmp_path, overlaps, nodes=[1, 1])


def averages_buffers(world):
    model = torch.nn.BatchNorm1d(1)
    own = [1.0, 3.0][world.node]
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.fill_(own)
    state, disagreement = averaged(world, model, parameters_agree=False)
    assert state.pop("num_batches_tracked") == own
    assert {name: float(value) for name, value in state.items()} == dict.fromkeys(state, 2.0)
    assert disagreement == pytest.approx(0.5)
    assert model.running_mean == own


def test_the_average_weighs_nodes_equally_and_includes_batchnorm(tmp_path):
    ranks.run(tmp_path, averages_buffers, nodes=[2, 1])


@pytest.mark.parametrize("nodes", range(2, 34))
def test_every_round_pairs_all_nodes_and_a_cycle_connects_them(nodes):
    heard = [{node} for node in range(nodes)]
    for exchange in range((nodes - 1).bit_length()):
        plan = [peers(node, nodes, exchange) for node in range(nodes)]
        assert all(to != node and plan[to][1] == node for node, (to, _) in enumerate(plan))
        heard = [heard[node] | heard[source] for node, (_, source) in enumerate(plan)]
    assert all(len(senders) == nodes for senders in heard)
