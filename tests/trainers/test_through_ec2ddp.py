"""resnet and cassava through the installed command, on two local nodes, and into a report."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trainers import ranks
from tests.trainers.leaves import write_leaves


@pytest.mark.soak
def test_train_fetch_report(tmp_path):
    env = {**os.environ, **ranks.SEALED, "EC2DDP_HOME": str(tmp_path / "state")}
    project = tmp_path / "project"
    project.mkdir()

    def ec2ddp(words, *more):
        command = [Path(sys.executable).with_name("ec2ddp"), *words.split(), *more]
        done = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    ec2ddp("up --local --nodes 2 --yes")
    try:
        ec2ddp(
            "train resnet -- --small --data synthetic --batch-size 8 --max-steps 8 --sync gossip --period 4"
        )
        ec2ddp("fetch")
        ec2ddp("push", write_leaves(tmp_path / "leaves"), "data")
        quick = "--data-dir data --model small --weights none --image-size 32 --batch-size 8 --epochs 1"
        ec2ddp(f"train cassava --launcher direct --no-setup -- {quick}")
        ec2ddp("fetch")
    finally:
        ec2ddp("down --yes")

    resnet, cassava = json.loads(ec2ddp("report --json --html report.html"))["runs"]
    assert (resnet["nodes"], resnet["steps"], resnet["exit_code"], resnet["notes"]) == (2, 8, 0, [])
    assert resnet["bytes_sent"] > 0 and resnet["disagreement"] > 0
    assert cassava["steps"] == 3 and cassava["accuracy"] is not None
    assert len((project / cassava["folder"] / "node0/submission.csv").read_text().splitlines()) == 4
    assert cassava["id"] in (project / "report.html").read_text()
