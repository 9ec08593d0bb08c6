"""S3 as the store: runs outlast their cluster, and their laptop."""

import json
import os
import re
import shutil

from tests.lab.ec2.clusters import launches, lose_local_state, status, up
from tests.lab.harness import wait_until
from tests.reading import assert_refused

STORE = ["--store", "s3://ec2ddp-team/nights"]
EXACT = ["exact.py", "--launcher", "direct", "--checkpoint", "ckpt"]


def test_a_run_goes_on_from_another_laptop_with_no_cluster(account):
    lab = account
    (lab.home / "rows").mkdir()
    (lab.home / "rows/née 1.bin").write_bytes(os.urandom(20_000_000))
    (lab.home / ".ec2ddpignore").write_text("rows")
    up(lab, "--nodes", 2, "--no-bastion", "--spot", *STORE)
    job = [*EXACT, "--data", "input=rows", "--setup", "test -s 'input/née 1.bin'", "-d"]
    run_id = lab.ec2ddp("train", *job, "--", "shards", 1000, "--megabytes", 10).stdout.strip()
    wait_until(lambda: status(lab)["runs"][0]["saves"] >= 2, 90)
    lab.ec2ddp("down", "--yes")
    assert [run["state"] for run in status(lab)["runs"]] == ["stopped"]

    lose_local_state(lab)
    shutil.rmtree(lab.home / "rows")
    (lab.home / "exact.py").unlink()
    last = max(map(int, re.findall(r"rank1\] saved (\d+)", lab.ec2ddp("logs", *STORE).stdout)))
    folder = lab.home / lab.ec2ddp("fetch", *STORE).stdout.strip()
    assert (folder / "checkpoint/rank1.pt").stat().st_size > 10_000_000
    assert len(launches(lab)) == 1
    assert_refused(lab.ec2ddp("resume", *STORE, check=False), 2, "Go ahead?")
    output = lab.ec2ddp("resume", run_id, "--yes", *STORE, "--", "shards", last + 2).stdout
    assert {int(step) for step in re.findall(r"starting from (\d+)", output)} in ({last}, {last - 1})
    assert launches(lab)[1].params["InstanceMarketOptions"]["MarketType"] == "spot"
    assert not [call for call in lab.calls if call.action == "CreateAccessKey"]


def test_data_goes_up_once_and_from_and_report_reach_past_the_cluster(account):
    lab = account
    (lab.home / "rows.bin").write_bytes(b"rows")
    (lab.home / "metrics.py").write_text("import exact\nopen('metrics.jsonl', 'w').write('{\"loss\": 0.25}')")
    job = ["metrics.py", *EXACT[1:], "--data", "input.bin=rows.bin", "--no-bastion", "--yes", *STORE]
    assert "Storing 4 B" in lab.ec2ddp("run", *job, "--to", "first", "--", "file", 1).stderr
    assert "of input.bin" not in lab.ec2ddp("run", *job, "--to", "first", "--", "file", 2).stderr
    first, _ = json.loads(lab.ec2ddp("report", "--json").stdout)["runs"]
    assert first["loss"] == 0.25
    shutil.rmtree(lab.home / "ec2ddp-runs")
    output = lab.ec2ddp(
        "run", *EXACT, "--from", first["id"], "--local", "--nodes", 2, *STORE, "--", "file", 1
    )
    assert output.stdout.count("starting from 1") == 2


def test_a_bucket_that_refuses_is_reported_and_tried_again(account):
    lab = account
    up(lab, "--no-bastion", *STORE)
    lab.fail("PutObject", "AccessDenied", 10**6, status=403)
    lab.ec2ddp("train", *EXACT, "-d", "--", "file", 1)
    wait_until(lambda: "AccessDenied" in lab.ec2ddp("status").stdout)
    assert status(lab)["runs"][0]["saves"] == 0
    lab.clear_faults()
    wait_until(lambda: [(run["saves"], run["store_problem"]) for run in status(lab)["runs"]] == [(1, None)])


def test_without_its_bucket_nothing_is_made(api_lab):
    assert_refused(api_lab.ec2ddp("up", "--yes", *STORE, check=False), 1, "account init --bucket ec2ddp-team")
    assert_refused(api_lab.ec2ddp("up", "--store", "bucket", check=False), 2, "s3://BUCKET")
    assert not launches(api_lab)
