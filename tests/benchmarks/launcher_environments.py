"""What it costs to launch through shell text, in uv's environment, and in a container."""

import functools
import itertools
import sys
import time
from pathlib import Path

from tests.benchmarks.timing import medians, row, start_by_hand, timed
from tests.lab.ec2.clusters import up
from tests.reading import copy_jobs, read_until

JOB = ["train", "--env", "ALL_REDUCE=1"]
UV = Path(sys.executable).with_name("uv")


def two_nodes(lab):
    hosts, script = up(lab, "--nodes", 2), (copy_jobs(lab.home) / "echo.py").read_text()
    for name in ("node0", "node1"):
        hosts[name].write("/home/ubuntu/echo.py", script)
    return hosts


def to_the_end(processes):
    for process in processes:
        output = process.communicate(timeout=120)
        assert not process.returncode, output


def in_turns(contenders, repeats):
    for run in contenders.values():
        run()
    return medians({name: lambda run=run: timed(run) for name, run in contenders.items()}, repeats)


def shell_and_uv(lab, arguments):
    hosts = two_nodes(lab)
    for name in ("node0", "node1"):
        hosts[name].write("/usr/local/bin/uv", UV.read_bytes(), 0o755)
    (lab.home / "pyproject.toml").write_text('[project]\nname = "own"\nversion = "1"\ndependencies = []\n')
    (lab.home / ".ec2ddpignore").write_text(".cache\n")
    lab.run([UV, "lock", "--offline"])
    locked = [*JOB, "echo.py", "--requirements", "uv.lock", "--env", "UV_OFFLINE=1"]
    took = in_turns(
        {
            "hand": lambda: to_the_end(start_by_hand(hosts, "echo.py", "ALL_REDUCE=1")),
            "command": lambda: lab.ec2ddp(*JOB, "--no-setup", "--command", "torchrun echo.py"),
            "plain": lambda: lab.ec2ddp(*JOB, "--no-setup", "echo.py"),
            "uv": lambda: lab.ec2ddp(*locked, timeout=300),
        },
        5,
    )
    row("`train --command 'torchrun ...'`", took["command"], "torchrun by hand", took["hand"], at_most=1.3)
    row("`train` with an unchanged `uv.lock`", took["uv"], "no environment", took["plain"], at_most=1.15)


def image(lab, arguments):
    lab.configure(docker=True)
    reference, hosts = lab.registry().push("torch:latest", torch=True), two_nodes(lab)
    head = hosts["node0"]
    docker = "docker run --rm --network host --ipc host -v ~/echo.py:/echo.py -e ALL_REDUCE=1"
    docker += f" -e GLOO_SOCKET_IFNAME={head.interface} {reference} torchrun --nnodes 2"

    def by_hand():
        flags = f"--master_addr {head.private_ip} /echo.py"
        to_the_end([hosts[f"node{rank}"].popen(f"{docker} --node_rank {rank} {flags}") for rank in range(2)])

    ours = [*JOB, "echo.py", "--image", reference]
    took = in_turns({"ours": lambda: lab.ec2ddp(*ours, timeout=900), "hand": by_hand}, 5)
    row("`train --image`, already pulled", took["ours"], "`docker run` by hand", took["hand"], at_most=1.3)


def rerun(lab, arguments):
    """From an edit until the script's first line, which comes once it has joined its process group."""
    hosts = two_nodes(lab)
    start = (
        "import torch.distributed as dist\ndist.init_process_group('gloo')\nprint('first line', flush=True)\n"
    )
    script, edits = f"{start}dist.destroy_process_group()\n", itertools.count()
    for name in ("node0", "node1"):
        hosts[name].write("/usr/local/bin/uv", UV.read_bytes(), 0o755)
        hosts[name].write("/home/ubuntu/job.py", script)
    (project := lab.home / "project").mkdir()
    (project / "pyproject.toml").write_text('[project]\nname = "own"\nversion = "1"\ndependencies = []\n')
    lab.run([UV, "lock", "--offline"], cwd=project)

    def until_first_line(start):
        began, processes = time.perf_counter(), start()
        read_until(processes[0], "first line")
        took = time.perf_counter() - began
        to_the_end(processes)
        return took

    def edit_and_train():
        (project / "job.py").write_text(f"{script}# {next(edits)}\n")
        return [lab.start_ec2ddp("train", "job.py", "--env", "UV_OFFLINE=1", cwd=project)]

    starts = {"ours": edit_and_train, "hand": lambda: start_by_hand(hosts, "job.py")}
    contenders = {name: functools.partial(until_first_line, start) for name, start in starts.items()}
    medians(contenders, 1)
    took = medians(contenders, 7)
    work = "From an edit until the rerun's first line, on two nodes with a uv project"
    row(work, took["ours"], "torchrun by hand, without SSH", took["hand"], at_most=1.2)
