import random
from dataclasses import replace
from datetime import datetime, timezone

import pytest

from ec2ddp import Cluster, Host, RunInfo
from ec2ddp.model.bills import PARTS, bill_of, by_month

HOUR = 3600
MIDNIGHT = datetime(2027, 2, 1, tzinfo=timezone.utc).timestamp()
START = MIDNIGHT - 3 * HOUR
CLUSTER = Cluster("c", "ec2", (Host("node0", "", ""),), "eu-west-1", "ana", spent_usd=40, created=START)


def run(hours, setup_hours, name="r", at=START, **more):
    times = {"started": at, "ended": at + hours * HOUR, "lost_s": {"setup": setup_hours * HOUR}}
    return RunInfo(name, name, "c", "succeeded", 1, 1, at, hourly_usd=10, **times, **more)


def parts(bill):
    return [getattr(bill, part) for part in PARTS]


def test_a_bill_is_split_by_purpose_and_by_month():
    others = [run(9, 1, "theirs", cluster_id="eu-west-1/ben/c"), run(1, 0, "older", START - 9 * HOUR)]
    bill = bill_of(CLUSTER, [run(2, 0.5), *others], 1, [], START + 4 * HOUR)
    assert parts(bill) == [15, 6, 19] and list(bill.runs) == ["r"]
    assert [(one.month, one.spent_usd, one.idle_usd) for one in by_month([bill, bill])] == [
        ("2027-01", 60, 28.5),
        ("2027-02", 20, 9.5),
    ]


def test_a_resumed_run_counts_once():
    first = bill_of(CLUSTER, [run(2, 0.5)], 0, [], START + 2 * HOUR)
    second = bill_of(replace(CLUSTER, created=START + 3 * HOUR), [run(5, 1)], 0, [first], START + 9 * HOUR)
    assert parts(second) == [25, 5, 10]


def test_what_is_not_known_stays_so():
    assert parts(bill_of(CLUSTER, None, 1, [], MIDNIGHT)) == [None] * 3
    assert parts(bill_of(replace(CLUSTER, spent_usd=None), [], 1, [], MIDNIGHT)) == [None] * 3


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_and_the_months_add_up(seed):
    chance = random.Random(seed)
    runs = [run(chance.uniform(0, 3), chance.uniform(0, 2), str(n)) for n in range(chance.randrange(5))]
    bill = bill_of(CLUSTER, runs, chance.uniform(0, 9), [], START + chance.choice([0, 3, 9, 9000]) * HOUR)
    assert min(parts(bill)) >= 0 and sum(parts(bill)) == pytest.approx(40)
    assert sum(month.spent_usd for month in by_month([bill])) == pytest.approx(40)
