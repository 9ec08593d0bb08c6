"""The launcher's benchmarks of growth: many hosts, much output, a large checkpoint."""

import contextlib
import functools
import re
import shutil
import subprocess
import time
from pathlib import Path

from tests.benchmarks.timing import medians, row, timed, ubuntu_nodes
from tests.lab.ec2.clusters import up

PLAIN = ["--launcher", "direct", "--python", "python3"]
PRINTER = """
import os, sys
for _ in range(int(sys.argv[1]) * 10 if os.environ["RANK"] == "0" else 0):
    os.write(1, (b"x" * 99 + b"\\n") * 1000)
"""
# The first attempt saves and fails, so that the restart has the checkpoint copied to the other node.
SAVER = """
import os, sys, time
if os.path.exists("big.ckpt"):
    sys.exit(os.path.getsize("big.ckpt") != int(sys.argv[1]) * 10**6)
if os.environ["RANK"] == "0":
    with open("big.ckpt", "wb") as file:
        file.writelines([os.urandom(10**6)] * int(sys.argv[1]))
    time.sleep(1)  # A file of no known format counts once it has been seen closed.
    sys.exit(1)
"""


def many_hosts(lab, arguments):
    (lab.home / "wait.py").write_text("import time; time.sleep(3600)")
    commands = {
        "`exec`": ["exec", "--", "true"],
        "`status`": ["status"],
        "Start of a run": ["train", "wait.py", *PLAIN, "--detach"],
        "`stop`": ["stop"],
    }

    def measure(args):
        def run():
            said = lab.ec2ddp(*args, timeout=600).stderr
            assert "warning" not in said, said

        return timed(run)

    took = {}
    for nodes in (8, 64):
        lab.reset()
        up(lab, *ubuntu_nodes(lab, nodes), timeout=900)
        took[nodes] = medians({name: lambda args=args: measure(args) for name, args in commands.items()}, 3)
    for name in commands:
        row(f"{name}, 64 nodes", took[64][name], "8 nodes", took[8][name], at_most=8)


def peak_megabytes(pid):
    with contextlib.suppress(OSError, TypeError):
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000
    return 0


def watched(lab, *commands):
    """Seconds, and the peak memory of the command and of any runner or agent on the hosts."""
    started, ours, theirs = time.perf_counter(), 0, 0
    for args in commands:
        process = lab.start_ec2ddp(*args, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            helpers = subprocess.getoutput("pgrep -f 'ec2ddp[.]node[.](runner[.]main|agent[.]main)'").split()
            ours, theirs = (
                max(ours, peak_megabytes(process.pid)),
                max([theirs, *map(peak_megabytes, helpers)]),
            )
            time.sleep(0.2)
        assert process.returncode == 0, process.stderr.read()
    return time.perf_counter() - started, ours, theirs


def sizes(lab, arguments):
    up(lab, *ubuntu_nodes(lab, 2))
    (lab.home / "printer.py").write_text(PRINTER)
    (lab.home / "saver.py").write_text(SAVER)
    saver = ["train", "saver.py", *PLAIN, "--checkpoint", "big.ckpt", "--fresh", "--restarts", 1]
    for work, megabytes, commands in (
        ("1 GB of output", 1000, lambda size: [["train", "printer.py", *PLAIN, "--", size]]),
        ("A 5 GB checkpoint, copied and fetched", 5000, lambda size: [[*saver, "--", size], ["fetch"]]),
    ):
        peaks = []

        def seconds(size, commands=commands, peaks=peaks):
            took, *memory = watched(lab, *commands(size))
            peaks.append(memory)
            shutil.rmtree(lab.home / "ec2ddp-runs", ignore_errors=True)
            lab.ec2ddp("exec", "--", "rm -rf ~/ec2ddp/runs/* ~/ec2ddp/saves")
            lab.ec2ddp("exec", "--host", "bastion", "--", "rm -rf ~/ec2ddp/mirror ~/ec2ddp/saves")
            return took

        took = medians({size: functools.partial(seconds, size) for size in (megabytes // 10, megabytes)}, 3)
        ours, theirs = map(max, zip(*peaks, strict=True))
        row(work, took[megabytes], "a tenth of it", took[megabytes // 10], at_most=10)
        row("its memory in the command", ours, "the limit", 150, at_most=1, unit="MB")
        row("its memory in a runner or agent", theirs, "the limit", 150, at_most=1, unit="MB")
