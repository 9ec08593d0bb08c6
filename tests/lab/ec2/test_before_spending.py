"""What `up` finds out, shows and refuses before anything bills."""

import json
import os
import pty
import re

import pytest

from tests.lab.ec2.clusters import EMPTY, changes, group, launches, requests, ssh_sources, status, up
from tests.reading import assert_refused


def refused(lab, *args, **options):
    result = lab.ec2ddp("up", "--yes", *args, check=False, **options)
    assert lab.inventory() == EMPTY
    return result


def image_name(lab, request, region=None):
    return lab.client("ec2", region).describe_images(ImageIds=[request["ImageId"]])["Images"][0]["Name"]


def test_up_shows_the_price_and_asks(api_lab):
    assert_refused(api_lab.ec2ddp("up", check=False), 2, "--yes")
    terminal, keyboard = pty.openpty()
    process = api_lab.start_ec2ddp("up", "--nodes", 2, stdin=keyboard)
    os.write(terminal, b"n\n")
    shown = process.communicate(timeout=60)[1]
    for phrase in (
        "account 123456789012, us-west-2",
        "2 x g4dn.xlarge",
        "$1.26/h",
        "Worst case: $10.1",
        "[y/N]",
    ):
        assert phrase in shown
    assert (process.returncode, changes(api_lab)) == (1, [])


def test_the_dry_run_prints_the_requests_that_the_real_run_sends(lab):
    flags = ["--nodes", 2, "--disk", 200, "--bastion-type", "t3.small", "--ssh-cidr", "203.0.113.0/24"]
    flags += ["--instance-type", "g4dn.8xlarge", "--efa", "--instance-profile", "reader", "--ttl", "off"]
    planned = requests(lab, *flags)
    assert not changes(lab) and not (lab.state_dir / "clusters").exists()
    up(lab, *flags)
    assert sorted(action for action, many in planned.items() for _ in many) == sorted(
        set_aside(changes(lab), "CreateTags")
    )
    for request, call in zip(planned["RunInstances"], launches(lab), strict=True):
        for sent in (request, call.params):
            del sent["ClientToken"], sent["UserData"], sent["NetworkInterfaces"][0]["Groups"]
        assert request == call.params
    nodes = planned["RunInstances"][0]
    assert (nodes["NetworkInterfaces"][0]["InterfaceType"], nodes["IamInstanceProfile"]) == (
        "efa",
        {"Name": "reader"},
    )
    assert "Placement" in nodes and ssh_sources(lab) == ["203.0.113.0/24"]
    inner = group(lab, door=False)
    for rules in (inner["IpPermissions"], inner["IpPermissionsEgress"]):
        assert [p["GroupId"] for r in rules if r["IpProtocol"] == "-1" for p in r["UserIdGroupPairs"]] == [
            inner["GroupId"]
        ]


def set_aside(actions, unwanted):
    return [action for action in actions if action != unwanted]


def test_classic_where_it_is_gone_names_alternatives_with_prices(api_lab):
    result = refused(api_lab, "--preset", "classic")
    assert_refused(result, 1, "us-west-1 does not offer g3.8xlarge", "g4dn.xlarge: 1 x T4, $0.631/h")
    api_lab.offer_classic()
    api_lab.remove_images("*PyTorch 1.13.1*")
    assert_refused(refused(api_lab, "--preset", "classic"), 1, "PyTorch 1.13.1 (Ubuntu 20.04)", "$0.631/h")
    assert requests(api_lab)["RunInstances"][0]["InstanceType"] == "g4dn.xlarge"
    assert not changes(api_lab)


@pytest.mark.soak
def test_classic_where_it_is_offered_trains_in_its_conda_environment(lab):
    lab.offer_classic()
    assert requests(lab)["RunInstances"][0]["InstanceType"] == "g3.8xlarge"
    up(lab, "--preset", "classic")
    nodes, bastion = launches(lab)
    assert (nodes.region, nodes.params["InstanceType"]) == ("us-west-1", "g3.8xlarge")
    assert image_name(lab, nodes.params, "us-west-1").startswith(
        "Deep Learning AMI GPU PyTorch 1.13.1 (Ubuntu 20.04)"
    )
    assert "20.04" in image_name(lab, bastion.params, "us-west-1")
    plan = lab.ec2ddp("train", "torchrun", "--dry-run").stdout
    assert "conda activate pytorch" in plan and "--standalone" in plan
    assert "epoch 1/1" in lab.ec2ddp("train", "torchrun", 1, 1).stdout
    assert "already as asked" in lab.ec2ddp("up", "--preset", "classic").stderr


@pytest.mark.parametrize(
    ("args", "exit_code", "phrase"),
    [
        (["--instance-type", "g5.xlarge", "--region", "us-west-1"], 1, "Not sold here"),
        (["--efa"], 2, "g4dn.xlarge has no EFA"),
        (["--disk", 10], 2, "the image needs at least"),
        (["--ami", "ami-0123456789abcdef0"], 2, "There is no image"),
        (["--subnet", "subnet-0123456789abcdef0"], 2, "There is no subnet"),
        (["--capacity-reservation", "cr-0123456789abcdef0"], 2, "There is no reservation"),
        (["--instance-type", "c6i.large", "--budget", 5], 2, "--price"),
        (["--budget", 0.01], 1, "larger --budget"),
    ],
)
def test_what_cannot_work_is_refused(api_lab, args, exit_code, phrase):
    assert_refused(refused(api_lab, *args), exit_code, phrase)
    assert not changes(api_lab)


def test_an_account_that_is_not_ready(api_lab):
    assert_refused(refused(api_lab, env={"EC2DDP_MY_IP_URL": "http://127.0.0.1:9"}), 1, "--ssh-cidr")
    api_lab.fail("GetCallerIdentity", "ExpiredToken", times=None)
    assert_refused(refused(api_lab), 1, "credentials have expired")
    api_lab.clear_faults()
    api_lab.remove_default_vpc()
    assert_refused(refused(api_lab), 1, "no default VPC", "--subnet")
    assert not changes(api_lab)


def test_a_denied_launch_names_the_call_and_removes_the_rest(api_lab):
    api_lab.fail("RunInstances", "UnauthorizedOperation", times=None)
    assert_refused(refused(api_lab), 1, "not permitted to call RunInstances", "iam-policy")


def test_quota_counts_what_is_in_use_for_the_right_market(api_lab):
    flags = ["--nodes", 4, "--instance-type", "g4dn.2xlarge"]
    image = requests(api_lab)["RunInstances"][0]["ImageId"]
    api_lab.client("ec2").run_instances(ImageId=image, InstanceType="g4dn.4xlarge", MinCount=1, MaxCount=1)
    api_lab.set_quota("L-DB2E81BA", 32)
    result = api_lab.ec2ddp("up", "--yes", *flags, check=False)
    assert_refused(
        result, 1, "needs 32 on-demand G", "quota is 32 and 16 are in use", "L-DB2E81BA --desired-value 48"
    )
    assert requests(api_lab, *flags, "--spot") and not changes(api_lab)
    api_lab.fail("GetServiceQuota", "AccessDeniedException", times=None)
    result = api_lab.ec2ddp("up", "--yes", *flags, check=False)
    assert_refused(result, 1, "warning: your on-demand G and VT vCPU quota cannot be read", "No quota")
    assert len(launches(api_lab)) == 1


def test_no_capacity_tries_the_zones_then_the_listed_types(lab):
    lab.set_capacity("g5.xlarge", "*", 1)
    assert_refused(refused(lab, "--nodes", 2, "--instance-type", "g5.xlarge"), 1, "No capacity", "us-west-2b")
    lab.set_capacity("g4dn.xlarge", "us-west-2a", 1)
    up(lab, "--nodes", 2, "--instance-type", "g5.xlarge", "--instance-type", "g4dn.xlarge")
    placed = [(i["InstanceType"], i["Placement"]["AvailabilityZone"]) for i in lab.instances()]
    assert sorted(placed) == [("g4dn.xlarge", "us-west-2b")] * 2 + [("t3.xlarge", "us-west-2b")]
    assert status(lab)["hourly_usd"] == pytest.approx(2 * 0.526 + 0.1664 + 230 * 0.08 / 730 + 3 * 0.005)


def test_a_reservation_sets_the_type_the_zone_the_group_and_the_tenancy(lab):
    lab.client("ec2").create_placement_group(GroupName="theirs", Strategy="cluster")
    reservation = lab.add_reservation("g5.xlarge", "us-west-2c", 1, "theirs", "dedicated")
    too_many = lab.ec2ddp("up", "--yes", "--capacity-reservation", reservation, "--nodes", 2, check=False)
    assert_refused(too_many, 2, "room for 1 x g5.xlarge")
    assert not lab.instances()
    hosts = up(lab, "--capacity-reservation", reservation, "--no-bastion")
    [node] = lab.instances()
    assert (node["InstanceType"], node["Placement"]["AvailabilityZone"]) == ("g5.xlarge", "us-west-2c")
    assert node["CapacityReservationId"] == reservation and list(hosts) == ["node0"]
    assert (node["Placement"]["GroupName"], node["Placement"]["Tenancy"]) == ("theirs", "dedicated")
    lab.ec2ddp("down", "--yes")
    [kept] = lab.client("ec2").describe_placement_groups()["PlacementGroups"]
    assert kept["GroupName"] == "theirs"


def test_run_finds_out_early_that_the_image_has_no_conda(api_lab):
    (api_lab.home / "project").mkdir()
    for name in ("train.py", "environment.yml"):
        (api_lab.home / "project" / name).write_text("")

    def run(*args):
        return api_lab.ec2ddp("run", "train.py", *args, cwd=api_lab.home / "project", check=False)

    for args in (["--instance-type", "g5.xlarge"], ["--gpus", "T4"], ["--gpus", "T4", "--dry-run"]):
        assert_refused(run("--yes", *args), 2, "environment.yml needs conda")
    assert "warning: environment.yml needs conda" in run("--dry-run").stderr
    assert "conda" not in run("--instance-type", "g5.xlarge", "--no-setup", "--dry-run").stderr
    assert changes(api_lab) == []


def test_a_budget_becomes_a_deadline_from_the_whole_rate(api_lab):
    def hours_and_worst_case(*args):
        shown = api_lab.ec2ddp("up", "--dry-run", "--nodes", 2, *args).stderr
        hours, minutes = re.search(r"\(in (\d+)h(?:(\d+)m)?\)", shown).groups("0")
        return int(hours) + int(minutes) / 60, re.search(r"Worst case: (\S+),", shown)[1]

    assert hours_and_worst_case("--budget", 20) == (pytest.approx(20 / 1.2586, abs=0.06), "$20.00")
    assert hours_and_worst_case("--budget", 20, "--ttl", "2h")[0] == pytest.approx(2, abs=0.02)
    priced = hours_and_worst_case("--budget", 20, "--instance-type", "c6i.large", "--price", 4)
    assert priced == (pytest.approx(20 / 8.2066, abs=0.06), "$20.00")


def test_cost_uses_live_prices_and_refreshes_the_table(api_lab):
    def node_line(*args):
        line = json.loads(api_lab.ec2ddp("cost", "--json", "--nodes", 1, *args).stdout)["lines"][0]
        return line["unit_usd"], line["source"]

    assert node_line() == (0.526, "ec2.shop")
    api_lab.set_price("g4dn.xlarge", "us-west-2", 0.5)
    api_lab.set_spot_price("g4dn.xlarge", 0.17)
    assert node_line() == (0.5, "AWS Pricing API")
    assert node_line("--spot") == node_line("--spot", "--price", 9) == (0.17, "AWS spot market")
    assert node_line("--price", 9) == (9, "--price")
    assert node_line("--offline") == (0.526, "ec2.shop")
    api_lab.ec2ddp("cost", "--refresh")
    assert node_line("--offline") == (0.5, "AWS Pricing API")
