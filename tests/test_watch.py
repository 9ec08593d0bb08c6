import time

from ec2ddp.cli import watch
from ec2ddp.cluster import Cluster, Host
from ec2ddp.runs import RunInfo
from ec2ddp.sampling import Snapshot


def test_the_live_view_fits_80_columns():
    hosts = (Host("node0", "a", "r"), Host("node511", "b", "r", "missing"))
    cluster = Cluster(
        "c",
        "ec2",
        hosts,
        deadline=int(time.time() + 90_000),
        budget_usd=9000,
        hourly_usd=440.32,
        spent_usd=1234.5,
    )
    run = RunInfo("train-1225-093000-abcd", "train", "c", "running", 2, 8, 0, started=time.time() - 90)
    gpus = [{"utilization.gpu": "100", "memory.used": "81000", "memory.total": "81559"}] * 8
    before = {
        "gpus": gpus,
        "network_bytes": [0, 0],
        "clock_s": 0,
        "quiet_s": 3,
        "losses": [9 / n for n in range(1, 901)],
    }
    now = before | {"network_bytes": [2e9, 5e8], "clock_s": 2}
    frame = watch.render(Snapshot(cluster, run, {"node0": now}, {"node0": before}))
    assert max(map(len, frame.splitlines())) <= 80
    for shown in ("8 x 100%", "1.0 GB", "250.0 MB", "3s ago", "Loss 9 █", "▁ 0.01", "$1,234.50", "missing"):
        assert shown in frame


def test_where_not_all_nodes_fit_those_in_trouble_are_shown():
    def sample(use):
        gpus = [{"utilization.gpu": use, "memory.used": "1", "memory.total": "2"}]
        return {"gpus": gpus, "network_bytes": None, "quiet_s": 1, "losses": []}

    cluster = Cluster("c", "ec2", tuple(Host(f"node{n}", "a", "r") for n in range(64)))
    now = {f"node{n}": sample("0" if n == 40 else "97") for n in range(63)}
    lines = watch.render(Snapshot(cluster, None, now, {}), height=23).splitlines()
    shown = [line.split()[0] for line in lines if line.startswith("node")]
    assert (len(lines), shown[:3]) == (23, ["node63", "node40", "node0"])
    assert lines[-1].startswith(f"and {64 - len(shown)} more")
    assert watch.render(Snapshot(cluster, None, now, {})).count("\nnode") == 64
