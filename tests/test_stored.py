"""What a release has stored must open in every later one. The samples in stored/ are never edited.

tests/released/test_samples.py opens the home folders through the command.
"""

import datetime
import importlib
import json
import re
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from ec2ddp.bundled import PACKAGE, TRAINERS
from ec2ddp.clusters import history, stopped
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.clusters.providers.ec2 import equip_bastion, guests, origin, record
from ec2ddp.clusters.providers.ec2.inventory import as_instance
from ec2ddp.clusters.providers.ec2.record import as_tags, read_record
from ec2ddp.core.files.documents import Format
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.plan import PLAN
from ec2ddp.core.store import pool
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.errors import NodeError
from ec2ddp.node.agent import limits
from ec2ddp.node.batch import run_folder
from ec2ddp.node.machine import guard
from ec2ddp.node.runs import records
from ec2ddp.node.saves import run_index, stored_copy
from ec2ddp.node.saves.manifests import SAVE, read_saves
from ec2ddp.node.supervisor.config import SUPERVISOR_CONFIG
from ec2ddp.node.supervisor.tickets import TICKET
from ec2ddp.runs import receipts, results
from ec2ddp.schedulers import records as submitted
from ec2ddp.settings import config
from ec2ddp.settings.cluster import ClusterSpec
from ec2ddp.settings.job import Job
from tests.released import releases
from tests.released.releases import RELEASES, STORED

FIRST, SECOND = (STORED / release for release in RELEASES)

# Each format, and the names of its samples within a release's folder.
SAMPLES = {
    PLAN: "**/plan.json",
    records.STATE: "**/state.json",
    SAVE: "**/saves/*/*.json",
    stored_copy._INDEX: "**/index.json",
    TICKET: "**/queue/*/0*.json",
    SUPERVISOR_CONFIG: "**/orders.json",
    equip_bastion.BASTION_CONFIG: "**/commission.json",
    run_folder.BATCH_SPEC: "**/job.sh",
    run_folder.FOLDER_FORMAT: "**/format",
    submitted._RECORD: "**/batch/hpc/*.json",
    origin._ORIGIN: "**/origin.json",
    record._RECORD: "key-pair-tags.json",
    cluster_file._CLUSTER: "**/cluster.json",
    config._FORMAT: "ec2ddp.yaml",
    pool.TREE: "**/deployed-*.json",
    run_index._INDEX: "**/index/runs.json",
    receipts._RECEIPT: "**/state/fetched/*.json",
    stopped._SEEN: "**/clusters/*/runs.json",
    history._BILL: "**/bills/*.json",
    results.FETCHED: "**/run.json",
}
# A version that is new since the last release belongs here until that release's samples are added.
IN_NO_RELEASE = {PLAN: {2}, submitted._RECORD: {2}, SAVE: {2}, stored_copy._INDEX: {2}}
IN_NO_RELEASE |= {records.STATE: {3}, run_index._INDEX: {1}, receipts._RECEIPT: {1}, stopped._SEEN: {1}}
IN_NO_RELEASE |= {history._BILL: {1}}


def read_json(path):
    return json.loads(path.read_text())


def opened_version(format_, sample):
    """Opens a sample, and returns the version that it has. None if the file holds no such document."""
    text = sample.read_text()
    if sample.name == "ec2ddp.yaml":
        assert config.load(ClusterSpec, {}, sample.parent).nodes == 2
        return int(re.search(r"^version: (\d+)", text, re.MULTILINE)[1])
    if sample.name == "key-pair-tags.json":
        assert read_record({"Tags": as_tags(json.loads(text))})
        return int(json.loads(text)["ec2ddp:format"])
    if sample.name == "format":
        text = json.dumps({"format": int(text)})
    if sample.name == "job.sh":
        text = text.partition("<<'JOB'\n")[2].removesuffix("JOB\n")
        if not text:  # The first release's scripts were plain shell.
            return None
    assert format_.loads(text, sample) is not None
    return json.loads(text).get("format", 1)


def test_every_format_in_the_source_is_listed():
    found = []
    for path in PACKAGE.rglob("*.py"):
        for name in re.findall(r"^(\w+)(?::.*)? = Format\(", path.read_text(), re.MULTILINE):
            module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            found.append(getattr(importlib.import_module(module), name))
            assert found[-1] in SAMPLES, f"{module}.{name} needs an entry in SAMPLES"
    assert set(found) == set(SAMPLES) and all(isinstance(one, Format) for one in found)


@pytest.mark.parametrize("format_", SAMPLES, ids=SAMPLES.values())
def test_every_version_of_a_format_has_a_sample_that_opens(format_):
    samples = [path for folder in (FIRST, SECOND) for path in folder.glob(SAMPLES[format_])]
    versions = {opened_version(format_, sample) for sample in samples} - {None}
    assert versions == set(range(1, format_.version + 1)) - IN_NO_RELEASE.get(format_, set())


def test_the_trainers_formats_have_no_version_beyond_their_samples():
    """tests/trainers opens the released ones. Version 3 of snapshots and 2 of Averaged's are in none yet."""
    migrations = re.search(
        r"^MIGRATIONS.* = \((.*)\)$", (TRAINERS / "trainkit/snapshot.py").read_text(), re.M
    )
    assert migrations[1] == "_with_pacing, _with_outer_step"
    assert "\nFORMAT = 2\n" in (TRAINERS / "ec2ddp_sync/states.py").read_text()


def test_config():
    assert config.load(ClusterSpec, {}, FIRST) == ClusterSpec(
        2, instance_type=("g5.xlarge", "g4dn.xlarge"), bastion=False, ttl="12:00:00", budget=25
    )
    assert config.load(Job, {}, FIRST).args == ("--lr", "1e-4")
    assert config.load(ClusterSpec, {}, SECOND) == ClusterSpec(2, ttl="8h", idle="1h")


def test_tags():
    tags = read_json(FIRST / "key-pair-tags.json")
    record = read_record({"Tags": as_tags(tags)})
    assert (record.nodes, record.deadline, record.node_price.usd) == (2, 1798217000, 0.526)
    assert tags.keys() - record.tags().keys() == {"Name", "ec2ddp:cluster", "ec2ddp:owner", "ec2ddp:format"}


def test_the_tags_of_an_unattended_cluster_with_a_guest():
    record = read_record({"Tags": as_tags(read_json(SECOND / "key-pair-tags.json"))})
    assert (record.unattended, record.spot, record.budget, record.gpus) == (True, True, 40, 1)
    assert (record.store, record.user_tags) == ("s3://ec2ddp-123456789012-us-west-2", {"team": "vision"})
    assert record.as_type("g5.xlarge").node_ceiling.usd == 1.006
    [guest] = guests.listed({"Tags": as_tags(read_json(SECOND / "door-group-tags.json"))})
    assert guest.comment == "ben@laptop"


@pytest.mark.parametrize(
    ("folder", "names"),
    [(FIRST, ["bastion", "node0", "node1"]), (SECOND, ["bastion", "node0"])],
    ids=RELEASES,
)
def test_instances_are_named_by_their_tags(folder, names):
    described = [
        one | {"LaunchTime": datetime.datetime.fromisoformat(one["LaunchTime"])}
        for one in read_json(folder / "instances.json")
    ]
    assert sorted(as_instance(one).host.name for one in described) == names


def test_local_state(tmp_path, monkeypatch):
    monkeypatch.setenv("EC2DDP_HOME", str(tmp_path))
    shutil.copytree(FIRST, tmp_path / "clusters/default", ignore=shutil.ignore_patterns("home", "bastion"))
    assert cluster_file.load("default").nodes[0].id == "ana@gpu-a:2222"
    assert origin.recall("default")[0].region == "us-west-2"


def test_the_local_state_of_a_cluster_on_ec2(tmp_path, monkeypatch):
    monkeypatch.setenv("EC2DDP_HOME", str(shutil.copytree(SECOND / "ec2-state", tmp_path / "state")))
    cluster = cluster_file.load("default")
    assert (cluster.unattended, cluster.tags, cluster.door.name) == (True, {"team": "vision"}, "bastion")
    assert origin.recall("default")[0].owner == "ana/ana"


def test_a_run_on_a_node(tmp_path):
    shutil.copytree(FIRST, tmp_path / "runs/old", ignore=shutil.ignore_patterns("home", "bastion"))
    [run] = records.describe_all(Root(str(tmp_path)))
    assert (run.id, run.state, run.exit_code) == ("train-1225-090000-ab12", "failed", 7)
    plan = PLAN.read(FIRST / "plan.json")
    assert (plan.job.entry, plan.job.secret, plan.job.setup) == (("train.py",), ("HF_TOKEN",), ("make",))
    assert "/home/ana/project" not in repr(plan.job)


def test_a_copy_in_the_store(tmp_path):
    store = LocalFolder(str(shutil.copytree(SECOND / "bucket", tmp_path / "bucket")))
    [run] = run_index.stored_runs(store)
    assert (run.state, run.saves, run.store_problem) == ("failed", 1, None)
    assert stored_copy.stored_files(store, "node0", run.id).keys() == {"log", "work/metrics.jsonl"}
    assert len(read_saves(store, run.id, pytest.fail)) == 1


def test_a_fetched_run(tmp_path):
    (tmp_path / "train-1225-090000-ab12").mkdir()
    shutil.copy(FIRST / "run.json", tmp_path / "train-1225-090000-ab12")
    command = [Path(sys.executable).with_name("ec2ddp"), "report", "--from", tmp_path, "--json"]
    assert json.loads(subprocess.check_output(command))["runs"][0]["state"] == "failed"


def limits_as_read(guard_class, root, monkeypatch):
    """What a guard takes from the limits.json in `root`. It is not started, and opens no port."""
    monkeypatch.setitem(guard_class.reload.__globals__, "STATUS_FILE", str(root / "status.json"))
    guard_class.reload(types.SimpleNamespace(root=str(root), limits=None))
    return read_json(root / "status.json")


@pytest.mark.parametrize("folder", [FIRST, SECOND], ids=RELEASES)
def test_today_s_guard_reads_a_release_s_limits(tmp_path, monkeypatch, folder):
    shutil.copy(folder / "limits.json", tmp_path)
    assert limits_as_read(guard.Guard, tmp_path, monkeypatch) == read_json(folder / "limits.json")


@pytest.mark.parametrize(
    ("release", "source"),
    [(releases.FIRST, "src/ec2ddp/node/guard.py"), (releases.SECOND, "src/ec2ddp/node/machine/guard.py")],
)
def test_a_release_s_guard_reads_today_s_limits(tmp_path, monkeypatch, release, source):
    """A guard is part of its instance's user data, so no upgrade replaces it."""
    old = runpy.run_path(str(releases.check_out(release, tmp_path / "release", source) / source))
    assert (old["PORT"], old["STATUS_FILE"]) == (guard.PORT, guard.STATUS_FILE)
    monkeypatch.setattr(limits, "STATUS_FILE", tmp_path / "status.json")
    monkeypatch.setattr(limits, "GUARD_WAIT_S", -1)
    with pytest.raises(NodeError, match="not running"):
        limits.set_limits(Caller(None, Root(str(tmp_path))), 1798296620, 3600, ["172.31.0.5"])
    read = limits_as_read(old["Guard"], tmp_path, monkeypatch)
    assert read == read_json(tmp_path / "limits.json")
    assert (read["deadline"], read["idle_s"], read["peers"]) == (1798296620, 3600, ["172.31.0.5"])
