"""A person works inside a run: with a shell in its folder, and with pdb in its ranks."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.harness import wait_until
from tests.reading import assert_refused, read_until

EC2DDP = Path(sys.executable).with_name("ec2ddp")
DISTRIBUTED = """
import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=2))
total = torch.tensor(dist.get_rank() + 1)
if dist.get_rank() == 1:
    breakpoint()
dist.all_reduce(total)
dist.breakpoint(rank=0, timeout_s=1)
print("total", total.item())
dist.destroy_process_group()
"""
SPAWNS = """
import torch.multiprocessing as mp

def work(index):
    secret_of_child = 41 + index
    raise KeyError("in the child")

if __name__ == "__main__":
    mp.spawn(work, nprocs=1)
"""


def debug(laptop, script, typed, *flags):
    (laptop.project / "job.py").write_text(script)
    argv = [EC2DDP, "train", "job.py", "--debug", *flags]
    options = {"cwd": laptop.project, "env": laptop.env, "capture_output": True, "timeout": 240}
    return subprocess.run(argv, input=typed, text=True, **options)


def test_each_kind_of_breakpoint_opens_pdb_on_its_rank_and_time_outs_wait(two_nodes):
    nap = "!import time; time.sleep(8)"
    typed = f"p total\n{nap}\n!total += 10\nc\nup\np 'on', dist.get_rank()\n{nap}\nc\n"
    done = debug(two_nodes, DISTRIBUTED, typed, "--hang-timeout", "4s")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "(Pdb rank1) p total\ntensor(2)\n" in done.stdout and "('on', 0)" in done.stdout
    assert done.stdout.count("] total 13") == 2


def test_ranks_take_turns_and_can_be_chosen(two_nodes):
    script = "import os, pdb, time\nrank = os.environ['RANK']\ntime.sleep(int(rank) * 4)\n"
    script += "pdb.set_trace()\nx = 1\nx = 2\n"
    typed = "!time.sleep(8)\nrank 7\nrank 1\nn\np 'née', rank, x\nc\np 'then', rank\nc\n"
    done = debug(two_nodes, script, typed, "--launcher", "direct")
    assert done.returncode == 0, done.stdout + done.stderr
    for phrase in ("rank 7 is not in the debugger", "('née', '1', 1)", "('then', '0')"):
        assert phrase in done.stdout


def test_an_uncaught_exception_can_be_looked_into_and_still_fails_the_run(laptop):
    laptop.up()
    script = "import sys\nsys.excepthook = lambda *e: sys.__excepthook__(*e)\ndef f(width): 1 / 0\nf(48)\n"
    done = debug(laptop, script, "p width\n")
    assert done.returncode == 1 and "(Pdb rank0) p width\n48\n" in done.stdout
    assert done.stdout.count("waits in the debugger") == 1, "torchrun's own exception is no stop"
    assert "ZeroDivisionError" in done.stderr
    done = debug(laptop, SPAWNS, "p secret_of_child\n", "--launcher", "spawn")
    assert done.returncode == 1 and "\n41\n" in done.stdout and done.stdout.count("(Pdb") == 2


@pytest.mark.parametrize("line", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_without_the_flag_a_breakpoint_names_it(laptop, line):
    laptop.up()
    (laptop.project / "job.py").write_text(f"{line}\nprint('went on')\n")
    done = laptop.direct("job.py", check=False)
    assert done.returncode == 1 and "train --debug" in done.stderr and "] went on" not in done.stdout


def test_a_detached_run_waits_for_a_terminal_and_can_be_stopped(laptop):
    laptop.up()
    (laptop.project / "job.py").write_text("width = 48\nbreakpoint()\nwidth = 0\n")
    laptop.direct("job.py", "--debug", "--detach")
    script = laptop.start("logs", "--follow")  # It has no input, and must not end the debugger.
    read_until(script, "waits in the debugger")
    ours, theirs = pty.openpty()
    options = {"cwd": laptop.project, "env": laptop.env, "text": True, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [EC2DDP, "logs", "--follow", "--tail=0"], stdin=theirs, stderr=subprocess.PIPE, **options
    ) as person:
        os.write(ours, b"p width + 1\n")
        read_until(person, "49")
        laptop.ec2ddp("stop")
        assert "was stopped" in person.communicate(timeout=60)[1]
    script.communicate(timeout=60)


def test_a_command_runs_as_the_job_does_in_a_live_run_and_an_ended_one(two_nodes):
    (two_nodes.project / "job.py").write_text(
        "import time\nopen('made', 'w').write('by job')\ntime.sleep(600)\n"
    )
    setup = 'echo "NAME = 7" >"$(echo "$VIRTUAL_ENV"/lib/*/site-packages)/own.py"'
    flags = ("--setup", setup, "--env", "LR=a 'b", "--secret", "PIN", "--label", "mine", "--detach")
    run_id = two_nodes.direct("job.py", *flags, env={"PIN": "kept in memory"}).stdout.strip()
    wait_until(
        lambda: all((two_nodes.work(node, run_id) / "made").exists() for node in (0, 1)), what="the job"
    )
    code = (
        "import os, own, ec2ddp_job; print(open('made').read(), own.NAME, os.environ['LR'], os.getenv('PIN'))"
    )

    seen = two_nodes.ec2ddp("exec", "--run", "mine", "--", "python", "-c", code).stdout
    assert sorted(seen.splitlines()) == [f"[node{n}] by job 7 a 'b kept in memory" for n in (0, 1)]
    assert "job.py" in two_nodes.ec2ddp("ssh", "--run", "mine", "--", "cat /proc/$EC2DDP_PIDS/cmdline").stdout
    two_nodes.ec2ddp("stop")
    ended = two_nodes.ec2ddp("ssh", "node1", "--run", run_id[-4:], "--", "python", "-c", code)
    assert ended.stdout == "by job 7 a 'b None\n" and "PIN ended with the run" in ended.stderr
    typed = {"input": "pwd -P; exit 3\n", "capture_output": True, "text": True, "timeout": 120}
    shell = subprocess.run([EC2DDP, "ssh", "--run", "mine"], env=two_nodes.env, **typed)
    assert (shell.returncode, shell.stdout) == (3, f"{two_nodes.work(0, run_id).resolve()}\n")
    assert_refused(two_nodes.ec2ddp("exec", "--run", "other", "--", "true", check=False), 2, "other")


def test_keep_leaves_the_cluster_up_after_a_failure_alone(laptop):
    flags = ("--local", "--keep", "--yes", "--json")
    failed = laptop.ec2ddp("run", *flags, "--command", "echo clue >clue; exit 4", check=False)
    [run] = (document := json.loads(failed.stdout))["runs"]
    assert failed.returncode == 4 and document["kept"] and f"ssh --run {run['id']}" in failed.stderr
    assert (laptop.project / "ec2ddp-runs" / run["id"] / "node0/clue").exists()
    assert laptop.ec2ddp("ssh", "--run", run["id"], "--", "cat clue").stdout == "clue\n"
    laptop.ec2ddp("down", "--yes")
    assert not json.loads(laptop.ec2ddp("run", *flags, "--command", "true").stdout)["kept"]
    assert not (laptop.state_dir / "clusters/default").exists()
