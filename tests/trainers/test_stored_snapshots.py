"""A trainer goes on from each release's snapshot as that release did."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.released.releases import FIRST, RELEASES, SECOND, STORED
from tests.trainers import ranks

TINY_RESNET = str(Path(__file__).with_name("tiny_resnet.py"))


def place(snapshot, root):
    (root / "node0").mkdir()
    shutil.copy(snapshot, root / "node0/snapshot.pt")


@pytest.mark.parametrize(("release", "version"), [(FIRST, 1), (SECOND, 2)])
def test_the_weights_and_the_momentum_are_taken_over(tmp_path, release, version):
    assert torch.load(STORED / release / "snapshot.pt")["format"] == version
    place(STORED / release / "snapshot.pt", tmp_path)
    output = ranks.run(tmp_path, "multigpu_torchrun.py", 3, 1).output()
    [(epoch, step, loss)] = re.findall(r"epoch (\d)/3  step (\d+)  loss (\S+)", output)
    assert (epoch, step, float(loss)) == ("3", "192", pytest.approx(0.060743, abs=2e-5))


@pytest.mark.parametrize("release", RELEASES)
def test_gossip_goes_on_from_each_rank_s_own_state(tmp_path, release):
    """The snapshot is from step 4, with an exchange in flight. The release went on to gossip-model.pt."""
    place(STORED / release / "gossip-snapshot.pt", tmp_path)
    flags = ("--small", "--data", "synthetic", "--batch-size", 8, "--max-steps", 18, "--save-every", 4)
    job = ranks.run(tmp_path, TINY_RESNET, *flags, "--sync", "gossip", "--period", 3, nodes=[1, 1, 1])
    assert re.search(r"Resuming .* step 4\b", job.output())
    # Another processor than the one that made the sample may round differently.
    ended, expected = (
        ranks.weights(p) for p in (job.folder / "model.pt", STORED / release / "gossip-model.pt")
    )
    torch.testing.assert_close(ended, expected, rtol=1e-4, atol=1e-5)
