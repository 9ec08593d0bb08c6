"""What a release has stored must open in every later one. The samples in stored/ are never edited."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from ec2ddp.clusters.providers import cluster_file
from ec2ddp.clusters.providers.ec2 import origin
from ec2ddp.clusters.providers.ec2.record import as_tags, read_record
from ec2ddp.core.paths import Root
from ec2ddp.core.run.plan import PLAN
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.node.runs import records, stored_copy
from ec2ddp.settings import config
from ec2ddp.settings.cluster import ClusterSpec
from ec2ddp.settings.job import Job

FIRST = Path(__file__).parent / "stored/1"


def test_config():
    assert config.load(ClusterSpec, {}, FIRST) == ClusterSpec(
        2, instance_type=("g5.xlarge", "g4dn.xlarge"), bastion=False, ttl="12:00:00", budget=25
    )
    assert config.load(Job, {}, FIRST).args == ("--lr", "1e-4")


def test_tags():
    tags = json.loads((FIRST / "key-pair-tags.json").read_text())
    record = read_record({"Tags": as_tags(tags)})
    assert (record.nodes, record.deadline, record.node_price.usd) == (2, 1798217000, 0.526)
    assert tags.keys() - record.tags().keys() == {"Name", "ec2ddp:cluster", "ec2ddp:owner", "ec2ddp:format"}


def test_local_state(tmp_path, monkeypatch):
    monkeypatch.setenv("EC2DDP_HOME", str(tmp_path))
    shutil.copytree(FIRST, tmp_path / "clusters/default")
    assert cluster_file.load("default").nodes[0].id == "ana@gpu-a:2222"
    assert origin.recall("default")[0].region == "us-west-2"


def test_a_run_on_a_node(tmp_path):
    shutil.copytree(FIRST, tmp_path / "runs/old")
    [run] = records.describe_all(Root(str(tmp_path)))
    assert (run.id, run.state, run.exit_code) == ("train-1225-090000-ab12", "failed", 7)
    plan = PLAN.read(FIRST / "plan.json")
    assert (plan.job.entry, plan.job.secret, plan.job.setup) == (("train.py",), ("HF_TOKEN",), ("make",))
    assert "/home/ana/project" not in repr(plan.job)


def test_a_copy_in_the_store():
    store = LocalFolder(str(FIRST.parent / "2/store"))
    [run] = stored_copy.stored_runs(store)
    assert (run.state, run.saves, run.store_problem) == ("failed", 1, None)
    assert stored_copy.stored_files(store, "node0", run.id).keys() == {"log", "work/metrics.jsonl"}


def test_a_fetched_run(tmp_path):
    shutil.copytree(FIRST, tmp_path / "train-1225-090000-ab12")
    command = [Path(sys.executable).with_name("ec2ddp"), "report", "--from", tmp_path, "--json"]
    assert json.loads(subprocess.check_output(command))["runs"][0]["state"] == "failed"
