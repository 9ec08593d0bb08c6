"""Spot nodes that are reclaimed, nodes that vanish, and clusters that grow and shrink."""

import re

import pytest

from ec2ddp.core.rpc.wire import SILENCE_S
from tests.lab.ec2.clusters import launches, status, up, work
from tests.lab.harness import wait_until
from tests.reading import assert_refused, copy_jobs, read_until

SAVER = ["saver.py", "--launcher", "direct", "--checkpoint", "ckpt/last.pt", "--env", "STEP_S=2.5"]


def test_a_reclaimed_head_is_replaced_and_the_run_goes_on(lab):
    hosts = up(lab, "--nodes", 2, "--spot", "--budget", 10)
    before = status(lab)
    process = lab.start_ec2ddp("train", *SAVER, "--env", "HOLD_AFTER=5", "--", 6, cwd=copy_jobs(lab.home))
    seen = read_until(process, "[node0 rank0] step 2")
    hosts["node0"].spot_notice()
    mirrored = hosts["bastion"].path("/home/ubuntu/ec2ddp/mirror/node0/runs")
    wait_until(lambda: any("interrupted" in path.read_text() for path in mirrored.glob("*/state.json")), 60)
    (lab.home / "saver.py").write_text("raise SystemExit('edited after the run began')")
    hosts["node0"].vanish()
    seen += process.stdout.read()
    said = process.stderr.read()
    assert process.wait() == 0, seen + said
    assert "AWS is reclaiming the spot node node0" in said
    *_, resumed, also = re.findall(r"starting from (\d)", seen)
    assert resumed == also and int(resumed) >= 2
    assert re.findall(r"rank0\] step (\d)", seen) == list("123456")
    first, _, replacement = (call.params for call in launches(lab))
    assert (replacement["MinCount"], replacement["ImageId"]) == (1, first["ImageId"])
    assert replacement["NetworkInterfaces"] == first["NetworkInterfaces"]
    after = status(lab)
    assert after["deadline"] == before["deadline"] and after["spent_usd"] > before["spent_usd"]
    assert [run["state"] for run in after["runs"]] == ["succeeded"]


def test_with_no_notice_and_no_laptop_the_store_has_the_work(lab):
    hosts = up(lab, "--spot")
    copy_jobs(lab.home)
    job = [*SAVER, "--env", "HOLD_AFTER=3", "--mirror-every", "1s"]
    run_id = lab.ec2ddp("train", *job, "--detach", "--", 4).stdout.strip()
    wait_until(lambda: status(lab)["runs"][0]["saves"])
    hosts["node0"].vanish()
    now = status(lab)
    assert (now["state"], now["runs"][0]["state"]) == ("degraded", "interrupted")
    lab.ec2ddp("fetch")
    assert (lab.home / "ec2ddp-runs" / run_id / "node0/ckpt/last.pt").exists()
    output = lab.ec2ddp("resume", "--yes").stdout
    assert re.search(r"starting from [123]", output) and "step 4" in output


@pytest.mark.parametrize("lost", ["node0", "node1"])
def test_a_vanished_node_ends_the_run_on_the_other_without_the_laptop(lab, lost):
    hosts = up(lab, "--nodes", 2)
    run_id = lab.ec2ddp(
        "train", "count.py", "--launcher", "direct", "-d", cwd=copy_jobs(lab.home)
    ).stdout.strip()
    [survivor] = [hosts[name] for name in ("node0", "node1") if name != lost]
    wait_until(lambda: "count 1" in survivor.path(work(run_id)).with_name("log").read_text())
    hosts[lost].vanish()
    # The wait is too short for the fallback of a silent connection.
    wait_until(lambda: survivor.run("pgrep -f '[c]ount.py'", check=False).returncode == 1, SILENCE_S - 8)
    assert_refused(
        lab.ec2ddp("logs", "--follow", check=False), 1, "was interrupted", f"{lost} was lost", "resume"
    )
    lab.ec2ddp("resume", "--yes", "--detach")
    assert status(lab)["runs"][0]["state"] == "running"


def test_growing_and_shrinking_keep_the_other_nodes_and_the_pushed_data(lab):
    first = up(lab, "--no-bastion")
    (lab.home / "data.txt").write_text("pushed")
    lab.ec2ddp("push", "data.txt", "~/sets/")
    grown = up(lab, "--nodes", 3)
    assert grown["node0"].name == first["node0"].name
    assert lab.ec2ddp("exec", "--", "cat sets/data.txt").stdout.count("pushed") == 3
    assert [len(instance["SecurityGroups"]) for instance in lab.instances()] == [2, 1, 1]
    (lab.home / "make.py").write_text("open('model.bin', 'w')")
    lab.ec2ddp("train", "make.py", "--launcher", "direct")
    asked = lab.ec2ddp("up", "--nodes", 2, check=False)
    assert_refused(asked, 2, "on node2: model.bin")
    assert "on node1" not in asked.stderr
    lab.set_capacity("g4dn.xlarge", "*", 3)
    assert_refused(lab.ec2ddp("up", "--nodes", 4, "--yes", check=False), 1, "No capacity")
    assert status(lab)["state"] == "running"
    assert [host.name for host in up(lab, "--nodes", 2).values()] == [
        grown["node0"].name,
        grown["node1"].name,
    ]
    lab.wait_state(grown["node2"].name, "terminated")


def test_the_live_view_goes_on_while_a_node_is_silent(lab):
    hosts = up(lab, "--nodes", 2)
    watching = lab.start_ec2ddp("status", "--watch")
    read_until(watching, "node1")
    hosts["node1"].nft("table ip f { chain c { type filter hook input priority 0; policy drop; }; }")
    frames = read_until(watching, "node1  silent").split("Cluster")
    assert len(frames) > 3 and "node0  silent" not in frames[-1]
    hosts["node1"].vanish()
    assert "is degraded" in read_until(watching, "node1  missing")


def test_a_shutdown_is_neither_a_failure_nor_a_success_of_the_job(lab):
    """It signals the job at the same time as its runner."""
    node = up(lab)["node0"]
    for flags, script in [
        ([], "echo waiting; exec sleep 600"),
        ([], "trap 'exit 0' TERM; echo waiting; sleep 600 & wait"),
        (["--setup", "echo waiting; exec sleep 600"], "true"),
    ]:
        process = lab.start_ec2ddp("train", "--command", script, *flags)
        read_until(process, "] waiting")
        node.reboot()
        said = process.stderr.read()
        assert process.wait() == 1 and ": node0 was shut down" in said, said
