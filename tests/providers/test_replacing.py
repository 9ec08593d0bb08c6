"""What recovery may launch, and which nodes it keeps."""

import json
import time
from dataclasses import replace

from ec2ddp.clusters.providers.ec2 import meter
from ec2ddp.clusters.providers.ec2.inventory import Instance
from ec2ddp.clusters.providers.ec2.limits import awaiting_nodes, is_within_budget, once_begun, with_deadline
from ec2ddp.clusters.providers.ec2.record import (
    BEGUN,
    MAX_SPARES,
    MAX_TAG_VALUE,
    Record,
    Spare,
    as_tags,
    read_record,
)
from ec2ddp.clusters.providers.ec2.replacing import sorted_out
from ec2ddp.model.cluster import Host
from ec2ddp.model.prices import Price


def instance(name, launched, subnet="a", kind="small"):
    host = Host(name, "", "", "running", f"{name}@{launched}", kind)
    return Instance(host, launched, None, "", "", (), subnet)


def budgeted(began, **more):
    """Two spot nodes at $1 an hour that may cost $3, and $40."""
    prices = {"node_price": 1, "node_ceiling": 3, "bastion_price": 0.1, "disk_price": 0.08}
    record = Record(2, "small", "ami", 100, "a", "t3", spot=True, budget=40, metered_at=began, **more)
    return with_deadline(replace(record, **{key: Price(usd, "", "") for key, usd in prices.items()}), began)


def test_an_overlap_is_allowed_only_once_spot_prices_have_saved_what_it_can_cost():
    for age_s, allowed in ((60, False), (600, True)):
        began = time.time() - age_s
        hosts = [instance(name, began) for name in ("bastion", "node0", "node1")]
        assert is_within_budget(budgeted(began), hosts, ["small"] * 2, [])
        assert is_within_budget(budgeted(began), hosts, ["small"] * 2, ["small"]) == allowed


def test_a_dearer_type_is_metered_at_its_price_and_needs_a_deadline_that_was_set_for_it():
    now, spares = time.time(), (Spare("large", 2, 6),)
    attended, unattended = (budgeted(now, spares=spares, unattended=one) for one in (False, True))
    assert not is_within_budget(attended, [], ["small", "large"], [])
    assert is_within_budget(unattended, [], ["large"] * 2, []) and unattended.deadline < attended.deadline
    small, large = (
        meter.spent(attended, [instance("node0", now, kind=k)], now + 3600) for k in ("small", "large")
    )
    assert round(large - small, 6) == 1


def test_the_most_spare_types_fit_in_their_tag():
    spares = (Spare("p6e-gb200.36xlarge", 123.4567, 123.4567),) * MAX_SPARES
    assert max(map(len, budgeted(0, spares=spares).tags().values())) <= MAX_TAG_VALUE


def test_a_replacement_or_a_move_that_was_cut_short_is_taken_up_and_not_repeated():
    old = [instance("node0", 1), instance("node1", 1)]
    new, moved = instance("node1", 2), [instance("node0", 3, "b"), instance("node1", 3, "b")]
    assert sorted_out([instance("bastion", 1), *old], [old[1].id], 2) == ([old[0]], [old[1]])
    assert sorted_out([*old, new], [], 2) == ([old[0], new], [old[1]])
    assert sorted_out([old[0], *moved], [], 2) == (moved, [old[0]])


def test_a_waiting_bastion_s_limits_only_get_shorter_and_keep_the_budget():
    began = time.time()
    waiting = awaiting_nodes(budgeted(began, ttl_s=20 * 3600, unattended=True), int(began) + 50 * 3600)
    rate, alone = meter.full_rate(waiting, worst_case=True), meter.bastion_rate(waiting)
    assert 39.8 < 50 * alone + rate * (waiting.deadline - waiting.wait_until) / 3600 <= 40
    begun = once_begun(waiting, [])
    assert 39.8 < rate * (begun.deadline - began) / 3600 <= 40

    def read(limits):
        return read_record({"Tags": as_tags({**waiting.tags(), BEGUN: json.dumps(limits)})})

    assert read(None).deadline == waiting.deadline == read([None, waiting.deadline + 1]).deadline
    assert (read([begun.expires, begun.deadline]).deadline, read([1, 1]).wait_until) == (begun.deadline, 0)


def test_a_node_that_stands_in_for_spot_is_metered_at_its_own_price():
    record, node = budgeted(0, fallback=True), instance("node0", 0)
    spot, on_demand = (
        meter.spent(record, [replace(node, host=replace(node.host, market=market))], 3600)
        for market in ("spot", "on-demand")
    )
    assert round(on_demand - spot, 9) == 2
