"""singlegpu.py, multigpu.py, multigpu_torchrun.py and multinode.py."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from trainkit.errors import TrainingError
from trainkit.replicas import replicate, syncing
from trainkit.world import free_port, group_by_node

from ec2ddp.bundled import TRAINERS
from tests.trainers import ranks
from tests.trainers.ranks import assert_identical, metrics, weights

MULTINODE = str(TRAINERS / "multinode.py")


def final(job):
    return weights(job.folder / "snapshot.pt")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """One process, three epochs, a global batch of 96."""
    return ranks.run(tmp_path_factory.mktemp("alone"), "singlegpu.py", 3, 2, "--batch-size", 96)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("pair")
    return ranks.run(root, "multigpu_torchrun.py", 3, 2, "--batch-size", 48, nodes=[1, 1])


def test_loss_falls_and_is_recorded(alone):
    printed = [float(loss) for loss in re.findall(r"loss (\S+)", alone.output())]
    rows = metrics(alone.folder)
    assert [row["loss"] for row in rows] == pytest.approx(printed, abs=1e-6)
    assert [row["step"] for row in rows] == [21, 42, 63]
    assert printed[-1] < printed[0] / 4
    assert re.findall(r"Saved snapshot.pt after epoch (\d)", alone.output()) == ["2", "3"]


def test_two_ranks_end_with_the_weights_of_one(alone, pair):
    torch.testing.assert_close(final(pair), final(alone))
    assert metrics(pair.folder)[-1]["loss"] == pytest.approx(metrics(alone.folder)[-1]["loss"], rel=1e-4)
    assert not list((pair.folder.parent / "node1").iterdir())


def test_multigpu_spawns_two_processes_on_a_cpu(tmp_path, pair):
    job = ranks.start_each(tmp_path, "multigpu.py", [(0, {}, [3, 2, "--batch-size", 48])]).wait()
    assert "rank 1 of 2" in job.output()
    assert_identical(final(job), final(pair))


@pytest.mark.soak
def test_killed_and_restarted_equals_uninterrupted(tmp_path):
    job = ("multigpu_torchrun.py", 8, 1, "--batch-size", 64)
    whole = ranks.run(tmp_path / "whole", *job, nodes=[2, 1])
    ranks.kill_after_first_snapshot(ranks.start(tmp_path / "cut", *job, nodes=[2, 1]))
    resumed = ranks.run(tmp_path / "cut", *job, nodes=[2, 1])
    assert re.search(r"^Resuming .* epoch [1-7]$", resumed.output(), re.MULTILINE)
    assert_identical(final(resumed), final(whole))
    assert "Nothing left to train" in ranks.run(tmp_path / "cut", *job).output()


@pytest.mark.parametrize("launcher", ["torch.distributed.run", "torch.distributed.launch", "mpirun"])
@pytest.mark.soak
def test_multinode_under_real_launchers(tmp_path, pair, launcher):
    port = str(free_port())
    if launcher == "mpirun":
        if not shutil.which("mpirun"):
            pytest.skip("Open MPI is not installed")
        command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2", sys.executable]
    else:
        command = [sys.executable, "-m", launcher, "--nproc_per_node", "2"]
        command += ["--master_addr", "127.0.0.1", "--master_port", port]
    command += [MULTINODE, "3", "2", "--is_distributed", "--backend", "gloo", "--per_gpu_batch_size", "48"]
    env = {**os.environ, **ranks.SEALED, "MASTER_PORT": port}
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=ranks.DEADLINE_S)
    assert_identical(weights(tmp_path / "snapshot.pt"), final(pair))


def test_multinode_with_flags_per_process(tmp_path, pair):
    shared = [3, 2, "--per_gpu_batch_size", 48, "--world_size", 2]
    shared += ["--master_node", "127.0.0.1", "--master_port", free_port()]
    processes = [
        (0, {}, [*shared, "--local_rank", 0, "--global_rank", 0]),
        (1, {}, [*shared, "--local-rank=0", "--global_rank", 1]),
    ]
    assert_identical(final(ranks.start_each(tmp_path, "multinode.py", processes).wait()), final(pair))


def test_multinode_with_flags_per_node_and_accumulation(tmp_path, alone):
    shared = [3, 2, "--per_gpu_batch_size", 16, "--gradient_accumulation", 2, "--world_size", 3]
    shared += ["--master_node", "127.0.0.1", "--master_port", free_port()]
    nodes = [(0, {}, [*shared, "--global_rank", 0]), (1, {}, [*shared, "--nprocs", 2, "--start_rank", 1])]
    job = ranks.start_each(tmp_path, "multinode.py", nodes).wait()
    assert "rank 2 of 3 on cpu, node 1" in job.output(1)
    torch.testing.assert_close(final(job), final(alone))


def accumulate(world):
    model = torch.nn.Linear(1, 1, bias=False)
    own = torch.full((1, 1), world.rank + 1.0)
    replica = replicate(model, own)
    with syncing(replica, now=False):
        replica(own).backward()
    assert model.weight.grad == own
    with syncing(replica, now=True):
        replica(own).backward()
    assert model.weight.grad == 3


def test_accumulated_passes_do_not_sync(tmp_path):
    ranks.run(tmp_path, accumulate, nodes=[2])


@pytest.mark.parametrize(
    ("args", "env", "status", "message"),
    [
        (["0"], {}, 2, "expected a whole number of 1 or more"),
        (["--start_rank", 2], {}, 2, "needs --nprocs"),
        (["--is_distributed"], {}, 1, "no ranks"),
        (["--backend", "nccl"], {}, 1, "NCCL needs a GPU"),
        (["--world_size", 2], {}, 1, "needs --global_rank"),
        (["--world_size", 2, "--global_rank", 2], {}, 1, "outside a world of 2"),
        (["--world_size", 2, "--global_rank", 1], {}, 1, "MASTER_ADDR is not set"),
        (["--world_size", 3, "--nprocs", 2, "--start_rank", 2], {}, 1, "exceed --world_size 3"),
        ([], {"WORLD_SIZE": "2"}, 1, "Only one of RANK and WORLD_SIZE"),
        ([], {"RANK": "one"}, 1, "RANK is 'one'"),
    ],
)
def test_bad_ranks_are_explained(tmp_path, args, env, status, message):
    assert message in ranks.start_each(tmp_path, "multinode.py", [(0, env, args)]).error(status=status)


def test_nodes_come_from_local_ranks():
    assert group_by_node([0, 1, 2, 0, 0, 1]) == ((0, 1, 2), (3,), (4, 5))
    with pytest.raises(TrainingError, match="--map-by slot"):
        group_by_node([0, 0, 1, 1])


def test_a_free_port_is_offered_to_nobody_else():
    ports = [free_port() for _ in range(600)]  # Were they let go, about a dozen would come twice.
    assert len(set(ports)) == len(ports)
