"""Spot notices that cost no step, work that is at risk, and replacements that install nothing."""

import re
import sys
import zipfile

import pytest

from tests.lab.ec2.clusters import EMPTY, launches, shrink_disk, status, up, work
from tests.lab.ec2.policy import ADMIN
from tests.lab.ec2.test_unattended import WEBHOOK
from tests.lab.harness import wait_until
from tests.reading import assert_refused, copy_jobs, read_until, steps_by_rank

ASKED = ["asked.py", "--launcher", "direct"]
WHEEL = "own-1-py3-none-any.whl"


def log_on(host, run_id):
    return host.path(work(run_id)).with_name("log")


def write_wheel(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("own.py", "")
        archive.writestr("own-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: own\nVersion: 1\n")
        archive.writestr("own-1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        archive.writestr("own-1.dist-info/RECORD", "")


def started(lab, host, *arguments, flags=()):
    run_id = lab.ec2ddp(
        "train", "-d", *ASKED, *flags, "--", *arguments, cwd=copy_jobs(lab.home)
    ).stdout.strip()
    log = log_on(host, run_id)
    wait_until(lambda: log.exists() and "step 3 " in log.read_text())
    return log


def test_an_attached_run_trains_while_its_replacement_boots_and_installs_nothing(lab):
    hosts = up(lab, "--nodes", 2, "--spot")
    # The wheel lies on node0 alone, which is the node that goes.
    write_wheel(hosts["node0"].path(wheel := f"/home/ubuntu/{WHEEL}"))
    (copy_jobs(lab.home) / "requirements.txt").write_text(f"--no-index\n{wheel}\n")
    (lab.home / "job.py").write_text("import own, asked")
    job = ["job.py", *ASKED[1:], "--requirements", "requirements.txt", "--env", "UNTIL=/tmp/end"]
    train = lab.start_ec2ddp("train", *job, "--", 0, 0.2)
    seen = read_until(train, "rank0] step 3 ")
    hosts["node0"].spot_notice()
    seen += read_until(train, "starting from")
    seen += read_until(train, "rank0] step")
    lab.ec2ddp("stop")
    seen += train.stdout.read()
    train.communicate()
    first, second = sorted(set(map(int, re.findall(r"saved (\d+)", seen))))[:2]
    assert first < second and re.findall(r"rank1\] starting from (\d+)", seen) == ["0", str(second)], seen
    taken = steps_by_rank(seen)[1]
    assert taken == list(range(1, len(taken) + 1)) and seen.count("installing requirements.txt") == 1


@pytest.mark.parametrize("flags", [[], ["--per-node", "*shard*", "--env", "SHARDS=1"]])
@pytest.mark.soak
def test_the_nodes_that_stay_take_a_save_that_the_store_has_no_time_for(lab, flags):
    lab.ec2ddp("account", "init", "--yes", env=ADMIN)
    hosts = up(lab, "--nodes", 2, "--spot", "--unattended")
    log = started(lab, hosts["node0"], 60, 0.3, 20_000_000, flags=flags)
    limit = (
        "ip saddr " + hosts["node1"].private_ip + " meta length gt 600 limit rate over 100 kbytes/second drop"
    )
    hosts["bastion"].nft(f"table ip f {{ chain c {{ type filter hook input priority 0; {limit}; }}; }}")
    hosts["node1"].spot_notice(30)
    wait_until(lambda: "nodes that stay hold the last save" in log.read_text())
    lab.wait_state(hosts["node1"].name, "terminated")
    lab.ec2ddp("logs", "--follow")
    assert steps_by_rank(log.read_text())[0] == list(range(1, 61)), log.read_text()
    assert status(lab)["runs"][0]["attempts"] == 2


def test_advice_to_move_brings_one_checkpoint_and_the_job_goes_on(lab):
    hosts = up(lab, "--nodes", 2, "--spot")
    log = started(lab, hosts["node0"], 10**6)
    hosts["node1"].recommend_rebalance()
    wait_until(lambda: status(lab)["runs"][0]["saves"])
    [step] = re.findall(r"saved (\d+)", log.read_text())
    wait_until(lambda: f"step {int(step) + 30} " in log.read_text())
    assert log.read_text().count("] saved") == 1 and len(launches(lab)) == 2


def test_a_checkpoint_that_the_store_cannot_keep_is_reported_at_its_first_save(lab):
    hosts = up(lab)
    shrink_disk(hosts["bastion"], 20)
    job = [*ASKED, "-d", "--save-every", "3s", "--", 10**6, 0.1, 30_000_000]
    lab.ec2ddp("train", *job, cwd=copy_jobs(lab.home))
    risk = wait_until(lambda: status(lab)["runs"][0]["risk"])
    assert "no save can be stored" in risk and "--bastion-disk" in risk
    assert "is at risk: its checkpoint has 30 MB" in lab.ec2ddp("status").stdout


@pytest.mark.parametrize("is_allowed", [True, False])
def test_up_proves_the_bastion_s_role(lab, is_allowed):
    lab.ec2ddp("account", "init", "--yes", env=ADMIN)
    assert lab.client("iam").get_role(RoleName="AWSServiceRoleForEC2Spot")
    if not is_allowed:
        lab.fail("RunInstances", "UnauthorizedOperation", 100, skip=2, status=403)
    done = lab.ec2ddp("up", "--yes", "--unattended", check=is_allowed)
    assert {call.params["DryRun"] for call in lab.calls if call.action == "RunInstances" and call.role} == {
        True
    }
    if not is_allowed:
        assert_refused(done, 1, "could not replace a node", "account init")
        assert all(lab.inventory()[kind] == {} for kind in EMPTY)


@pytest.mark.soak
def test_a_later_cluster_gets_the_environment_from_the_bucket(account):
    write_wheel(account.home / WHEEL)
    (account.home / "requirements.txt").write_text(f"--no-index\n./{WHEEL}\n")
    job = ["--command", "python -c 'import own'", "--yes", "--no-bastion", "--store", "s3://ec2ddp-team"]
    first, second = (account.ec2ddp("run", *job).stdout for _ in range(2))
    assert "installing requirements.txt" in first and "installing" not in second
    assert "copying the environment" in second


@pytest.mark.soak
def test_the_deadline_costs_no_step_and_a_risk_reaches_the_webhook(lab):
    posts = lab.popen([sys.executable, "-c", WEBHOOK])
    hosts = up(lab, "--ttl", "70s")
    shrink_disk(hosts["bastion"], 20)
    job = [*ASKED, "-d", "--notify", "--save-every", "10s", "--", 10**6, 0.1, 30_000_000]
    env = {"EC2DDP_NOTIFY_URL": f"http://{lab.laptop_ip}:8080/hook"}
    log = log_on(hosts["node0"], lab.ec2ddp("train", *job, cwd=copy_jobs(lab.home), env=env).stdout.strip())
    read_until(posts, "is at risk: its checkpoint has 30 MB")
    read_until(posts, "reached its deadline")
    assert int(re.findall(r"saved (\d+)", text := log.read_text())[-1]) == steps_by_rank(text)[0][-1]


@pytest.mark.soak
def test_an_attached_run_that_ends_within_its_notice_waits_for_no_node(lab):
    hosts = up(lab, "--spot")
    train = lab.start_ec2ddp("train", *ASKED, "--", 100, cwd=copy_jobs(lab.home))
    read_until(train, "step 3 ")
    lab.set_capacity("g4dn.xlarge", "*", 0)
    hosts["node0"].spot_notice()
    said = train.communicate(timeout=90)[1]
    assert train.returncode == 0 and "Launching 1" in said, said
