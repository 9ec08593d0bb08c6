"""Metrics are read where they are, while runs go on and without their other outputs."""

import json

import ec2ddp
from tests.lab.harness import wait_until

JOB = """
import json, os, sys, time
lr = float(sys.argv[2])
open("model.pt", "wb").write(bytes(100_000))
for step in range(1, 4 if lr else 10**6):
    if os.environ["RANK"] == "1" or lr:
        print(json.dumps({"step": step, "val_loss": abs(lr - 2) + 1 / step}), file=open("metrics.jsonl", "a"))
    time.sleep(0 if lr else 0.01)
"""


def test_a_sweep_is_ranked_without_a_fetch_and_a_later_fetch_is_whole(laptop):
    laptop.up()
    (laptop.project / "job.py").write_text(JOB)
    laptop.direct("job.py", "--sweep", "lr=1,2,4")
    ranked = json.loads(laptop.ec2ddp("report", "--metric", "val_loss", "--json").stdout)["runs"]
    assert [run["differs"] for run in ranked] == [{"lr": "2"}, {"lr": "1"}, {"lr": "4"}]
    assert not list(laptop.project.rglob("model.pt"))
    assert "Getting" not in laptop.ec2ddp("report").stderr, "those of an ended run are copied once"

    assert "warning" not in laptop.ec2ddp("fetch", "--all").stderr
    assert (
        len(list(laptop.project.rglob("model.pt"))) == len(list(laptop.project.rglob("metrics.jsonl"))) == 3
    )
    assert json.loads(laptop.ec2ddp("report", "--metric", "val_loss", "--json").stdout)["runs"] == ranked


def test_a_live_run_gives_its_metrics_whichever_node_logs_them(two_nodes, monkeypatch):
    monkeypatch.setenv("EC2DDP_HOME", str(two_nodes.state_dir))
    (two_nodes.project / "job.py").write_text(JOB)
    run_id = two_nodes.direct("job.py", "--detach", "--", "--lr", 0).stdout.strip()
    with ec2ddp.connect() as cluster:
        first = wait_until(lambda: cluster.metrics(run_id).get("val_loss"), what="a value")
        assert first[0] == (1, 3)
        wait_until(lambda: cluster.metrics()["val_loss"][-1][0] > first[-1][0], what="a later value")
    [run] = json.loads(two_nodes.ec2ddp("report", "--json").stdout)["runs"]
    assert run["state"] == "running" and run["steps"] > first[-1][0]
    two_nodes.ec2ddp("fetch")
    [later] = json.loads(two_nodes.ec2ddp("report", "--from", "ec2ddp-runs", "--json").stdout)["runs"]
    assert later["steps"] > run["steps"], "what was fetched is newer than the report's copy"
