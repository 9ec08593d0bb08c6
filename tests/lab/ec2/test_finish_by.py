"""Runs with a finish time: on spot where there is some, and on-demand where it must be."""

import json
import re
import sys
import time

import pytest

from tests.lab.ec2.clusters import EMPTY, launches, status, up
from tests.lab.ec2.test_unattended import QUEUE, WEBHOOK, await_log, left_on_ec2, log_of, nodes
from tests.lab.harness import wait_until
from tests.reading import assert_refused, read_until, steps_by_rank

ASKED = ["asked.py", "--launcher", "direct"]
KIND, STORE = "g4dn.xlarge", ["--store", "s3://ec2ddp-team"]
FALLBACK = ["--spot", "--fallback", "on-demand"]


def set_spot(lab, count):
    lab.set_capacity(KIND, "*", count, spot=True)


def markets(lab):
    return sorted(node.get("InstanceLifecycle", "on-demand") for node in nodes(lab))


def bastion_of(lab):
    [found] = [one for one in lab.instances() if one not in nodes(lab) and "bastion" in str(one["Tags"])]
    return lab.host(found["InstanceId"])


def node_hosts(lab):
    return [lab.host(node["InstanceId"]) for node in nodes(lab)]


def has_step(lab, run_id, step):
    logs = [host.path(log_of(run_id)) for host in node_hosts(lab)]
    return any(log.exists() and f"] step {step} " in log.read_text() for log in logs)


def guard_deadline(host):
    return json.loads(host.run("cat /run/ec2ddp/guard.json").stdout)["deadline"]


def listen(lab):
    lab.env["EC2DDP_NOTIFY_URL"] = f"http://{lab.laptop_ip}:8080/hook"
    return lab.popen([sys.executable, "-c", WEBHOOK])


def assert_no_step_twice(lab, steps):
    for taken in steps_by_rank(lab.ec2ddp("logs").stdout):
        assert taken == sorted(set(taken)) and taken[-1] == steps


@pytest.mark.soak
def test_a_shortened_night_with_the_laptop_cut_off(account):
    """100 s of work, due in 6 minutes. Spot goes for longer than can be waited, and then returns."""
    lab, steps = account, 500
    flags = [
        "--nodes",
        2,
        "--spot",
        "--finish-by",
        "6m",
        "--steps",
        steps,
        "--budget",
        5,
        "--detach",
        "--yes",
    ]
    started = lab.ec2ddp("run", *ASKED, *flags, *STORE, "--", steps, 0.2)
    assert (
        re.search(r"Finish by .*, which is in [56]m", started.stderr) and "an hour is $1.2" in started.stderr
    )
    run_id, deadline = started.stdout.strip(), status(lab)["deadline"]
    lab.cut_laptop()
    log = bastion_of(lab).path(f"{QUEUE}/log")
    try:
        wait_until(lambda: has_step(lab, run_id, 40))
        set_spot(lab, 0)
        for host in node_hosts(lab):
            host.spot_notice(15)
        wait_until(lambda: not nodes(lab))
        lost_at = time.time()
        wait_until(lambda: markets(lab) == ["on-demand"] * 2, 240)
        waited_s = time.time() - lost_at
        wait_until(lambda: "has recovered" in log.read_text())
        set_spot(lab, None)
        wait_until(lambda: log.read_text().count("has recovered") == 2, 90)
        assert markets(lab) == ["spot"] * 2
    finally:
        print(log.read_text())
    wait_until(lambda: not lab.instances(), 180)
    lab.restore_laptop()

    after = status(lab)
    [run] = after["runs"]
    assert (run["state"], run["lost_steps"], run["attempts"]) == ("succeeded", 0, 3) and waited_s > 60
    assert run["ended"] < run["finish_by"] and after["deadline"] == deadline
    assert min(run["market_hours"].values()) > 0 and run["cost_usd"] < after["spent_usd"] < 0.1
    assert re.search(r"node-hours on spot and .* on-demand alone", lab.ec2ddp("logs").stderr)
    assert_no_step_twice(lab, steps)
    assert not [call for call in lab.calls if call.error == "UnauthorizedOperation"]
    lab.ec2ddp("down", "--yes")
    assert left_on_ec2(lab) == EMPTY


def test_on_demand_fills_in_and_makes_way_for_spot(account):
    lab, posts = account, listen(account)
    hosts = up(lab, "--nodes", 2, *FALLBACK, "--unattended", "--budget", 5)
    job = [*ASKED, "--notify", "--finish-by", "2h", "--steps", 10**6, "--", 10**6, 0.2]
    run_id = lab.ec2ddp("train", "--enqueue", *job).stdout.strip()
    await_log(hosts["node0"], log_of(run_id), "step 3 ")
    assert "past its finish time" in (late := read_until(posts, "cannot end in time")) and "up to $" in late
    assert "cannot end in time: by a first estimate" in lab.ec2ddp("status").stdout
    lab.ec2ddp("stop")

    run_id = lab.ec2ddp("train", "--enqueue", *ASKED, "--notify", "--", 10**6, 0.1).stdout.strip()
    await_log(hosts["node0"], log_of(run_id), "step 3 ")
    set_spot(lab, 0)
    hosts["node1"].spot_notice()
    read_until(posts, "with 1 spot and 1 on-demand nodes")
    assert [host["market"] for host in status(lab)["hosts"]] == ["on-demand", "spot", "on-demand"]
    [stand_in] = [call.params for call in launches(lab) if call.role and not call.error]
    assert stand_in["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert {"node g4dn.xlarge", "spot node g4dn.xlarge"} <= {
        line["item"] for line in json.loads(lab.ec2ddp("cost", "--json").stdout)["lines"]
    }
    set_spot(lab, None)
    assert "saved to change the market" in read_until(posts, "with 2 spot nodes")
    wait_until(lambda: markets(lab) == ["spot"] * 2 and status(lab)["runs"][1]["state"] == "running")
    assert status(lab)["runs"][1]["lost_steps"] == 0
    taken = steps_by_rank(hosts["node0"].path(log_of(run_id)).read_text())[0]
    assert taken == list(range(1, len(taken) + 1))


OWN_CHECKPOINTS = """
import os, time, torch
weight, first = torch.zeros(1, requires_grad=True), 0
optimizer = torch.optim.SGD([weight], 0.1)
if os.path.exists("last.pt"):
    first = torch.load("last.pt")["step"]
for step in range(first + 1, 10**6):
    time.sleep(0.02)
    weight.sum().backward()
    optimizer.step()
    print("step", step, time.time())
    if step % 150 == 0 and os.environ["RANK"] == "0":
        torch.save({"step": step}, "last.pt")
"""


@pytest.mark.soak
def test_a_script_that_cannot_be_asked_is_moved_at_its_own_checkpoint(account):
    lab = account
    set_spot(lab, 0)
    bastion = up(lab, "--nodes", 2, *FALLBACK, "--unattended")["bastion"]
    assert markets(lab) == ["on-demand"] * 2
    (lab.home / "own.py").write_text(OWN_CHECKPOINTS)
    lab.ec2ddp("train", "--enqueue", "own.py", "--launcher", "direct")
    wait_until(lambda: status(lab)["runs"][0]["saves"])
    set_spot(lab, None)
    await_log(bastion, f"{QUEUE}/log", "has recovered")
    wait_until(lambda: (run := status(lab)["runs"][0])["step"] % 150 > 20 and run["attempts"] == 2)
    lab.ec2ddp("stop")
    assert markets(lab) == ["spot"] * 2 and status(lab)["runs"][0]["lost_steps"] == 0
    taken = steps_by_rank(lab.ec2ddp("logs").stdout)[0]
    assert taken == list(range(1, len(taken) + 1))


@pytest.mark.soak
def test_a_run_that_comes_to_no_save_keeps_its_nodes_and_their_deadline(account):
    lab = account
    set_spot(lab, 0)
    hosts = up(lab, *FALLBACK, "--unattended")
    (lab.home / "deaf.py").write_text(
        "import ec2ddp_job, time\nec2ddp_job.should_save()\n"
        "while True:\n    ec2ddp_job.step()\n    time.sleep(0.1)"
    )
    lab.ec2ddp("train", "--enqueue", "deaf.py", "--launcher", "direct")
    set_spot(lab, None)
    wait_until(lambda: markets(lab) == ["on-demand", "spot"])
    log = hosts["bastion"].path(f"{QUEUE}/log")
    wait_until(lambda: "has not come to a save" in log.read_text(), 200)
    now = status(lab)
    assert markets(lab) == ["on-demand"] and (now["runs"][0]["state"], now["runs"][0]["attempts"]) == (
        "running",
        1,
    )
    assert guard_deadline(hosts["node0"]) == now["deadline"]


@pytest.mark.soak
def test_with_time_to_spare_on_demand_nodes_are_let_go_once_the_pace_is_known(account):
    lab = account
    set_spot(lab, 0)
    lab.ec2ddp("run", *ASKED, "--spot", "--finish-by", "20h", "--steps", 1200, "-d", "--yes", "--", 1200, 0.2)
    assert 20 * 3600 < status(lab)["seconds_left"] < 22 * 3600
    wait_until(lambda: "It waits for spot for up to 19h" in lab.ec2ddp("status").stdout, 90)
    wait_until(lambda: not nodes(lab))
    assert "is due by" in lab.ec2ddp("status").stdout
    log = bastion_of(lab).path(f"{QUEUE}/log")
    assert "x on-demand" not in log.read_text().partition(" started on ")[2]
    lab.fail("DescribeImages", "Unavailable", 8, status=503)  # As many as one call tries.
    set_spot(lab, None)
    wait_until(lambda: "with 1 spot node" in log.read_text(), 240)
    assert "AWS refused DescribeImages" in log.read_text()
    lab.ec2ddp("down", "--yes")
    assert left_on_ec2(lab) == EMPTY


@pytest.mark.soak
@pytest.mark.parametrize("loss", ["spot_notice", "vanish"])
def test_with_no_time_for_another_loss_all_nodes_leave_spot(account, loss):
    lab = account
    hosts = up(lab, "--nodes", 2, *FALLBACK, "--unattended")
    job = [*ASKED, "--finish-by", "70s", "--steps", 300, "--", 300, 0.2]
    run_id = lab.ec2ddp("train", "--enqueue", *job).stdout.strip()
    await_log(hosts["node0"], log_of(run_id), "step 30 ")
    getattr(hosts["node1"], loss)()
    await_log(hosts["bastion"], f"{QUEUE}/log", "with 2 on-demand nodes")
    lab.ec2ddp("logs", "--follow")
    assert markets(lab) == ["on-demand"] * 2 and status(lab)["runs"][0]["attempts"] == 2
    if loss == "spot_notice":
        assert_no_step_twice(lab, 300)


def test_the_bastion_waits_for_the_first_nodes(account):
    lab = account
    lab.set_capacity(KIND, "*", 0)
    tags = [word for number in range(9) for word in ("--tag", f"key{number}=value")]
    flags = ["--nodes", 2, "--detach", "--wait", "3h", "--ttl", "1h", "--yes", *STORE, *tags]
    started = lab.ec2ddp("run", *ASKED, *flags, "--env", "UNTIL=/tmp/end", "--", 5)
    assert "the bastion waits for them until" in started.stderr and not nodes(lab)
    before = status(lab)
    assert (
        before["deadline"] == before["wait_until"] + 3600 and 3.9 * 3600 < before["seconds_left"] < 4 * 3600
    )
    assert_refused(lab.ec2ddp("extend", "1h", "--yes", check=False), 1, "still waits")
    lab.cut_laptop()
    lab.set_capacity(KIND, "*", None)
    wait_until(lambda: has_step(lab, started.stdout.strip(), 5), 120)
    lab.restore_laptop()

    after, hosts = status(lab), [bastion_of(lab), *node_hosts(lab)]
    assert after["wait_until"] is None and 3400 < after["seconds_left"] < 3600
    guards = {guard_deadline(host) for host in hosts}
    assert guards == {after["deadline"]} and all(node["Placement"]["GroupName"] for node in nodes(lab))
    lab.ec2ddp("extend", "5h", "--yes")
    assert status(lab)["deadline"] == after["deadline"] + 5 * 3600
    assert max(len(pair["Tags"]) for pair in lab.client("ec2").describe_key_pairs()["KeyPairs"]) <= 50


@pytest.mark.soak
def test_a_wait_that_comes_to_nothing_ends_the_bill_and_keeps_the_run(account):
    lab, posts = account, listen(account)
    lab.set_capacity(KIND, "*", 0)
    lab.ec2ddp("run", *ASKED, "--detach", "--wait", "30s", "--budget", 3, "--notify", "--yes", "--", 5)
    bastion = bastion_of(lab)
    read_until(posts, "no nodes could be had")
    lab.wait_state(bastion.name, "stopped")
    lab.set_capacity(KIND, "*", None)
    assert "digest" in lab.ec2ddp("resume", "--yes").stdout


@pytest.mark.soak
def test_a_capacity_block_is_waited_for_and_its_end_bounds_the_deadline(account):
    lab = account
    block = lab.add_capacity_block(KIND, "us-west-2b", 1, 40, 2 * 3600)
    flags = ["--capacity-reservation", block, "--yes"]
    assert_refused(lab.ec2ddp("up", *flags, check=False), 2, "starts at", "--wait 1h")
    assert_refused(lab.ec2ddp("run", *ASKED, *flags, "-d", "--wait", "1s", check=False), 2, "starts at")
    run_id = lab.ec2ddp("run", *ASKED, *flags, "-d", "--", 10**6).stdout.strip()
    assert not nodes(lab)
    wait_until(lambda: has_step(lab, run_id, 5), 150)
    assert markets(lab) == ["capacity-block"] and 80 * 60 < status(lab)["seconds_left"] < 86 * 60
    assert_refused(lab.ec2ddp("extend", "1h", "--yes", check=False), 1, "must leave their Capacity Block")


def test_a_fallback_needs_spot_and_both_quotas(api_lab):
    assert_refused(api_lab.ec2ddp("up", "--yes", *FALLBACK[1:], check=False), 2, "Add --spot")
    for code, market in (("L-DB2E81BA", "on-demand"), ("L-3819A6DF", "spot")):
        api_lab.set_quota(code, 4)
        refused = api_lab.ec2ddp("up", "--yes", "--nodes", 2, *FALLBACK, check=False)
        assert_refused(refused, 1, f"needs 8 {market} G and VT vCPUs")
        api_lab.set_quota(code, 8)
    (api_lab.home / "job.py").touch()
    past = api_lab.ec2ddp("run", "job.py", "--yes", "--finish-by", "2020-01-01 08:00", check=False)
    assert_refused(past, 2, "has passed")
    assert api_lab.inventory() == EMPTY


@pytest.mark.soak
def test_an_attached_command_takes_on_demand_nodes_only_with_consent(account):
    lab = account
    hosts = up(lab, "--spot")
    lab.ec2ddp("up", "--yes", "--fallback", "on-demand")
    train = lab.start_ec2ddp("train", *ASKED, "--", 150)
    read_until(train, "step 3 ")
    set_spot(lab, 0)
    hosts["node0"].spot_notice()
    assert "node-hours on spot" in train.communicate(timeout=90)[1] and markets(lab) == ["on-demand"]
    lab.ec2ddp("up", "--yes", "--fallback", "off")
    assert_refused(lab.ec2ddp("up", "--yes", "--nodes", 2, check=False), 1, "No capacity")
