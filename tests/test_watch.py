import time

from ec2ddp.cli import watch
from ec2ddp.cluster import Cluster, Host
from ec2ddp.runs import RunInfo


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
    frame = watch.render(
        cluster, run, {"node0": before | {"network_bytes": [2e9, 5e8], "clock_s": 2}}, {"node0": before}
    )
    assert max(map(len, frame.splitlines())) <= 80
    for shown in ("8 x 100%", "1.0 GB", "250.0 MB", "3s ago", "Loss 9 █", "▁ 0.01", "$1,234.50", "missing"):
        assert shown in frame
