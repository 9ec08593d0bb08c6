import os
import subprocess
from pathlib import Path

import pytest

from tests.lab.harness.forked import run_locally


class Account:
    """A home folder, a project, and a PATH on which the only scheduler is what a test installs."""

    def __init__(self, root):
        self.home, self.project, self.bin = root / "my home", root / "my project", root / "bin"
        for folder in (self.home, self.project, self.bin):
            folder.mkdir()
        programs = (
            "awk bash cat cp curl cut date dirname env find grep head id ln ls mkdir mktemp mv rm sed sh"
        )
        programs += " sha256sum sleep stdbuf tar tee touch tr uname xargs kill chmod nice"
        for name in programs.split():
            (self.bin / name).symlink_to(Path("/usr/bin", name))
        (self.project / "train.py").write_text("")
        kept = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "EC2DDP_"))}
        self.env = kept | {"HOME": str(self.home), "PATH": str(self.bin), "LANG": "C.UTF-8"}
        self.env["EC2DDP_HOME"] = str(root / "state")

    def install(self, name, script):
        (self.bin / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.bin / name).chmod(0o755)

    def run(self, *argv, **env):
        options = {"capture_output": True, "text": True, "timeout": 60, "stdin": subprocess.DEVNULL}
        return subprocess.run(argv, cwd=self.project, env=self.env | env, **options)

    def ec2ddp(self, *args, **env):
        return run_locally(args, self.env | env, self.project, 60)


@pytest.fixture
def account(tmp_path):
    return Account(tmp_path)
