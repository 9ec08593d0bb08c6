"""GPUs by name, in several regions, and waiting for them."""

import json
import signal
import time

import pytest

from tests.lab.ec2.clusters import EMPTY, changes, launches, lose_local_state, status, up
from tests.reading import assert_refused, read_until

# From the dearest to the cheapest.
FRANKFURT, IRELAND, OHIO = "eu-central-1", "eu-west-1", "us-east-2"
THREE = ("--region", f"{FRANKFURT},{IRELAND},{OHIO}")
ONE_NODE = ("--instance-type", "g4dn.xlarge", "--no-bastion")


def tried(lab):
    return list(dict.fromkeys(call.region for call in launches(lab)))


def test_the_dry_run_ranks_what_can_work_and_says_why_the_rest_cannot(api_lab):
    api_lab.set_quota("L-417A185B", 100, "us-east-1")
    api_lab.remove_default_vpc(OHIO)
    for instance_type, usd in [("p5.48xlarge", 70), ("p4de.24xlarge", 30)]:
        api_lab.set_price(instance_type, IRELAND, usd), api_lab.set_price(instance_type, "us-west-2", usd - 1)
    regions = f"us-east-1,us-west-2,{OHIO},{IRELAND},xx-west-9"
    done = api_lab.ec2ddp("up", "--dry-run", "--gpus", "h100:8,a100-80GB:8", "--region", regions)
    choices = json.loads(done.stdout)["choices"]
    kept = [choice["hourly_usd"] for choice in choices if not choice["dropped"]]
    assert len(choices) == 10 and len(kept) == 3 and kept == sorted(kept)
    why = {(choice["region"], choice["instance_type"]): choice["dropped"] for choice in choices}
    assert "192 on-demand P vCPUs" in why["us-east-1", "p5.48xlarge"]
    assert "no default VPC" in why[OHIO, "p4de.24xlarge"]
    assert "does not offer" in why[IRELAND, "p4de.24xlarge"]
    assert "not enabled" in why["xx-west-9", "p5.48xlarge"]
    assert all(reason in done.stderr for reason in why.values() if reason)
    assert f"Dearest: ${kept[-1]:.2f}/h at most, for p5.48xlarge" in done.stderr
    refused = api_lab.ec2ddp("up", "--yes", "--gpus", "H100:8", "--region", f"us-east-1,{OHIO}", check=False)
    assert_refused(refused, 1, "No region can take", "No quota", "no default VPC")
    assert changes(api_lab) == []


def test_a_gpu_that_only_aws_knows_is_found_and_spot_is_ranked_across_regions(api_lab):
    shown = api_lab.ec2ddp("up", "--dry-run", "--gpus", "H200:8", "--region", OHIO).stdout
    assert {choice["instance_type"] for choice in json.loads(shown)["choices"]} == {
        "p5e.48xlarge",
        "p5en.48xlarge",
    }
    api_lab.set_spot_price("g5.xlarge", 0.01, FRANKFURT)
    ranked = json.loads(api_lab.ec2ddp("cost", "--compare", "--spot", "--json", *THREE).stdout)["types"]
    assert (ranked[0]["instance_type"], ranked[0]["region"]) == ("g5.xlarge", FRANKFURT)
    assert {row["region"] for row in ranked} == {FRANKFURT, IRELAND, OHIO}
    assert (per_gpu := [row["usd_per_gpu_hour"] for row in ranked]) == sorted(per_gpu)


def test_the_cheapest_region_with_capacity_gets_the_cluster_and_commands_find_it(lab):
    lab.set_capacity("g4dn.xlarge", OHIO, 0)
    up(lab, *ONE_NODE, *THREE)
    assert tried(lab) == [OHIO, IRELAND]
    assert [len(lab.inventory()[kind]) for kind in ("instances", "keys", "groups")] == [1, 1, 2]
    assert status(lab)["region"] == IRELAND
    lab.clear_faults(), lab.clear_calls(), lab.set_capacity("g4dn.xlarge", OHIO, None)
    up(lab, "--gpus", "T4:1", *THREE)
    assert changes(lab) == []
    lose_local_state(lab)
    lab.ec2ddp("down", "--yes", *THREE)
    assert lab.inventory() == EMPTY


@pytest.mark.soak
def test_a_kill_in_any_region_leaves_nothing_that_down_or_the_next_try_misses(api_lab):
    api_lab.set_capacity("g4dn.xlarge", "*", 0)
    words = ("up", "--yes", *ONE_NODE, "--region", f"{IRELAND},{OHIO}")
    assert_refused(api_lab.ec2ddp(*words, check=False), 1, "us-east-2a", "eu-west-1a", "--wait")
    made = changes(api_lab)
    assert api_lab.inventory() == EMPTY
    second = made.index("ImportKeyPair", 1) + 1
    for number, then in [(second - 2, words), (second, ("down", "--yes")), (second + 3, words)]:
        api_lab.hold_after(number)
        process = api_lab.start_ec2ddp(*words)
        assert api_lab.wait_held(process)
        process.send_signal(signal.SIGKILL), process.communicate(), api_lab.release()
        assert api_lab.inventory() != EMPTY
        api_lab.ec2ddp(*then, check=False)
        assert api_lab.inventory() == EMPTY


def test_waiting_holds_nothing_and_the_deadline_counts_from_the_launch(lab):
    lab.set_capacity("g4dn.xlarge", "*", 0)
    assert_refused(lab.ec2ddp("up", "--yes", *ONE_NODE, "--wait", "1s", check=False), 1, "Gave up after 1s")
    process = lab.start_ec2ddp("up", "--yes", "--json", "--ttl", "1h", "--wait", "10m", *ONE_NODE)
    read_until(process, "Try 1: No capacity", process.stderr)
    assert lab.inventory() == EMPTY
    lab.set_capacity("g4dn.xlarge", "*", None)
    freed = time.time()
    assert json.loads(process.communicate(timeout=120)[0])["deadline"] >= freed + 3600


def test_waiting_never_takes_a_price_above_the_confirmed_one(api_lab):
    api_lab.set_capacity("g4dn.xlarge", "*", 0)
    process = api_lab.start_ec2ddp("up", "--yes", "--wait", "10m", *ONE_NODE)
    read_until(process, "Try 1", process.stderr)
    api_lab.set_price("g4dn.xlarge", api_lab.region, 9), api_lab.set_capacity("g4dn.xlarge", "*", None)
    assert "Prices have risen" in read_until(process, "Try 2", process.stderr)
    process.send_signal(signal.SIGINT), process.communicate(timeout=60)
    assert api_lab.inventory() == EMPTY


def test_a_price_that_becomes_known_while_waiting_does_not_block_the_launch(lab):
    """The shipped table has no price for this type outside us-east-1."""
    wish = ["--instance-type", "p5.4xlarge", "--no-bastion", "--region", "us-east-1,us-west-2"]
    lab.set_capacity("p5.4xlarge", "us-east-1", 0), lab.set_capacity("p5.4xlarge", "us-west-2", 0)
    process = lab.start_ec2ddp("up", "--yes", "--json", "--wait", "10m", *wish)
    assert "Dearest: unknown, because p5.4xlarge in us-west-2" in read_until(process, "Try 1", process.stderr)
    lab.set_price("p5.4xlarge", "us-west-2", 9), lab.set_capacity("p5.4xlarge", "us-west-2", None)
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    assert json.loads(stdout)["region"] == "us-west-2"
