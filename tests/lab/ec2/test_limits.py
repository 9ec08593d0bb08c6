"""Deadlines that the machines keep by themselves."""

import json
import subprocess
import time

import pytest

from tests.lab.ec2.clusters import EMPTY, status, up, work
from tests.lab.harness import wait_until
from tests.reading import assert_refused, copy_jobs, read_until


def guard_limits(host):
    return json.loads(wait_until(lambda: host.run("cat /run/ec2ddp/guard.json", check=False).stdout))


def wait_for_all(lab, state):
    wait_until(lambda: {i["State"]["Name"] for i in lab.instances()} == {state}, 120, f"all to be {state}")


def launch_and_walk_away(lab, hosts, *flags):
    """No login ever succeeds, so the hosts know only what their user data says."""
    lab.break_sshd()
    process = lab.start_ec2ddp("up", "--yes", *flags)
    wait_until(lambda: len(lab.instances()) == hosts, 60)
    process.kill()


def test_the_deadline_holds_with_no_command_and_no_ssh(lab):
    asked = time.time()
    launch_and_walk_away(lab, 3, "--nodes", 2, "--ttl", "25s")
    wait_for_all(lab, "stopped")
    assert time.time() >= asked + 25
    lab.break_sshd(False)
    stopped = status(lab)
    assert stopped["state"] == "stopped" and round(stopped["hourly_usd"], 4) == round(230 * 0.08 / 730, 4)
    hosts = up(lab, "--ttl", "1h")
    assert all(guard_limits(host)["deadline"] > time.time() + 3000 for host in hosts.values())


def test_a_reboot_neither_moves_nor_disarms_the_limits(lab):
    launch_and_walk_away(lab, 1, "--no-bastion", "--ttl", "2h", "--idle", "30m")
    node = lab.host(lab.instances()[0]["InstanceId"])
    limits = guard_limits(node)
    assert limits["idle_s"] == 1800 and limits["deadline"] > time.time() + 3600
    node.run("echo precious >result.txt")
    node.reboot()
    assert guard_limits(node) == limits
    due = json.dumps(limits | {"deadline": int(time.time())})
    node.run("mkdir -p ec2ddp && cat >ec2ddp/limits.json", input=due)
    wait_for_all(lab, "stopped")
    lab.break_sshd(False)
    up(lab, "--ttl", "1h")
    assert lab.ec2ddp("exec", "--", "cat", "result.txt").stdout == "[node0] precious\n"


def test_a_run_gets_sigterm_at_the_deadline_and_its_results_can_be_fetched(lab):
    up(lab, "--nodes", 2, "--no-bastion")
    run_id = lab.ec2ddp(
        "train", "count.py", "--launcher", "direct", "-d", cwd=copy_jobs(lab.home)
    ).stdout.strip()
    wait_until(lambda: lab.ec2ddp("logs").stdout.count("count 1\n") == 2)
    lab.ec2ddp("up", "--ttl", "10s", "--yes")
    wait_for_all(lab, "stopped")
    assert_refused(lab.ec2ddp("fetch", check=False), 1, "`ec2ddp up` starts it")
    up(lab, "--ttl", "1h")
    lab.ec2ddp("fetch")
    assert (lab.home / "ec2ddp-runs" / run_id / "node1/saved-on-sigterm").read_text() == "1"
    [run] = status(lab)["runs"]
    assert run["state"] == "interrupted" and "deadline" in run["reason"]


def test_a_run_or_a_login_keeps_the_whole_cluster_from_idling(lab):
    hosts = up(lab, "--nodes", 2, "--ttl", "off", "--on-deadline", "terminate")
    copy_jobs(lab.home)
    run_id = lab.ec2ddp("train", "count.py", "--launcher", "single", "--env", "RANK=0", "-d").stdout.strip()
    up(lab, "--idle", "8s")
    time.sleep(12)
    assert [lab.state(host.name) for host in hosts.values()] == ["running"] * 3
    login = lab.start_ec2ddp("ssh", "bastion", "--", "sh", "-c", "echo in; read _", stdin=subprocess.PIPE)
    read_until(login, "in")
    hosts["node0"].write(f"{work(run_id)}/finish", "")
    time.sleep(14)
    assert [lab.state(host.name) for host in hosts.values()] == ["running"] * 3
    login.communicate("\n", timeout=60)
    assert login.returncode == 0
    wait_until(lambda: not lab.instances(), 60)
    assert lab.inventory()["volumes"] == {}


def test_extend_moves_every_host_s_deadline_but_not_past_the_budget(lab):
    hosts = up(lab, "--ttl", "1h", "--budget", 3)
    first = status(lab)["deadline"]
    assert_refused(lab.ec2ddp("extend", "9h", "--yes", check=False), 1, "budget of $3.00")
    lab.ec2ddp("extend", "9h", "--budget", 10, "--yes")
    assert [guard_limits(host)["deadline"] for host in hosts.values()] == [first + 9 * 3600] * 2
    now = status(lab)
    assert (now["deadline"], now["budget_usd"]) == (first + 9 * 3600, 10)


def test_run_removes_the_cluster_only_once_it_has_the_results(lab):
    (copy_jobs(lab.home) / "make.py").write_text("open('model.bin', 'w').write('weights')")
    job = ["run", "--launcher", "single", "--no-bastion", "--yes"]
    lab.ec2ddp(*job, "make.py", "--to", "first")
    assert next(lab.home.glob("first/*/node0/model.bin")).read_text() == "weights"
    assert lab.inventory() == EMPTY
    (lab.home / "make.py").write_text("import os; os.close(os.open('model.bin', os.O_CREAT, 0))")
    assert_refused(
        lab.ec2ddp(*job, "make.py", check=False), 1, "model.bin cannot be read", "not fetched", "stopped"
    )
    wait_for_all(lab, "stopped")


@pytest.mark.soak
def test_an_idle_stop_is_metered_by_the_hosts_own_word(lab):
    """AWS gives no time for it, so until the restart the amount is only a bound."""
    up(lab, "--no-bastion", "--price", 3600, "--budget", 3000)
    up(lab, "--idle", "4s")
    wait_for_all(lab, "stopped")
    early = status(lab)
    time.sleep(45)
    late = status(lab)
    assert late["spent_is_bound"] and late["spent_usd"] > early["spent_usd"] + 44
    started = time.time()
    corrected = json.loads(lab.ec2ddp("up", "--idle", "1h", "--yes", "--json").stdout)
    assert not corrected["spent_is_bound"]
    assert corrected["spent_usd"] - (time.time() - started) < late["spent_usd"] - 10


def test_run_keeps_a_cluster_whose_node_cannot_be_asked(lab):
    (lab.home / "off.py").write_text(
        "import os; open('model.bin', 'w'); os.system('sudo poweroff; sleep 60')"
    )
    result = lab.ec2ddp("run", "off.py", "--launcher", "single", "--yes", check=False)
    assert_refused(result, 1, "not fetched")
    wait_for_all(lab, "stopped")
    assert "could not be checked" in lab.ec2ddp("down", "--yes").stderr
