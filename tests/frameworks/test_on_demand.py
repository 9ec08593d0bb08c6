"""The Trainer and Lightning are stopped between their own checkpoints, and go on as if they had not been."""

import os
import shutil
from pathlib import Path

import pytest

from tests.frameworks.test_lost_node import ENV, JOBS, STEPS, steps_of, weights_of
from tests.lab.harness import wait_until
from tests.local.conftest import laptop, two_nodes  # noqa: F401

pytestmark = pytest.mark.frameworks

CASES = {
    "trainer-never": ["hf_trainer.py", "--never_save", "--resume_from_last"],
    "trainer-last": ["hf_trainer.py", "--resume_from_last"],
    "trainer-fsdp": ["hf_trainer.py", "--fsdp"],
    "lightning": ["lightning_fit.py"],
    "lightning-never": ["lightning_fit.py", "--never_save"],
    "lightning-sharded": ["lightning_fit.py", "--sharded"],
}


def prepared(nodes, tmp_path):
    shutil.copytree(JOBS, nodes.project, dirs_exist_ok=True)
    env = ENV | {"BRAKE": (brake := tmp_path / "brake")}
    python = Path(os.environ["FRAMEWORKS_VENV"], "bin/python")
    return brake, ["--python", python, *(f"--env={name}={value}" for name, value in env.items())]


def test_a_save_that_fails_on_one_rank_harms_neither_the_job_nor_its_own_saves(two_nodes, tmp_path):  # noqa: F811
    brake, flags = prepared(two_nodes, tmp_path)
    brake.write_text("0")
    two_nodes.ec2ddp("train", "lightning_fit.py", *flags, "--save-every", "1s", "--", "--full_disk")
    [run] = two_nodes.runs()
    assert run["saves"] >= 3 and "No space left" in run["risk"], run


@pytest.mark.parametrize("job", CASES.values(), ids=CASES)
def test_a_stop_loses_no_step(two_nodes, tmp_path, job):  # noqa: F811
    brake, flags = prepared(two_nodes, tmp_path)
    flags += ["--checkpoint", "out"] * (job[1:] == ["--resume_from_last"])
    train = ["train", job[0], *flags, "--", *job[1:]]
    undisturbed = weights_of(two_nodes.ec2ddp(*train).stdout)
    brake.write_text("0")
    run_id = two_nodes.ec2ddp(train[0], "-d", *train[1:]).stdout.strip()
    log = two_nodes.root(0) / f"runs/{run_id}/log"
    wait_until(lambda: 11 in steps_of(log.read_text()), 300)
    two_nodes.ec2ddp("stop")
    assert steps_of(log.read_text())[-1] < STEPS
    brake.unlink()
    resumed = two_nodes.ec2ddp("resume").stdout
    assert steps_of(log.read_text()) == list(range(1, STEPS + 1)), resumed
    assert weights_of(resumed) == undisturbed
    assert "_ec2ddp-" not in two_nodes.ec2ddp("files").stdout and "ec2ddp: warning" not in resumed
