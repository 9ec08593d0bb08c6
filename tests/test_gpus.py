import random

import pytest

import ec2ddp
from ec2ddp.errors import UsageError
from ec2ddp.model import cost, gpus
from tests.lab.harness.aws.catalog import TYPES


def types(*wishes):
    return [one.instance_type for one in gpus.expand(wishes, gpus.in_table())]


@pytest.mark.parametrize(
    ("wish", "expected"),
    [
        ("H100:8", ["p5.48xlarge"]),
        ("h100", ["p5.4xlarge"]),
        ("A100:8", ["p4d.24xlarge", "p4de.24xlarge"]),
        ("a100-80gb:8", ["p4de.24xlarge"]),
        ("A100-40GB:8", ["p4d.24xlarge"]),
        ("L4-24GB:8", ["g6.48xlarge"]),
        ("H200-141GB:8", ["p5en.48xlarge"]),
        ("B200-180GB:8", ["p6-b200.48xlarge"]),
        ("rtx-pro-4500:8", ["g7.48xlarge"]),
    ],
)
def test_a_name_stands_for_its_types(wish, expected):
    assert types(wish) == expected


@pytest.mark.parametrize(
    ("wish", "message"),
    [
        ("H10:8", "Did you mean H100"),
        ("A10", "A10G"),
        ("H100:3", "H100-80GB:1, H100-80GB:8"),
        ("H100:0", "such as"),
    ],
)
def test_a_wrong_name_or_count_lists_the_near_ones(wish, message):
    with pytest.raises(UsageError, match=message):
        types(wish)


def test_every_type_is_found_by_its_own_name_in_any_letter_case():
    chance = random.Random(0)
    for one in gpus.in_table():
        wish = f"{one.name.replace(' ', '-')}-{one.gb}GB:{one.gpus}"
        assert one.instance_type in types("".join(chance.choice([c.lower(), c.upper()]) for c in wish))


def test_no_gpu_type_pays_for_more_throughput_than_it_can_take():
    for name, info in TYPES.items():
        if "GpuInfo" in info and (mibps := cost.disk_mibps(name)) > cost.FREE_MIBPS:
            assert mibps * 2**20 <= info["EbsInfo"]["EbsOptimizedInfo"]["BaselineThroughputInMBps"] * 1e6, (
                name
            )


def test_cost_takes_the_cheapest_type_and_region_and_counts_throughput():
    spec = ec2ddp.ClusterSpec(nodes=2, gpus="H100:8,A100:8", private=True)
    estimate = ec2ddp.estimate(spec, ec2ddp.Target(region=["eu-central-1", "us-east-1"]), offline=True)
    lines = {line.item: line for line in estimate.lines}
    assert estimate.region == "us-east-1" and "node p4d.24xlarge" in lines and "public address" not in lines
    bought = lines["disk throughput (MiB/s)"]
    assert bought.quantity > 2 * 625 and bought.hourly_usd == pytest.approx(bought.quantity * 0.04 / 730)


@pytest.mark.parametrize(
    "tags", [{"aws:x": ""}, {"ec2ddp:owner": "x"}, {"": "x"}, {"a": "\n"}, dict.fromkeys("abcdefghijk", "")]
)
def test_tags_that_aws_or_ec2ddp_cannot_take_are_refused(tags):
    with pytest.raises(UsageError, match="--tags"):
        ec2ddp.ClusterSpec(tags=tags)
