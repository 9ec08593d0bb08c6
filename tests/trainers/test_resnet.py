import re

import pytest
import torch
from trainkit.loop import choose_precision, training_requests
from trainkit.models import SHAPES, ResNet
from trainkit.options import Recipe
from trainkit.world import World, free_port

from tests.trainers import ranks
from tests.trainers.ranks import assert_identical, metrics, weights

SMALL = ("resnet.py", "--small", "--data", "synthetic", "--batch-size", 8)
MODEL_BYTES = 4 * 35_354


def final(job):
    return weights(job.folder / "model.pt")


def parameters(job):
    return {name: tensor for name, tensor in final(job).items() if name.endswith(("weight", "bias"))}


def test_models_have_the_usual_sizes():
    with torch.device("meta"):
        models = {name: ResNet(shape, 10) for name, shape in SHAPES.items()}
    sizes = {name: sum(p.numel() for p in model.parameters()) for name, model in models.items()}
    assert sizes == {"small": MODEL_BYTES / 4, "resnet18": 11_173_962, "resnet50": 23_520_842}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_process_learns(tmp_path, precision):
    args = (*SMALL, "--batch-size", 16, "--max-steps", 60, "--log-every", 20, "--precision", precision)
    rows = metrics(ranks.run(tmp_path, *args).folder)
    assert rows[-1]["loss"] < rows[0]["loss"] * 0.7
    assert rows[-1]["accuracy"] > 0.7
    assert rows[-1]["samples_per_second"] > 0
    assert (rows[-1]["step"], rows[-1]["bytes_sent"], rows[-1]["disagreement"]) == (60, 0, 0)


def test_blocking_gossip_every_step_equals_ddp_at_two_nodes(tmp_path):
    # In float32, some processors' rounding tips a ReLU the other way, and the two runs part for good.
    (script := tmp_path / "in_float64.py").write_text(
        "import runpy, torch\ntorch.set_default_dtype(torch.float64)\n"
        f"runpy.run_path({str(ranks.TRAINERS / SMALL[0])!r}, run_name='__main__')\n"
    )

    def train(name, *flags):
        return ranks.run(tmp_path / name, str(script), *SMALL[1:], "--max-steps", 5, *flags, nodes=[1, 1])

    ddp = parameters(train("ddp"))
    gossip = parameters(
        train("gossip", "--sync", "gossip", "--period", 1, "--delay", 0, "--compress", "none")
    )
    torch.testing.assert_close(gossip, ddp, rtol=0, atol=1e-10)
    warming = parameters(train("warming", "--sync", "two-step", "--sync-warmup", 5, "--compress", "none"))
    torch.testing.assert_close(warming, ddp, rtol=0, atol=1e-10)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(parameters(train("none", "--sync", "none")), ddp, rtol=0, atol=1e-3)


def test_accumulation_equals_more_processes(tmp_path):
    two = ranks.run(tmp_path / "two", *SMALL, "--max-steps", 3, nodes=[2])
    one = ranks.run(tmp_path / "one", *SMALL, "--max-steps", 3, "--accumulation", 2)
    torch.testing.assert_close(parameters(one), parameters(two), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "nodes", "models_sent"),
    [
        ("--sync ddp --accumulation 2", [2, 1], 18 * 4 / 3),
        ("--hook fp16", [1, 1], 18 / 2),
        ("--hook powersgd --powersgd-start 2", [1, 1, 1], None),
        ("--sync two-step --period 3 --delay 3", [2, 2], 6 * 260 / 1024),
        ("--sync two-step --period 3 --blend published", [1, 1], 6),
        ("--sync gossip --period 3 --delay 2 --compress none", [1, 2, 1], 6),
        ("--sync gossip --period 3 --compress int8", [1, 1, 1], 6 * 260 / 1024),
        ("--sync two-step --period 3 --compress bf16", [1, 1], 6 / 2),
        ("--sync gossip --period 3 --sync-warmup 6 --compress none", [1, 1, 1], 6 * 2 + 4),
        ("--sync post-local --period 3", [1, 1], 6),
    ],
)
@pytest.mark.soak
def test_killed_and_restarted_equals_uninterrupted(tmp_path, flags, nodes, models_sent):
    args = (*SMALL, "--max-steps", 18, *flags.split())
    whole = ranks.run(tmp_path / "whole", *args, nodes=nodes)
    # Only this run evaluates and saves midway, with an exchange in flight: neither may change its course.
    args += ("--save-every", 4, "--eval-every", 13)
    ranks.kill_after_first_snapshot(ranks.start(tmp_path / "cut", *args, nodes=nodes))
    resumed = ranks.run(tmp_path / "cut", *args, nodes=nodes)

    assert re.search(r"^Resuming .* step (4|8|12|16)$", resumed.output(), re.MULTILINE)
    assert_identical(final(resumed), final(whole))
    last = metrics(resumed.folder)[-1]
    assert last["val_samples"] == 250
    assert last["bytes_sent"] == metrics(whole.folder)[-1]["bytes_sent"]
    if models_sent:
        assert last["bytes_sent"] == pytest.approx(models_sent * MODEL_BYTES, abs=1)
    else:
        assert 2 * 4 / 3 < last["bytes_sent"] / MODEL_BYTES < 6
    assert (last["disagreement"] > 0) == ("two-step" in flags or "gossip" in flags)


def test_a_measured_period_is_in_the_snapshot_and_a_resume_keeps_to_it(tmp_path):
    args = (*SMALL, "--max-steps", 60, "--save-every", 12, "--sync", "gossip")
    job = ranks.start(tmp_path / "whole", *args, nodes=[1, 1])
    midway = ranks.first_snapshot(job)
    assert re.search(r"^Steps between exchanges: \d+$", job.wait().output(), re.MULTILINE)
    (tmp_path / "cut/node0").mkdir(parents=True)
    (tmp_path / "cut/node0/snapshot.pt").write_bytes(midway)
    resumed = ranks.run(tmp_path / "cut", *args, nodes=[1, 1])
    assert "Steps between" not in resumed.output() and "after step 60" not in resumed.output()
    assert_identical(final(resumed), final(job))


def test_a_run_that_is_shorter_than_its_period_says_so(tmp_path):
    shown = ranks.run(tmp_path, *SMALL, "--max-steps", 2, "--sync", "gossip", nodes=[1, 1]).output()
    assert "warning: the run ends after 2 steps" in shown


def test_a_finished_run_is_evaluated_again_and_other_settings_are_refused(tmp_path):
    first = final(ranks.run(tmp_path, *SMALL, "--max-steps", 2))
    (tmp_path / "node0/model.pt").unlink()
    again = ranks.run(tmp_path, *SMALL, "--max-steps", 2)
    assert "Nothing left to train" in again.output()
    assert_identical(final(again), first)
    assert "lr 0.1, but this run has 0.2" in ranks.start(tmp_path, *SMALL, "--lr", 0.2).error()
    assert "processes per node [1]" in ranks.start(tmp_path, *SMALL, nodes=[2]).error()


def test_reads_the_variables_of_mpirun_and_the_flag_of_launch(tmp_path):
    shared = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "MASTER_PORT": str(free_port())}
    processes = [
        (
            0,
            {**shared, "OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank},
            [f"--local-rank={rank}", *SMALL[1:], "--max-steps", 1],
        )
        for rank in "01"
    ]
    assert "rank 1 of 2 on cpu, node 0" in ranks.start_each(tmp_path, "resnet.py", processes).wait().output(1)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--sync gossip --hook fp16", 2, "--hook needs --sync ddp"),
        ("--period 10", 2, "--period needs --sync two-step"),
        ("--sync gossip --alpha nan", 2, "a number from 0 to 1"),
        ("--sync gossip --period 5 --delay 6", 2, "at most the period"),
        ("--sync gossip --outer-momentum 1", 2, "outer-momentum is at least 0, and below 1"),
        ("--outer none", 2, "--outer needs --sync two-step"),
        ("--sync post-local --period auto", 2, "--period auto needs"),
        ("--sync two-step --blend published --compress int8", 2, "Drop --compress"),
        ("--batch-size 4096", 1, "Lower --batch-size"),
        ("--precision fp16", 1, "needs a GPU"),
        ("--lr 1e30 --max-steps 4", 1, "diverged"),
    ],
)
def test_bad_flags_are_explained(tmp_path, flags, status, message):
    assert message in ranks.start(tmp_path, *SMALL, *flags.split()).error(status=status)
    assert not (tmp_path / "node0/snapshot.pt").exists()


@pytest.mark.parametrize(
    ("generation", "hook", "expected"),
    [(5, "none", "fp32"), (7, "none", "fp16"), (7, "powersgd", "fp32"), (8, "powersgd", "bf16")],
)
def test_precision_follows_the_gpu(monkeypatch, generation, hook, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    assert choose_precision("auto", torch.device("cuda"), hook) == expected


def test_no_augment_asks_for_plain_images():
    for augment in (True, False):
        recipe = Recipe(epochs=1, batch_size=4, lr=0, weight_decay=0, augment=augment)
        assert (next(training_requests(World(), recipe, 8, range(1))).random is not None) == augment


def test_an_epoch_uses_each_image_once_and_the_next_reshuffles():
    recipe = Recipe(epochs=2, batch_size=4, lr=0, weight_decay=0, accumulation=2)

    def order(steps):
        worlds = [World(rank, nodes=((0, 1), (2,))) for rank in range(3)]
        return [
            i for w in worlds for r in training_requests(w, recipe, 100, steps) for i in r.indices.tolist()
        ]

    first, second = order(range(4)), order(range(4, 8))
    assert len(first) == len(set(first)) == len(set(second)) == 96
    assert first != second
    assert sorted(order(range(2, 6))) == sorted(order(range(2, 4)) + order(range(4, 6)))
