"""The keys of each JSON document. tests/lab/released has those that need EC2.

In json-keys.json, a path lists its `key:kind` pairs. A key without a kind was null.
"""

import signal

from tests.reading import read_until
from tests.released.promises import assert_keys

DIRECT = ("steps.py", "--launcher", "direct")


def checker(laptop):
    def check(case, *args, exit_code=0):
        result = laptop.ec2ddp(*args[:1], "--json", *args[1:], check=False)
        assert result.returncode == exit_code, result.stderr
        return assert_keys(case, result.stdout)

    return check


def test_without_a_cluster(laptop):
    check = checker(laptop)
    check("cost", "cost", "--offline", "--nodes", 2)
    check("cost --compare", "cost", "--compare")
    check("iam-policy", "iam-policy")
    check("up --dry-run, local", "up", "--local", "--dry-run")
    check("run --dry-run, local", "run", *DIRECT, "--local", "--dry-run")
    check("run", "run", *DIRECT, "--local", "--sweep", "fail=0,2", exit_code=7)
    check("report", "report")
    assert check("status, no cluster", "status")["state"] == "absent"


def test_a_cluster(laptop):
    check = checker(laptop)
    check("up, local", "up", "--local", "--nodes", 2)
    check("ls, local", "ls")
    assert check("exec", "exec", "--", "true")["exit_codes"] == {"node0": 0, "node1": 0}
    check("push", "push", "echo.py", "data/echo.py")
    check("doctor", "doctor", "--python", "/absent/python", exit_code=1)
    job = (*DIRECT, "--checkpoint", "last.json")
    extras = ("--setup", "true", "--resume-args=--again", "--hang-timeout", "1h", "--sweep", "lr=1,2")
    assert len(check("train --dry-run", "train", *job, *extras, "--dry-run")["plans"]) == 4

    [run] = check("train", "train", *job, "--sweep", "fail=2", exit_code=7)["runs"]
    check("status, local", "status")
    check("logs", "logs")
    [folder] = check("fetch", "fetch")["folders"]
    assert folder == f"ec2ddp-runs/{run['id']}"
    assert_keys("a fetched run.json", (laptop.project / folder / "run.json").read_text())
    check("resume", "resume")
    check("train --detach", "train", *DIRECT, "--detach", "--", "--pause", 1)
    follower = laptop.start("logs", "--follow")
    read_until(follower, "waiting")
    follower.terminate()
    follower.communicate(timeout=60)
    check("stacks", "stacks")
    board = laptop.start("tensorboard", "--json", "--port", 0)
    assert_keys("tensorboard", read_until(board, "url"))
    board.send_signal(signal.SIGINT)
    board.communicate(timeout=60)
    check("stop", "stop")
    check("resume --detach", "resume", "--detach")
    check("train --enqueue", "train", *DIRECT, "--enqueue")
    assert check("down --dry-run, local", "down", "--dry-run")["dry_run"] is True
    assert check("down, local", "down", "--yes")["dry_run"] is False


def test_a_scheduler(login_node):
    check = checker(login_node)
    job = (*DIRECT, "--sweep", "fail=0,2")
    check("submit --dry-run", "submit", *job, "--dry-run")
    sweep = check("submit", "submit", *job)["sweep"]
    check("status, submitted", "status")
    check("logs, submitted", "logs", sweep, "--follow", exit_code=7)
    check("stop, submitted", "stop", sweep)
    folder = check("fetch, submitted", "fetch", sweep)["folders"][0]
    assert_keys("a fetched run.json, submitted", (login_node.project / folder / "run.json").read_text())
    (login_node.project / "environment.yml").write_text("name: vision\n")
    check("prepare", "prepare")
    check("queue", "queue")
    for command, *args in (["jobs"], ["show", 7], ["queues"], ["nodes"], ["cancel", 7, "--yes"]):
        assert_keys(f"queue {command}", login_node.ec2ddp("queue", command, *args, "--json").stdout)
