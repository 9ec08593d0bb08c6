import os
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from trainkit import pretrained
from trainkit.errors import TrainingError
from trainkit.models import SHAPES, ResNet

from tests.trainers import ranks
from tests.trainers.leaves import TEST_LABELS, write_leaves
from tests.trainers.ranks import assert_identical, metrics, weights

QUICK = ("cassava.py", "--model", "small", "--image-size", 32, "--batch-size", 8, "--weights", "none")
KAGGLE = """#!/bin/sh
echo "$@" >> "$0.calls"
[ "$KAGGLE_API_TOKEN" = right ] || { echo "401 Unauthorized"; exit 1; }
cp "$0.zip" "$6/$4.zip"
"""


@pytest.fixture
def leaves(tmp_path):
    return write_leaves(tmp_path / "leaves")


def test_two_nodes_learn_count_each_image_once_and_resume(tmp_path, leaves):
    (leaves / "test_images/.DS_Store").write_text("not an image")
    args = (*QUICK, "--data-dir", leaves, "--epochs", 12, "--lr", 0.1, "--save-every", 10, "--eval-every", 99)
    whole = ranks.run(tmp_path / "whole", *args, nodes=[1, 1])
    assert metrics(whole.folder)[-1]["val_samples"] == 15  # odd, so padded shares would show
    assert metrics(whole.folder)[-1]["accuracy"] == 1
    expected = ["image_id,label", *(f"{name},{label}" for name, label in TEST_LABELS.items())]
    assert (whole.folder / "submission.csv").read_text().splitlines() == expected

    ranks.kill_after_first_snapshot(ranks.start(tmp_path / "cut", *args, nodes=[1, 1]))
    resumed = ranks.run(tmp_path / "cut", *args, nodes=[1, 1])
    assert "Resuming" in resumed.output() and "Nothing left" not in resumed.output()
    assert_identical(weights(resumed.folder / "model.pt"), weights(whole.folder / "model.pt"))


def test_val_csv_may_hold_fewer_images_than_there_are_ranks(tmp_path, leaves):
    (leaves / "val.csv").write_text("image_id,label\n1000.jpg,0\n")
    shutil.rmtree(leaves / "test_images")
    job = ranks.run(tmp_path, *QUICK, "--data-dir", leaves, "--max-steps", 1, nodes=[2])
    assert "64 training, 1 validation" in job.output() and "No submission.csv" in job.output()
    assert metrics(job.folder)[-1]["val_samples"] == 1


@pytest.mark.parametrize("fault", ["missing", "cut short", "other labels"])
def test_a_fault_on_one_node_is_named_by_all(tmp_path, fault):
    write_leaves(tmp_path / "node0/data")
    image = write_leaves(tmp_path / "node1/data") / "train_images/1007.jpg"
    if fault == "missing":
        image.unlink()
    elif fault == "cut short":
        image.write_bytes(image.read_bytes()[:-300])
    else:
        (tmp_path / "node1/data/val.csv").write_text("image_id,label\n1000.jpg,0\n")
    message = ranks.start(tmp_path, *QUICK, "--data-dir", "data", nodes=[1, 2]).error(rank=0)
    wanted = "different labels" if fault == "other labels" else r"node 1, \S+1007.jpg is (missing|not a read)"
    assert re.search(wanted, message)


def test_download_with_the_kaggle_client(tmp_path, leaves):
    client = tmp_path / "bin/kaggle"
    shutil.make_archive(client, "zip", leaves)
    client.write_text(KAGGLE)
    client.chmod(0o755)

    def start(token):
        env = {"PATH": f"{client.parent}:{os.environ['PATH']}", "KAGGLE_API_TOKEN": token}
        return ranks.start(tmp_path, *QUICK, "--max-steps", 1, nodes=[2], env=env)

    assert "Accept the competition's rules" in start("wrong").error(rank=1)
    job = start("right").wait()
    start("right").wait()
    cache = tmp_path / "cache/ec2ddp/cassava-leaf-disease-classification"
    call = f"competitions download -c {cache.name} -p {cache}"
    assert (tmp_path / "bin/kaggle.calls").read_text().splitlines() == [call, call]
    assert not list(cache.glob("*.zip"))
    outputs = {path.name for path in job.folder.iterdir()}
    assert outputs == {"metrics.jsonl", "model.pt", "snapshot.pt", "submission.csv"}


def test_every_node_starts_from_the_pretrained_backbone(tmp_path, leaves):
    donor = ResNet(SHAPES["small"], 1000, large_images=True).state_dict()
    (tmp_path / "node0/weights").mkdir(parents=True)
    save_file(donor, tmp_path / "node0/weights/model.safetensors")
    args = ("--data-dir", leaves, "--weights", "weights", "--lr", 0, "--max-steps", 1, "--sync", "gossip")
    result = weights(ranks.run(tmp_path, *QUICK, *args, nodes=[1, 1]).folder / "model.pt")
    assert torch.equal(result["layer2.0.conv2.weight"], donor["layer2.0.conv2.weight"])
    assert result["fc.bias"].shape == (5,)


def test_weights_that_do_not_fit_are_refused(tmp_path):
    model = ResNet(SHAPES["small"], 5, large_images=True)
    torch.save(ResNet(SHAPES["small"], 5).state_dict(), tmp_path / "other.pth")
    (tmp_path / "junk.safetensors").write_text("junk")
    (tmp_path / "empty").mkdir()
    for source, message in [
        ("other.pth", "starting with conv1.weight"),
        ("junk.safetensors", "no readable weights"),
        ("empty", "0 weight files"),
        ("absent", "no file, folder or hub name"),
    ]:
        with pytest.raises(TrainingError, match=message):
            pretrained.load_backbone(model, str(tmp_path / source))
