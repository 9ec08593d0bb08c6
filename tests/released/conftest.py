"""These tests drive the command and the public API, so they outlive any change inside."""

import getpass
import shutil
import subprocess

import pytest

from tests.local.conftest import Laptop
from tests.released.promises import STEPS
from tests.released.releases import SECOND, command_of

SLURM = {
    # The job has ended by the time that it is queued.
    "sbatch": "bash job.sh >job.out 2>&1; echo 41",
    "squeue": f"echo '7|{getpass.getuser()}|RUNNING|gpu|2|g[1-2]|1:00|12:00:00|Prolog|other'",
    "scontrol": "echo JobId=7 JobName=other",
    "sinfo": "[[ $1 = --Node ]] && echo 'g1 mixed 8/24/0/32 gpu:4 gpu:1' || echo 'gpu|up|12:00:00'",
    "scancel": "",
    "conda": "",
}


@pytest.fixture
def laptop(tmp_path):
    laptop = Laptop(tmp_path)
    shutil.copy(STEPS, laptop.project)
    yield laptop
    (laptop.project / "ec2ddp.yaml").unlink(missing_ok=True)
    for cluster in laptop.state_dir.glob("clusters/*"):
        laptop.ec2ddp("down", "--yes", "--name", cluster.name)


@pytest.fixture
def two_nodes(laptop):
    laptop.ec2ddp("up", "--local", "--nodes", 2)
    return laptop


@pytest.fixture
def login_node(laptop, tmp_path):
    """The laptop, with stand-ins for Slurm and conda first on its PATH."""
    (tmp_path / "bin").mkdir()
    for name, script in SLURM.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    laptop.env["PATH"] = f"{tmp_path / 'bin'}:{laptop.env['PATH']}"
    return laptop


@pytest.fixture
def last_release(laptop, tmp_path):
    """Runs the last release's command on the laptop, and returns its output."""
    command = command_of(SECOND, tmp_path / "release")

    def run(*args):
        options = {"capture_output": True, "text": True, "timeout": 240, "stdin": subprocess.DEVNULL}
        done = subprocess.run([*command, *map(str, args)], cwd=laptop.project, env=laptop.env, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
