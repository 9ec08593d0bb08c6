"""Whatever AWS or the network does, `up` and `down` end in success or a clear error, and leak nothing."""

import json
import signal

import pytest

from tests.lab.ec2.clusters import EMPTY, changes, launches, requests, status, up, up_until_ssh
from tests.lab.harness import wait_until
from tests.reading import assert_refused

FAULTS = {
    "throttling": lambda lab: [
        lab.fail(a, "RequestLimitExceeded", 2)
        for a in ("RunInstances", "CreateSecurityGroup", "TerminateInstances")
    ],
    "dropped replies": lambda lab: [
        lab.drop_reply(a)
        for a in ("RunInstances", "ImportKeyPair", "CreateSecurityGroup", "DeleteSecurityGroup")
    ],
    "not found after a create": lambda lab: lab.hide_new(2),
    "pages": lambda lab: lab.page_size(1),
    "a group in use": lambda lab: lab.fail("DeleteSecurityGroup", "DependencyViolation", 3),
}
# These can still strike while `up` waits for SSH, so their hosts boot.
LASTING = ("not found after a create", "pages")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.soak
def test_up_and_down_ride_out(lab, fault):
    FAULTS[fault](lab)
    lab.configure(boot=fault in LASTING)
    hosts = up(lab, "--nodes", 2) if fault in LASTING else up_until_ssh(lab, "--nodes", 2)
    assert list(hosts) == ["bastion", "node0", "node1"]
    assert len(lab.instances()) == 3
    lab.ec2ddp("down", "--yes")
    assert lab.inventory() == EMPTY


def test_an_instance_that_dies_while_pending(api_lab):
    api_lab.configure(boot_seconds=1)
    api_lab.die_while_pending()
    assert_refused(api_lab.ec2ddp("up", "--nodes", 2, "--yes", check=False), 1, "ended while it was starting")
    assert api_lab.inventory() == EMPTY


def test_ctrl_c_during_up_removes_what_it_made(api_lab):
    process = api_lab.start_ec2ddp("up", "--nodes", 2, "--yes")
    wait_until(lambda: "CreateTags" in changes(api_lab), 60)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert (process.returncode, api_lab.inventory()) == (130, EMPTY)


def test_credentials_that_expire_midway_leave_a_way_out(api_lab):
    api_lab.hold_after(7)
    process = api_lab.start_ec2ddp("up", "--nodes", 2, "--yes")
    assert api_lab.wait_held(process) and api_lab.instances()
    api_lab.fail("*", "RequestExpired", times=None)
    api_lab.release()
    said = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert "expired" in said and "ec2ddp down" in said and "stop by themselves" in said
    assert_refused(api_lab.ec2ddp("down", "--yes", check=False), 1, "expired")
    assert (api_lab.state_dir / "clusters/default/id_ed25519").exists()
    api_lab.clear_faults()
    api_lab.ec2ddp("down", "--yes")
    assert api_lab.inventory() == EMPTY


def test_down_ends_instances_in_any_state_and_touches_nothing_else(lab):
    ec2, image = lab.client("ec2"), requests(lab)["RunInstances"][0]["ImageId"]
    lab.configure(boot=False)
    tags = [{"ResourceType": "instance", "Tags": [{"Key": "Name", "Value": "ec2ddp-default-node"}]}]
    ec2.run_instances(ImageId=image, InstanceType="t3.micro", MinCount=1, MaxCount=1, TagSpecifications=tags)
    ec2.create_security_group(GroupName="ec2ddp-default", Description="a stranger")
    wait_until(lambda: lab.instances()[0]["State"]["Name"] == "running")
    before = lab.inventory()
    lab.configure(boot=True)
    for host, state in zip(
        up(lab, "--nodes", 3).values(), ("stopped", "pending", "stopping", "running"), strict=True
    ):
        lab.force_state(host.name, state)
    lab.ec2ddp("down", "--yes")
    assert lab.inventory() == before


@pytest.mark.soak
def test_a_group_that_stays_in_use_is_listed_and_the_name_works_again(lab):
    first = up(lab, "--no-bastion")["node0"].name
    ec2 = lab.client("ec2")
    [ours] = [
        g["GroupId"] for g in lab.instances()[0]["SecurityGroups"] if not g["GroupName"].endswith("door")
    ]
    theirs = ec2.create_security_group(GroupName="database", Description="database")["GroupId"]
    ec2.authorize_security_group_ingress(
        GroupId=theirs, IpPermissions=[{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": ours}]}]
    )
    assert_refused(
        lab.ec2ddp("down", "--yes", check=False), 1, f"security group {ours}: ", "DependencyViolation"
    )
    assert not lab.instances()
    ec2.delete_security_group(GroupId=theirs)
    lab.ec2ddp("down", "--yes")
    assert lab.inventory() == EMPTY
    assert up(lab, "--no-bastion")["node0"].name != first
    assert status(lab)["spent_usd"] < 0.005


def test_two_commands_at_once_make_one_cluster(lab):
    elsewhere = {"EC2DDP_HOME": lab.home / "other machine"}
    racing = [lab.start_ec2ddp("up", "--yes", "--no-bastion", env=env) for env in ({}, {}, elsewhere)]
    said = [process.communicate(timeout=120)[1] for process in racing]
    assert 0 in [process.returncode for process in racing]
    assert any("private key is not on this machine" in text for text in said)
    assert len(lab.instances()) == len(launches(lab)) == 1


def test_people_in_one_account_keep_their_own_default_clusters(lab):
    alice = {
        "AWS_ACCESS_KEY_ID": "alice",
        "AWS_DEFAULT_REGION": "us-east-1",
        "EC2DDP_HOME": lab.home / "alice",
    }
    up(lab, "--no-bastion", env=alice)
    before = lab.inventory()
    assert "--owner alice/root" in lab.ec2ddp("down", "--yes", "--region", "us-east-1").stderr
    lab.ec2ddp("down", "--yes", env=alice | {"USER": "bob", "EC2DDP_HOME": lab.home / "bob"})
    assert lab.inventory() == before
    assert_refused(lab.ec2ddp("up", "--region", "us-west-2", env=alice, check=False), 2, "another --name")
    assert json.loads(lab.ec2ddp("ls", "--json").stdout)["clusters"] == []
    [found] = json.loads(lab.ec2ddp("ls", "--all-regions", "--json").stdout)["clusters"]
    assert (found["region"], found["owner"], found["state"]) == ("us-east-1", "alice/root", "running")
    lab.ec2ddp("down", "--yes", "--region", "us-east-1", "--owner", "alice/root")
    assert lab.inventory() == EMPTY


def test_up_survives_a_dropped_connection_while_a_node_is_slow(lab):
    up(lab)
    lab.break_sshd()
    process = lab.start_ec2ddp("up", "--nodes", 2, "--yes")
    while "node0: ready" not in (line := process.stderr.readline()):
        assert line
    lab.cut_laptop()
    lab.restore_laptop()
    slow = lab.host(lab.instances()[-1]["InstanceId"])
    slow.wait_booted()  # cloud-init does not come back to the keys of a first boot that was cut short.
    lab.break_sshd(False)
    slow.reboot()
    assert "node1: ready" in process.communicate(timeout=180)[1]
    assert process.returncode == 0
