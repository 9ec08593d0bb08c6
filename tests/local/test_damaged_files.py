"""What is damaged never counts as absent."""

import pytest

from tests.reading import assert_refused


def cut(path):
    path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize("name", ["plan.json", "state.json"])
def test_a_run_whose_record_is_damaged_is_still_listed_and_fetched(two_nodes, name):
    (two_nodes.project / "make.py").write_text("open('model.bin', 'w')")
    two_nodes.direct("make.py")
    [run] = two_nodes.runs()
    for node in (0, 1):
        cut(two_nodes.work(node, run["id"]).with_name(name))
    assert f"{name} is damaged" in two_nodes.runs()[0]["reason"]
    assert "model.bin" in two_nodes.ec2ddp("down", "--dry-run").stderr
    two_nodes.ec2ddp("fetch")
    assert (two_nodes.project / "ec2ddp-runs" / run["id"] / "node1/model.bin").exists()


def test_a_local_cluster_s_damaged_record_is_named_and_the_advice_works(two_nodes):
    two_nodes.direct("saver.py", "--", 1)
    record = two_nodes.state_dir / "clusters/default/cluster.json"
    cut(record)
    for command in (["status"], ["down", "--yes"], ["up", "--local"]):
        assert_refused(two_nodes.ec2ddp(*command, check=False), 1, "cluster.json is damaged", "Delete it")
    record.unlink()
    two_nodes.ec2ddp("up", "--local", "--nodes", 2)
    assert [run["state"] for run in two_nodes.runs()] == ["succeeded"]


def test_a_damaged_submission_hides_no_cluster_and_is_not_passed_over(laptop):
    record = laptop.state_dir / "batch/default/train-0101-000000-abcd.json"
    record.parent.mkdir(parents=True)
    record.write_text('{"format": 1, "id": "tr')
    assert_refused(laptop.ec2ddp("stop", check=False), 1, "is damaged", "ec2ddp queue")
    laptop.up()
    shown = laptop.ec2ddp("status")
    assert "is running" in shown.stdout and record.name in shown.stderr


def test_a_price_table_that_is_cut_short_gives_no_wrong_price(laptop):
    laptop.state_dir.mkdir()
    (laptop.state_dir / "prices.csv").write_text(
        "region,instance_type,on_demand_usd_per_hour\nus-east-1,g5.xlarge,1"
    )
    assert_refused(laptop.ec2ddp("cost", "--offline", check=False), 1, "prices.csv is damaged")
