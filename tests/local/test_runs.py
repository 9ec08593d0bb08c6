"""A run's life: detaching, failing, stopping, restarting and queueing."""

import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.lab.harness import wait_until
from tests.reading import AWKWARD, assert_counted_once, assert_refused, echoes, read_until


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def stubborn_run(laptop):
    run_id = laptop.direct("stubborn.py", "--detach").stdout.strip()

    def pids():
        found = re.findall(r"pids (\d+) (\d+)", laptop.ec2ddp("logs", run_id).stdout)
        return len(found) == 2 and [int(pid) for pair in found for pid in pair]

    return run_id, wait_until(pids)


def test_ctrl_c_detaches_and_logs_gives_every_line_and_the_true_status(two_nodes):
    process = two_nodes.start("train", "count.py", "--launcher", "direct", "--", 5)
    read_until(process, "count 3")
    process.send_signal(signal.SIGINT)
    assert "The run goes on" in process.communicate(timeout=30)[1]
    assert process.returncode == 130
    [run] = two_nodes.runs()
    assert (run["state"], run["exit_code"]) == ("running", None)
    follower = two_nodes.start("logs", "--follow", "--node", 1)
    seen = read_until(follower, "count 0")
    (two_nodes.work(1, run["id"]) / "finish").touch()
    assert_counted_once(seen + follower.stdout.read(), ["node1"])
    assert follower.wait(30) == 5
    assert {line.split("]")[0] for line in two_nodes.ec2ddp("logs", "--rank", 0).stdout.splitlines()} == {
        "[node0 rank0"
    }


def test_the_summary_names_the_first_real_error_not_those_it_caused(two_nodes):
    (two_nodes.project / "crash.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "if dist.get_rank() == 1: raise ValueError('bad batch')\n"
        "dist.all_reduce(torch.ones(1))\n"
    )
    result = two_nodes.ec2ddp("train", "crash.py", check=False)
    assert result.returncode == 1
    assert "rank 1 on node1 exited with status 1" in result.stderr
    assert "ValueError: bad batch" in result.stderr
    assert "by peer" not in result.stderr


def test_stop_ends_every_process_of_its_run_and_no_other(two_nodes):
    (first, doomed), (second, spared) = stubborn_run(two_nodes), stubborn_run(two_nodes)
    assert two_nodes.ec2ddp("stop", first).stdout == f"{first}: stopped\n"
    assert [is_alive(pid) for pid in doomed + spared] == [False] * 4 + [True] * 4
    runner = int(Path(f"/proc/{spared[2]}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(runner, signal.SIGKILL)
    wait_until(lambda: two_nodes.runs()[1]["state"] == "interrupted")
    two_nodes.ec2ddp("stop", second)
    # With its runner gone, an orphan that has dropped its variables cannot be told from a stranger.
    leftover = [pid for pid in spared if is_alive(pid)]
    assert leftover == [spared[3]]
    os.kill(leftover[0], signal.SIGKILL)


def test_the_port_is_free_and_held_for_the_run(two_nodes):
    run_id = two_nodes.direct("count.py", "--detach").stdout.strip()
    plan = json.loads((two_nodes.work(0, run_id).parent / "plan.json").read_text())
    with socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.bind(("", int(plan["processes"][0]["env"]["MASTER_PORT"])))
    ports = {told["env"]["MASTER_PORT"] for told in echoes(two_nodes.direct("echo.py").stdout)}
    assert len(ports | {plan["processes"][0]["env"]["MASTER_PORT"]}) == 2


def test_a_secret_is_in_no_dry_run_and_in_no_complaint(two_nodes):
    dry = two_nodes.direct("echo.py", "--secret", "TOKEN", "--dry-run", "--json", env={"TOKEN": "s3cr3t"})
    mistyped = two_nodes.direct("echo.py", "--secret", "TOKEN=s3cr3t", check=False)
    assert mistyped.returncode == 2 and "s3cr3t" not in dry.stdout + mistyped.stderr


def test_the_dry_run_can_be_pasted(two_nodes):
    text = two_nodes.direct("echo.py", "--dry-run", "--env", "A=it's $x", "--", *AWKWARD).stdout
    assert two_nodes.runs() == []
    pasted = subprocess.run(["bash", "-c", text], cwd=two_nodes.project, capture_output=True, text=True)
    told = echoes(pasted.stdout.replace("ECHO", "[] ECHO"))
    assert [(t["env"]["RANK"], t["env"]["A"], t["args"]) for t in told] == [
        (r, "it's $x", AWKWARD) for r in "01"
    ]


def test_mpirun_works_between_local_nodes(two_nodes):
    if not shutil.which("mpirun") and not os.environ.get("CI"):
        pytest.skip("Open MPI is not installed")
    output = two_nodes.ec2ddp("train", "echo.py", "--launcher", "mpirun", "--nproc-per-node", 2).stdout
    places = [[t["env"][key] for key in ("RANK", "LOCAL_RANK", "NODE_RANK")] for t in echoes(output)]
    assert places == [["0", "0", "0"], ["1", "1", "0"], ["2", "0", "1"], ["3", "1", "1"]]
    assert "[node1 rank3] ECHO" in output


def test_a_restart_uses_the_last_complete_checkpoint_on_every_node(two_nodes):
    flags = ["--checkpoint", "ckpt/last.pt", "--env", "STEP_S=2.5"]
    result = two_nodes.direct("saver.py", *flags, "--restarts", 1, "--", 2, 2)
    assert "half written" in result.stdout
    assert sorted(re.findall(r"starting from (\d)", result.stdout)) == ["0", "0", "1", "1"]
    again = two_nodes.direct("saver.py", *flags, "--from", two_nodes.runs()[0]["id"], "--", 2)
    assert again.stdout.count("starting from 2") == 2


def test_every_node_gets_all_shards_but_keeps_its_own_per_node_file(laptop):
    laptop.up(nodes=3)
    (laptop.project / "own.py").write_text(
        "import os\nrank = os.environ['RANK']\n"
        "if not os.path.exists('ckpt'):\n"
        "    os.mkdir('ckpt')\n"
        "    open(f'ckpt/shard{rank}.json', 'w').write(rank)\n"
        "    open('ckpt/optimizer.bin', 'w').write(f'state of {rank}')"
    )
    for flag in ("--label", "--from"):
        laptop.direct("own.py", "--checkpoint", "ckpt", "--per-node", "optimizer.bin", flag, "first")
    for node in range(3):
        folder = laptop.work(node, laptop.runs()[-1]["id"]) / "ckpt"
        assert [(folder / f"shard{owner}.json").read_text() for owner in range(3)] == ["0", "1", "2"]
        assert (folder / "optimizer.bin").read_text() == f"state of {node}"


def test_a_sweep_takes_turns_without_the_command(two_nodes):
    sweep = ["--sweep", "lr=0.1,0.01", "--sweep", "batch-size=32,64"]
    started = two_nodes.direct("echo.py", *sweep, "--detach", "--", "--out=run-{lr}")
    assert "4 runs" in started.stderr
    wait_until(lambda: [run["state"] for run in two_nodes.runs()] == ["succeeded"] * 4, 60)
    runs = two_nodes.runs()
    assert all(before["ended"] <= after["started"] for before, after in itertools.pairwise(runs))
    assert [run["args"] for run in runs] == [
        [f"--out=run-{lr}", "--batch-size", size] for lr in ("0.1", "0.01") for size in ("32", "64")
    ]
    assert len(two_nodes.ec2ddp("fetch", started.stdout.strip()).stdout.splitlines()) == 4
    assert "0.01" in two_nodes.ec2ddp("report", "--name", "default").stdout
    assert_refused(two_nodes.ec2ddp("report", "--name", "other", check=False), 1, "no runs")


def test_stopping_a_sweep_starts_none_of_its_queue(two_nodes):
    two_nodes.direct("count.py", "--sweep", "x=1,2,3", "--detach", "--", 0)
    wait_until(lambda: [run["state"] for run in two_nodes.runs()] == ["running", "queued", "queued"])
    two_nodes.ec2ddp("stop")
    assert [(run["state"], bool(run["started"])) for run in two_nodes.runs()] == [
        ("stopped", True),
        ("stopped", False),
        ("stopped", False),
    ]


def test_shards_go_back_together_when_one_was_cut_short(two_nodes):
    output = two_nodes.direct("shards.py", "--checkpoint", "ckpt", "--restarts", 1).stdout
    assert output.count("resuming from 10 10") == 2
    folder = two_nodes.project / two_nodes.ec2ddp("fetch").stdout.strip()
    assert (folder / "node1/incomplete-checkpoint/ckpt/shard1.pt").exists()


def test_a_successful_run_s_checkpoint_is_fetched_as_it_is_from_anywhere(two_nodes):
    (two_nodes.project / "save.py").write_text(
        "import os, sys\nos.makedirs(sys.argv[1], exist_ok=True)\nopen(sys.argv[1] + '/empty.pt', 'w')"
    )
    for path, fetched in (("out/ck", "out/ck"), (two_nodes.state_dir.parent / "ck", "checkpoint/ck")):
        two_nodes.ec2ddp("train", "save.py", "--launcher", "single", "--checkpoint", path, "--", path)
        assert (
            two_nodes.project / two_nodes.ec2ddp("fetch").stdout.strip() / "node0" / fetched / "empty.pt"
        ).exists()


def test_spawned_workers_get_their_grace(two_nodes):
    (two_nodes.project / "parent.py").write_text(
        "import os, signal, time\n"
        "def save(*_): time.sleep(1); print('saved'); os._exit(0)\n"
        "if not os.fork(): signal.signal(signal.SIGTERM, save); print('ready')\n"
        "time.sleep(600)"
    )
    process = two_nodes.start("train", "parent.py", "--launcher", "spawn")
    read_until(process, "ready"), read_until(process, "ready")
    two_nodes.ec2ddp("stop")
    assert process.stdout.read().count("saved") == 2
    assert process.wait(30) == 1


def test_a_resumed_run_is_not_charged_for_its_pause(two_nodes):
    run_id = two_nodes.direct("count.py", "--checkpoint", "mistyped.pt", "--detach").stdout.strip()
    wait_until(lambda: "count 1" in two_nodes.ec2ddp("logs", "--node", 1).stdout)
    two_nodes.ec2ddp("stop")
    [stopped] = two_nodes.runs()
    for node in (0, 1):
        (two_nodes.work(node, run_id) / "finish").touch()
    asked = time.time()
    assert "no node has mistyped.pt" in two_nodes.ec2ddp("resume", run_id[-4:]).stdout
    [run] = two_nodes.runs()
    assert (run["state"], run["started"]) == ("succeeded", stopped["started"])
    assert asked - stopped["ended"] < run["paused_s"] < run["ended"] - stopped["ended"]
    two_nodes.ec2ddp("fetch")
    [reported] = json.loads(two_nodes.ec2ddp("report", run_id[-4:], "--json").stdout)["runs"]
    assert reported["duration_seconds"] == pytest.approx(run["ended"] - run["started"] - run["paused_s"])
