"""All of a large instance: its network cards and its NVMe disks."""

import json

import pytest

from ec2ddp.clusters.providers.ec2.roles import SUPERVISOR_PROFILE
from tests.lab.ec2.clusters import EMPTY, requests, status, up
from tests.lab.ec2.policy import ADMIN, SIMULATOR, STATEMENTS, distinct, role_policies, simulated
from tests.lab.harness import wait_until
from tests.reading import assert_refused, read_until

P4D = ("--instance-type", "p4d.24xlarge", "--efa")
NCCL = """import os
with open(os.environ["NCCL_DEBUG_FILE"].replace("%p", str(os.getpid())), "w") as log:
    log.write(f"NCCL INFO NET/OFI Selected provider is {os.environ['PROVIDER']} (found 4 nics)\\n")
    log.write("NCCL INFO Using network Libfabric\\n")
"""
SAVES_AND_WAITS = """import os, time
if not os.path.exists("ckpt"):
    open("ckpt", "w").write("1")
    print("saved")
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("instance_type", "first", "further", "mibps"),
    [("g6e.8xlarge", "efa", 0, 250), ("p5.48xlarge", "efa", 31, 750), ("p6-b300.48xlarge", None, 16, 750)],
)
def test_every_card_is_attached_in_the_layout_of_its_type(api_lab, instance_type, first, further, mibps):
    [request] = requests(api_lab, "--instance-type", instance_type, "--efa", "--no-bastion")["RunInstances"]
    cards = [
        (c.get("NetworkCardIndex", 0), c["DeviceIndex"], c.get("InterfaceType"))
        for c in request["NetworkInterfaces"]
    ]
    assert cards == [(0, 0, first), *((card + 1, 1, "efa-only") for card in range(further))]
    assert request["BlockDeviceMappings"][0]["Ebs"]["Throughput"] == mibps


def test_nodes_with_several_cards_get_addresses_and_a_run_says_what_nccl_chose(lab):
    hosts = up(lab, "--nodes", 2, "--no-bastion", *P4D)
    assert all(host.public_ip for host in hosts.values())
    assert len(lab.inventory()["interfaces"]) == 8 and "addresses" not in lab.inventory()
    assert (status(lab)["efas"], status(lab)["gbit_per_s"]) == (4, 400)
    (lab.home / "job.py").write_text(NCCL)
    for provider, network, said in [
        ("efa", "efa", "NCCL uses EFA"),
        ("tcp", "sockets", "fallen back to sockets"),
    ]:
        done = lab.ec2ddp("train", "job.py", "--launcher", "direct", "--env", f"PROVIDER={provider}")
        assert said in done.stdout and status(lab)["runs"][-1]["network"] == network
    checks = json.loads(lab.ec2ddp("doctor", "--json", check=False).stdout)["checks"]
    assert [(c["status"], c["detail"]) for c in checks if c["name"] == "efa devices"] == [
        ("failed", "node0 has 0 of 4; node1 has 0 of 4")
    ]
    lab.ec2ddp("down", "--yes")
    assert lab.inventory() == EMPTY


def test_too_few_elastic_ips_leave_nothing(api_lab):
    api_lab.refuse_late_addresses()
    assert_refused(
        api_lab.ec2ddp("up", "--yes", "--nodes", 6, *P4D, check=False), 1, "Elastic IP", "--private"
    )
    assert api_lab.inventory() == EMPTY


@pytest.mark.soak
def test_a_supervisor_replaces_such_a_node_with_its_tags_and_iam_allows_every_call(lab, needs):
    needs(SIMULATOR.exists(), "scripts/lab-packages installs iam-simulate")
    lab.ec2ddp("account", "init", "--yes", "--tag", "CostCenter=vision", env=ADMIN)
    assert {"Key": "CostCenter", "Value": "vision"} in lab.client("iam").get_role(
        RoleName=SUPERVISOR_PROFILE
    )["Role"]["Tags"]
    lab.refuse_late_addresses(), lab.demand_tags("CostCenter")
    assert_refused(lab.ec2ddp("up", "--yes", check=False), 1, "--tag")
    flags = ("--unattended", "--spot", "--when-done", "stop", "--tag", "CostCenter=vision & <more>")
    hosts = up(lab, *P4D, *flags)
    (lab.home / "job.py").write_text(SAVES_AND_WAITS)
    train = lab.start_ec2ddp("train", "job.py", "--launcher", "direct", "--checkpoint", "ckpt")
    read_until(train, "saved")
    train.kill(), train.communicate()
    hosts["node0"].spot_notice()
    wait_until(lambda: lab.state(hosts["bastion"].name) == "stopped", 180, "the night to end")
    assert "addresses" not in lab.inventory()
    assert {"ec2:AssociateAddress", "ec2:ReleaseAddress"} <= {one.action for one in lab.decisions if one.role}
    lab.change_laptop_address()
    up(lab, "--nodes", 2), up(lab, "--nodes", 1)
    assert len(lab.inventory()["addresses"]) == 1
    lab.ec2ddp("down", "--yes")
    assert lab.inventory().keys() - EMPTY.keys() == {"iam", "buckets"}

    decisions = distinct(lab.decisions)
    for role, policies in [
        (None, [{"Version": "2012-10-17", "Statement": STATEMENTS}]),
        (SUPERVISOR_PROFILE, role_policies(lab, SUPERVISOR_PROFILE)),
    ]:
        own = [one for one in decisions if one.role == role]
        assert [pair for pair in zip(own, simulated(policies, own), strict=True) if pair[1] is not True] == []


READER = """import os
print("at", *(os.path.realpath(os.path.expanduser(p)) for p in ("set", "pushed", "~/.cache/torch", ".")))
print("holds", *(open(os.path.expanduser(p)).read() for p in ("set/a", "~/.cache/torch/a", "pushed")))
open("set/result", "w").write("R")
"""
AWS = """#!/bin/sh
[ "$2" = ls ] && echo 'Total Size: 1' || { mkdir -p "$5" && printf A >"$5/a"; }
"""


def test_downloads_and_caches_lie_on_nvme_and_come_back_after_a_stop(lab, tmp_path):
    def restart():
        lab.force_state(node.name, "stopped")
        up(lab)

    lab.give_nvme()
    node = up(lab, "--no-bastion")["node0"]
    node.write("/usr/local/bin/aws", AWS, 0o755)
    (tmp_path / "pushed").write_text("P"), (lab.home / "job.py").write_text(READER)
    lab.ec2ddp("push", tmp_path / "pushed")
    job = ("train", "job.py", "--launcher", "direct", "--setup", "cp set/a ~/.cache/torch/")
    job += ("--data", "set=s3://some/set/")
    shown = lab.ec2ddp(*job).stdout
    places = shown.partition("] at ")[2].splitlines()[0].split()
    assert [place.startswith("/opt/dlami/nvme/") for place in places] == [True, False, True, False]
    restart()
    lab.ec2ddp("fetch", "--to", tmp_path / "fetched")
    assert [path.read_text() for path in tmp_path.glob("fetched/*/node0/set/result")] == ["R"]
    shown = lab.ec2ddp(*job).stdout
    assert "downloading s3://some/set/" in shown and "holds A A P" in shown

    lab.ec2ddp("push", tmp_path / "pushed", "set/more")
    assert node.run("readlink -f ec2ddp/data/set/more").stdout == "/home/ubuntu/ec2ddp/data/set/more\n"
