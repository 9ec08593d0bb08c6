"""The default disks and bastion follow the cluster's GPU memory, at little cost."""

import pytest

import ec2ddp
from ec2ddp.model import cost, gpus, prices, sizing
from tests.lab.harness.aws.catalog import TYPES

REGION = "us-east-1"
PRICED = [one.instance_type for one in gpus.in_table() if prices.on_demand(REGION, one.instance_type)]


def estimate(**spec):
    return ec2ddp.estimate(ec2ddp.ClusterSpec(**spec), ec2ddp.Target(region=REGION), offline=True)


def sizes_of(name, nodes):
    doors = {kind: prices.on_demand(REGION, kind) for kind in sizing.BASTION_MIBPS}
    return sizing.for_cluster(name, nodes, prices.on_demand(REGION, name), prices.Price(0.08, "", ""), doors)


@pytest.mark.parametrize("nodes", [1, 2, 8, 64])
def test_they_add_at_most_three_percent_to_any_cluster(nodes, monkeypatch):
    sized = {name: estimate(instance_type=name, nodes=nodes).hourly_usd for name in PRICED}
    monkeypatch.setattr(sizing, "is_large", lambda *_: False)
    extra = [sized[name] / estimate(instance_type=name, nodes=nodes).hourly_usd - 1 for name in PRICED]
    assert min(extra) >= 0 and 0.01 < max(extra) <= 0.03


def test_a_small_cluster_keeps_the_small_bastion():
    assert sizes_of("g4dn.xlarge", 4) == sizing.Sizes(100, 125, "t3.xlarge", 30, 125)


def test_two_p4d_nodes_can_keep_three_checkpoints_of_100_gb_everywhere():
    sizes = sizes_of("p4d.24xlarge", 2)
    assert min(sizes.disk - 30, sizes.bastion_disk) > 300 and 50_000 / sizes.disk_mibps < 30


def test_no_disk_is_faster_than_its_host_can_use():
    def can_take(name):
        return TYPES[name]["EbsInfo"]["EbsOptimizedInfo"]["BaselineThroughputInMBps"] * 1e6 / 2**20

    for name in set(PRICED) & TYPES.keys():
        sizes = sizes_of(name, 8)
        assert sizes.disk_mibps <= max(cost.FREE_MIBPS, can_take(name)), name
        assert sizes.bastion_mibps <= max(cost.FREE_MIBPS, can_take(sizes.bastion_type)), name


def test_what_the_user_has_chosen_stands():
    lines = estimate(instance_type="p4d.24xlarge", disk=200, bastion_disk=50, bastion_type="t3.small").lines
    assert {("bastion t3.small", 1), ("disk gp3 (GB)", 250)} <= {(one.item, one.quantity) for one in lines}
