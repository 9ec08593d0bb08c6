import time
from dataclasses import replace

import pytest

from ec2ddp import RunInfo
from ec2ddp.cli import watch
from ec2ddp.model.cluster import Cluster, Host
from ec2ddp.node.agent.samples import Sample
from ec2ddp.node.machine.facts import Gpu
from ec2ddp.runs.watch import Snapshot


def test_the_live_view_fits_80_columns():
    hosts = (Host("node0", "a", "r"), Host("node511", "b", "r", "missing"))
    cluster = Cluster(
        "c",
        "ec2",
        hosts,
        "us-west-2",
        deadline=int(time.time() + 90_000),
        budget_usd=9000,
        hourly_usd=440.32,
        spent_usd=1234.5,
    )
    run = RunInfo("train-1225-093000-abcd", "train", "c", "running", 2, 8, 0, started=time.time() - 90)
    run = replace(run, step=1200, total_steps=50_000, step_seconds=0.5)
    before = Sample([Gpu("H100", 100, 81000, 81559)] * 8, [0, 0], 0, 3, [9 / n for n in range(1, 901)])
    now = before._replace(network_bytes=[2e9, 5e8], clock_s=2)
    frame = watch.render(Snapshot(cluster, run, {"node0": now}, {"node0": before}))
    assert max(map(len, frame.splitlines())) <= 80
    for shown in ("8 x 100%", "1.0 GB", "250.0 MB", "3s ago", "Loss 9 █", "▁ 0.01", "$1,234.50", "missing"):
        assert shown in frame
    assert "Step 1,200/50,000, 0.5 s each, 6h46m left" in frame


@pytest.mark.parametrize(
    ("state", "said"), [("running", "Spent an unknown amount\n"), ("stopped", "The disks still bill.")]
)
def test_an_unknown_price_is_not_shown_as_a_rate(state, said):
    cluster = Cluster("c", "ec2", (Host("node0", "a", "r", state),), "r", hourly_usd=None, spent_usd=None)
    assert said in watch.render(Snapshot(cluster, None, {}, {}))


def test_where_not_all_nodes_fit_those_in_trouble_are_shown():
    def sample(use):
        return Sample([Gpu("T4", use, 1, 2)], None, 0, 1, [])

    cluster = Cluster("c", "ec2", tuple(Host(f"node{n}", "a", "r") for n in range(64)))
    now = {f"node{n}": sample(0 if n == 40 else 97) for n in range(63)}
    lines = watch.render(Snapshot(cluster, None, now, {}), height=23).splitlines()
    shown = [line.split()[0] for line in lines if line.startswith("node")]
    assert (len(lines), shown[:3]) == (23, ["node63", "node40", "node0"])
    assert lines[-1].startswith(f"and {64 - len(shown)} more")
    assert watch.render(Snapshot(cluster, None, now, {})).count("\nnode") == 64
