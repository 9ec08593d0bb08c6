"""The installed command, with a state folder of its own, no AWS and no root."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.harness.forked import run_locally
from tests.reading import copy_jobs


class Laptop:
    def __init__(self, folder):
        self.agents = folder.parent / "agents"
        self.project = copy_jobs(folder / "my project")
        self.state_dir = folder / "it's state"
        absent = str(folder / "absent")
        self.env = {key: value for key, value in os.environ.items() if not key.endswith(("_KEY", "_KEY_ID"))}
        self.env |= {"AWS_CONFIG_FILE": absent, "AWS_SHARED_CREDENTIALS_FILE": absent}
        self.env |= {"EC2DDP_HOME": str(self.state_dir), "HOME": str(folder)}

    def start(self, *args, env=None):
        return subprocess.Popen(
            ["env", "--default-signal", Path(sys.executable).with_name("ec2ddp"), *map(str, args)],
            cwd=self.project,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def ec2ddp(self, *args, env=None, check=True):
        __tracebackhide__ = True
        return run_locally(args, self.env | (env or {}), self.project, 240, check)

    def up(self, nodes=1):
        """A local cluster whose nodes share ec2ddp's own code with other tests', so it is compiled once."""
        self.agents.mkdir(exist_ok=True)
        for node in range(nodes):
            self.root(node).mkdir(parents=True)
            (self.root(node) / "agent").symlink_to(self.agents)
        self.ec2ddp("up", "--local", "--nodes", nodes)

    def direct(self, *args, **options):
        """`train` without a launcher that imports torch, which is quick."""
        return self.ec2ddp("train", "--launcher", "direct", *args, **options)

    def runs(self):
        return json.loads(self.ec2ddp("status", "--json").stdout)["runs"]

    def root(self, node):
        return self.state_dir / "clusters/default/nodes" / f"node{node}"

    def work(self, node, run_id):
        return self.root(node) / "runs" / run_id / "work"


@pytest.fixture
def laptop(tmp_path):
    laptop = Laptop(tmp_path)
    yield laptop
    if (laptop.state_dir / "clusters/default").exists():
        (laptop.project / "ec2ddp.yaml").unlink(missing_ok=True)
        laptop.ec2ddp("down", "--yes")


@pytest.fixture
def two_nodes(laptop):
    laptop.up(nodes=2)
    return laptop


NVIDIA_SMI = """#!/bin/sh
case $1 in
  --query-gpu=name*) for _ in 1 2 3 4; do echo 'Tesla T4, 0, 0, 15360'; done;;
  --query-gpu=ecc*) printf '0\\n[N/A]\\n0\\n0\\n';;
esac
"""


@pytest.fixture
def with_gpus(two_nodes, tmp_path):
    """Each node has two of this machine's four GPUs. `dmesg` prints the file `kernel.log`."""
    (tools := tmp_path / "bin").mkdir()
    (tmp_path / "kernel.log").write_text("booted\n")
    for name, text in {"nvidia-smi": NVIDIA_SMI, "dmesg": f"#!/bin/sh\ncat {tmp_path}/kernel.log"}.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    two_nodes.env["PATH"] = f"{tools}:{two_nodes.env['PATH']}"
    return two_nodes
