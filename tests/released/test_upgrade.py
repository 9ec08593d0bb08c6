"""The last release leaves a local cluster with a queue, and today's command takes it from there."""

import json
import os
from pathlib import Path

import pytest

from ec2ddp.bundled import PACKAGE
from tests.lab.harness import wait_until

GATED = ("gated.py", "--launcher", "direct", "--enqueue")
SOURCE = "node/supervisor/main.py"


def supervisors(laptop):
    """The ids of the processes that supervise the laptop's cluster, each with the source that it runs."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command = (process / "cmdline").read_text()
            if "supervisor" in command and os.readlink(process / "cwd").startswith(str(laptop.root(0))):
                code = Path(command.split("\0")[-2], "ec2ddp")
                found[process.name] = (code / SOURCE).read_text() if code.exists() else None
        except OSError:  # It has ended, or is another user's.
            continue
    return found


def states(laptop):
    return [run["state"] for run in laptop.runs()]


@pytest.fixture
def leave_a_queue(laptop, last_release, tmp_path):
    """Has the release start a run that waits for the file `gate`, and queue another. Returns their ids."""
    if not Path("/proc/self/cwd").exists():
        pytest.skip("finds the supervisor in Linux's /proc")

    def leave(nodes, *flags):
        last_release("up", "--local", "--nodes", nodes)
        going = last_release("train", *GATED, "--", tmp_path / "gate").strip()
        queued = last_release("train", *GATED, *flags, "--", tmp_path).strip()
        log = laptop.root(nodes - 1) / "runs" / going / "log"
        wait_until(lambda: log.exists() and "token of" in log.read_text(), what="the first run to start")
        return going, queued

    return leave


def test_up_replaces_the_supervisor_and_the_queue_goes_on(laptop, leave_a_queue, tmp_path):
    going, queued = leave_a_queue(2)
    old = supervisors(laptop)
    assert set(old.values()) == {(tmp_path / "release/src/ec2ddp" / SOURCE).read_text()}

    [cluster] = json.loads(laptop.ec2ddp("ls", "--json").stdout)["clusters"]
    assert (cluster["provider"], cluster["state"], len(cluster["hosts"])) == ("local", "running", 2)
    assert states(laptop) == ["running", "queued"]
    fetched = laptop.project / "ec2ddp-runs"
    laptop.ec2ddp("fetch", going)
    assert "token of" in (fetched / going / "node1.log").read_text()

    laptop.ec2ddp("up")
    wait_until(lambda: supervisors(laptop) and not old.keys() & supervisors(laptop), 30, "a new supervisor")
    assert set(supervisors(laptop).values()) == {(PACKAGE / SOURCE).read_text()}
    assert states(laptop) == ["running", "queued"]

    (tmp_path / "gate").touch()
    laptop.ec2ddp("logs", queued, "--follow")
    assert [(run["state"], run["attempts"]) for run in laptop.runs()] == [("succeeded", 1)] * 2
    laptop.ec2ddp("fetch", "--all")
    for run_id in (going, queued):
        assert (fetched / run_id / "node1/result.txt").exists()
        assert (fetched / run_id / "node1.log").read_text().count("token of") == 1

    laptop.ec2ddp("down", "--yes")
    assert json.loads(laptop.ec2ddp("status", "--json").stdout)["state"] == "absent"
    assert not laptop.root(0).exists()
    wait_until(lambda: not supervisors(laptop), 10, "the supervisor to end")


def test_up_leaves_a_supervisor_that_holds_secrets(laptop, leave_a_queue, tmp_path):
    laptop.env["TOKEN"] = "hunter2"
    _, queued = leave_a_queue(1, "--secret", "TOKEN")
    del laptop.env["TOKEN"]
    old = supervisors(laptop)

    assert "holds secrets" in laptop.ec2ddp("up").stderr
    assert old and supervisors(laptop) == old

    (tmp_path / "gate").touch()
    assert "token of 7 letters" in laptop.ec2ddp("logs", queued, "--follow").stdout
    assert states(laptop) == ["succeeded"] * 2


def test_down_removes_a_cluster_whose_old_supervisor_is_at_work(laptop, leave_a_queue):
    leave_a_queue(1)
    assert supervisors(laptop)
    laptop.ec2ddp("down", "--yes")
    assert not laptop.root(0).exists()
    wait_until(lambda: not supervisors(laptop), 10, "the supervisor to end")
