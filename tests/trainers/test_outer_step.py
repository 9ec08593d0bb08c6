"""The outer optimizer and the fragments, on real Gloo processes."""

import copy
import random
import time
from unittest import mock

import pytest
import torch
from ec2ddp_sync import Averaged, pacing
from ec2ddp_sync.fragments import cut, trained_pieces
from ec2ddp_sync.link import Link
from ec2ddp_sync.outer import orthogonalized
from torch import nn
from torch.nn.utils import parameters_to_vector
from trainkit.world import everyones

from tests.benchmarks.sync_simulation import Simulated
from tests.trainers import ranks


def network():
    """Large enough for three fragments, with a table that no single one can hold."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(1200, 128), nn.Linear(128, 300), nn.Linear(300, 40))


@torch.no_grad()
def train(module, node, step):
    generator = torch.Generator().manual_seed(100 * step + node)
    for parameter in module.parameters():
        parameter += torch.randn(parameter.shape, generator=generator) / 10 - parameter / 50


def run(model, world, steps):
    for step in steps:
        train(model.module, world.node, step)
        model.exchange()
    model.wait()
    return weights(model)


def weights(module):
    return parameters_to_vector(module.parameters()).detach()


def is_diloco(world):
    model = Averaged(
        network(),
        period=4,
        delay=0,
        outer="nesterov",
        outer_lr=0.7,
        outer_momentum=0.9,
        compress="none",
        warmup=1,
    )
    shared = nn.Parameter(run(model, world, range(1)))
    outer, replica = torch.optim.SGD([shared], 0.7, 0.9, nesterov=True), network()
    for first in (1, 5, 9):
        nn.utils.vector_to_parameters(shared.detach().clone(), replica.parameters())
        for step in range(first, first + 4):
            train(replica, world.node, step)
        shared.grad = shared.detach() - torch.stack(everyones(world, weights(replica))).mean(0)
        outer.step()
        torch.testing.assert_close(run(model, world, range(first, first + 4)), shared.detach())


def test_steps_that_each_node_takes_by_itself_add_up_to_diloco(tmp_path):
    ranks.run(tmp_path, is_diloco, nodes=[1, 1, 1])


def equals_the_simulation(world, method):
    for period, delay, fragments in [(7, 2, 3), (4, 4, 1)]:
        options = {"method": method, "period": period, "delay": delay}
        replicas = [network() for _ in world.nodes]
        simulated = Simulated(replicas, **options)
        for step in range(17):
            for node, replica in enumerate(replicas):
                train(replica, node, step)
            simulated.exchange()
        for compress, tolerance in [("none", 1e-4), ("int8", 0.05)]:
            model = Averaged(network(), **options, compress=compress)
            assert model.schedule == (period, fragments, delay)
            ended = run(model, world, range(17))
            torch.testing.assert_close(ended, weights(replicas[world.node]), rtol=0, atol=tolerance)


@pytest.mark.parametrize("method", ["two-step", "gossip"])
def test_every_rank_does_what_the_simulation_does(tmp_path, method):
    ranks.run(tmp_path, equals_the_simulation, method, nodes=[2, 1, 1])


def resumes_anywhere(world):
    for method in ("two-step", "gossip"):
        whole, states = Averaged(network(), method, 7, delay=2), []
        for step in range(22):
            run(whole, world, [step])
            if step == 10:
                whole.average()
            states.append(copy.deepcopy(whole.state_dict()))
        for step in range(10, 18):
            resumed = Averaged(network())  # The options come from the state.
            resumed.load_state_dict(states[step])
            assert torch.equal(run(resumed, world, range(step + 1, 22)), weights(whole)), (method, step)


def test_a_run_resumes_exactly_from_every_step_of_a_period(tmp_path):
    ranks.run(tmp_path, resumes_anywhere, nodes=[1, 1, 1])


@torch.inference_mode()
def evaluate(model, call):
    if call == "evaluate":
        model(torch.zeros(1, dtype=torch.long))


def loads_weights(world):
    loaded = {name: tensor + 5 for name, tensor in network().state_dict().items()}
    for steps_before, call in [
        (0, "module"),
        (3, "model"),
        (3, "compiled"),
        (3, "average"),
        (3, "evaluate"),
        (3, "reload"),
    ]:
        model = Averaged(network(), period=2)
        calls = {"module": model.module, "model": model, "compiled": torch.compile(model, backend="eager")}
        for step in range(steps_before + 6):
            if step == steps_before:
                evaluate(model, call)
                if call == "reload":
                    model.load_state_dict(model.state_dict())
                model.module.load_state_dict(loaded)
                evaluate(model, call)
                if call == "average":
                    model.average()
            calls.get(call, model)(torch.zeros(1, dtype=torch.long))
            model.exchange()
        model.wait()
        torch.testing.assert_close(model.module.state_dict(), loaded)


def test_weights_that_a_script_loads_are_not_taken_for_progress(tmp_path):
    ranks.run(tmp_path, loads_weights, nodes=[1, 1])


def is_undisturbed(world):
    def trained(wrap=lambda model: model, after_step=lambda model: None):
        model = Averaged(network(), period=3)
        called, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.05)
        for step in range(10):
            optimizer.zero_grad()
            called(torch.tensor([step, 50 + world.rank])).square().mean().backward()
            optimizer.step()
            model.exchange()
            after_step(model)
        model.wait()
        return model.module[1].weight.detach()

    plain = trained()
    torch.testing.assert_close(trained(lambda model: torch.compile(model, backend="aot_eager")), plain)
    # Only the bias loses its outer step, which changes the weights little.
    clamped = trained(after_step=lambda model: model.module[2].bias.detach().clamp_(-9, 9))
    all_clamped = trained(after_step=lambda model: [one.detach().clamp_(-9, 9) for one in model.parameters()])
    assert (clamped - plain).norm() < (all_clamped - plain).norm() / 5


def test_compiling_or_clamping_one_parameter_leaves_the_outer_step_on(tmp_path):
    ranks.run(tmp_path, is_undisturbed, nodes=[1, 1])


def loads_in_place(world, folder):
    from torch.distributed import checkpoint

    saved, fresh = Averaged(network(), period=2), Averaged(network())
    run(saved, world, range(5))
    saved.average()
    checkpoint.save(saved.state_dict(), checkpoint_id=folder)
    checkpoint.load(state := fresh.state_dict(), checkpoint_id=folder)
    fresh.load_state_dict(state)
    fresh.exchange()
    assert (fresh.steps, fresh.schedule) == (6, saved.schedule) and torch.equal(
        weights(fresh), weights(saved)
    )


def test_a_distributed_checkpoint_loads_into_a_model_with_other_fragments(tmp_path):
    ranks.run(tmp_path, loads_in_place, tmp_path / "saved", nodes=[1, 1])


def meets_a_slow_link(world):
    """Only the clock is made up: it counts a step as 1 s, and each message as `latency` seconds."""
    start, now = Link.start, [0]
    for period, latency, expected in [(12, 1, (12, 3, 3)), (12, 8, (12, 1, 10)), (None, 16, (20, 1, 20))]:

        def slowly(*args, latency=latency):
            now[0] += latency
            return start(*args)

        with (
            mock.patch.object(Link, "start", slowly),
            mock.patch.object(time, "perf_counter", lambda: now[0]),
        ):
            model = Averaged(network(), period=period)
            for step in range(pacing.MEASURED_STEPS):
                now[0] += 1
                run(model, world, [step])
        assert model.schedule == expected
        state, ended = copy.deepcopy(model.state_dict()), run(model, world, range(10, 55))
        resumed = Averaged(network(), period=period)
        resumed.load_state_dict(state)
        assert torch.equal(run(resumed, world, range(10, 55)), ended)


def test_a_link_with_a_long_latency_gets_the_whole_model_at_once_and_a_longer_delay(tmp_path):
    ranks.run(tmp_path, meets_a_slow_link, nodes=[1, 1])


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (1, 9)])
def test_orthogonalizing_evens_out_the_singular_values_and_keeps_the_norm(shape, scale):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    matrix = left * torch.logspace(0, -2, min(shape)) @ right * scale
    values = (left.T @ orthogonalized(matrix) @ right.T).diagonal() / scale
    assert 0 < values.max() < 2 * values.min()
    torch.testing.assert_close(values.norm(), matrix.norm() / scale, rtol=1e-4, atol=0)
    assert not orthogonalized(0 * matrix).any()


def test_only_the_weights_of_layers_are_matrices():
    module = nn.ModuleDict({"words": nn.Embedding(5, 4), "tied": nn.Linear(4, 5), "cell": nn.GRUCell(4, 4)})
    module.tied.weight, module.places = module.words.weight, nn.Parameter(torch.zeros(3, 4))
    pairs = zip(module.named_parameters(), trained_pieces(module), strict=True)
    assert [name for (name, _), piece in pairs if piece.is_matrix] == ["cell.weight_ih", "cell.weight_hh"]


@pytest.mark.parametrize("seed", range(30))
def test_fragments_hold_each_number_once_whatever_the_layouts(seed):
    choose = random.Random(seed)
    shapes = [[choose.randint(1, 9) for _ in range(choose.choice([0, 1, 2, 4]))] for _ in range(8)]
    tensors = [torch.randn(shape).permute(choose.sample(range(len(shape)), len(shape))) for shape in shapes]
    module, count = nn.ParameterList(tensor.clone() for tensor in tensors), choose.randint(1, 12)
    fragments = cut(trained_pieces(module), count)
    for fragment in fragments:
        fragment.write(fragment.read() + 1)
    assert len(fragments) <= count
    torch.testing.assert_close([one.detach() for one in module], [tensor + 1 for tensor in tensors])


def test_a_large_table_is_shared_out_over_the_fragments():
    with torch.device("meta"):
        module = nn.Sequential(nn.Embedding(50_000, 768), *(nn.Linear(768, 3072) for _ in range(36)))
    lengths = [fragment.length for fragment in cut(trained_pieces(module), 10)]
    assert len(lengths) == 10 and max(lengths) < pacing.MARGIN * sum(lengths) / 10
