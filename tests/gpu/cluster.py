"""Local nodes that share one GPU, driven through the installed command and its JSON."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

TRAINERS = Path(__file__).parents[2] / "trainers"
WAIT_S = 600


def command():
    return shutil.which(
        "ec2ddp", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    )


class Cluster:
    def __init__(self, folder, has_gpu, nodes, transcript):
        self.folder, self.has_gpu, self.nodes, self.transcript = folder, has_gpu, nodes, transcript
        self.device, self.backend = ("cuda:0", "nccl") if has_gpu else ("cpu", "gloo")
        self.project = shutil.copytree(Path(__file__).with_name("jobs"), folder / "project")
        shutil.copytree(TRAINERS / "trainkit", self.project / "trainkit")
        shutil.copy(TRAINERS / "tiny_gpt.py", self.project)
        # Local nodes share a GPU that is named, where there are too few to divide.
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self.env = os.environ | {
            "CUDA_VISIBLE_DEVICES": first if has_gpu else "",
            "EC2DDP_HOME": str(folder / "state"),
            "OMP_NUM_THREADS": "1",
        }

    def __enter__(self):
        self.ec2ddp(f"up --local --nodes {self.nodes}")
        return self

    def __exit__(self, *_):
        self.ec2ddp("down --yes")

    def _call(self, words):
        print(f"$ ec2ddp {shlex.join(words)}", file=self.transcript, flush=True)
        options = {"cwd": self.project, "env": self.env, "stdin": subprocess.DEVNULL, "timeout": WAIT_S}
        done = subprocess.run([command(), *words], capture_output=True, text=True, **options)
        print(done.stderr + done.stdout, file=self.transcript, flush=True)
        return done

    def ec2ddp(self, line, fails=False):
        """Run a command, which must succeed unless it `fails`, and return its JSON."""
        verb, *words = shlex.split(line)
        done = self._call([verb, "--json", *words])
        said = f"`ec2ddp {line}` exited with {done.returncode}: {done.stderr[-400:]}"
        assert bool(done.returncode) == fails and done.stdout, said
        return json.loads(done.stdout)

    def run(self):
        [run] = self.ec2ddp("status")["runs"]
        return run

    def log(self):
        return self._call(["logs"]).stdout

    def fetch(self):
        """The folder of the first node's outputs."""
        self.ec2ddp("fetch")
        [folder] = self.project.glob("ec2ddp-runs/*/node0")
        return folder

    def wait_until(self, condition):
        give_up_at = time.monotonic() + WAIT_S
        while not condition(run := self.run()):
            assert run["state"] == "running", f"the run is {run['state']}: {run['reason']}"
            assert time.monotonic() < give_up_at, f"nothing came of waiting for {WAIT_S} s"
            time.sleep(2)
