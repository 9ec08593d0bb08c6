"""The release's Python API: its names and signatures, and what its calls return."""

import dataclasses
import inspect
import os
from pathlib import Path
from unittest import mock

import pytest

import ec2ddp
from tests.lab.harness import wait_until
from tests.released.promises import assert_attributes, promised

API = promised("python")


def default_of(field):
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def shown(value):
    """As repr, but a dataclass leaves out its defaults, so that it can gain fields."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    given = [f.name for f in dataclasses.fields(value) if getattr(value, f.name) != default_of(f)]
    return f"{type(value).__name__}({', '.join(f'{name}={getattr(value, name)!r}' for name in given)})"


def parameters(function):
    fields = {f.name: f for f in dataclasses.fields(function)} if dataclasses.is_dataclass(function) else {}
    found = []
    for name, one in inspect.signature(function).parameters.items():
        default = default_of(fields[name]) if name in fields else one.default
        kind = "" if one.kind is one.POSITIONAL_OR_KEYWORD else f"{one.kind.description} "
        required = default is one.empty or default is dataclasses.MISSING
        found += [] if name == "self" else [kind + name + ("" if required else f"={shown(default)}")]
    return found


@pytest.mark.parametrize("name", API["names"])
def test_a_name_is_in_the_package(name):
    assert name in ec2ddp.__all__ and getattr(ec2ddp, name).__name__ == name


@pytest.mark.parametrize(("name", "before"), API["signatures"].items())
def test_parameters_keep_their_order_and_defaults(name, before):
    owner, _, method = name.partition(".")
    now = parameters(getattr(getattr(ec2ddp, owner), method) if method else getattr(ec2ddp, owner))
    # One that was required may have gained a default.
    kept = [new if "=" in old else new.partition("=")[0] for old, new in zip(before, now, strict=False)]
    assert kept == before
    assert all("=" in new or new.startswith("variadic") for new in now[len(before) :])


def test_a_usage_error_is_a_kind_of_the_one_error():
    assert issubclass(ec2ddp.UsageError, ec2ddp.Ec2ddpError) and issubclass(ec2ddp.Ec2ddpError, Exception)


@pytest.fixture
def here(login_node, monkeypatch):
    """This process stands where the laptop's command does."""
    monkeypatch.chdir(login_node.project)
    with mock.patch.dict(os.environ, login_node.env, clear=True):
        yield


def test_settings_are_frozen_values_that_check_themselves():
    job = ec2ddp.Job(Path("train.py"), args="--lr 0.1", secret="TOKEN")
    assert job == ec2ddp.Job("train.py", None, ["--lr", 0.1], secret=["TOKEN"])
    assert dataclasses.replace(job, restarts=2).args == ("--lr", "0.1")
    assert {ec2ddp.Target("a"), ec2ddp.Target(name="a")} == {ec2ddp.Target("a")}
    with pytest.raises(dataclasses.FrozenInstanceError):
        job.restarts = 2
    with pytest.raises(ec2ddp.UsageError, match="nodes"):
        ec2ddp.ClusterSpec(nodes=0)


def test_a_cluster(here):
    heard = []

    class Listener(ec2ddp.Console):
        def output(self, lines):
            heard.append(lines)

    job = ec2ddp.Job("steps.py", launcher="direct", checkpoint="last.json")
    with ec2ddp.up(ec2ddp.ClusterSpec(2, True), console=Listener(yes=True, quiet=True)) as cluster:
        assert isinstance(cluster, ec2ddp.LiveCluster) and isinstance(cluster.info.hosts[1], ec2ddp.Host)
        assert ec2ddp.ls() == [cluster.refresh()] == [cluster.info]
        assert cluster.execute("exit 3") == {"node0": 3, "node1": 3}
        assert cluster.push("echo.py", "data/echo.py") == "data/echo.py"
        [failed] = cluster.train(dataclasses.replace(job, args="--fail 2"))
        assert isinstance(failed, ec2ddp.RunInfo) and (failed.state, failed.exit_code) == ("failed", 7)
        assert b"[node0 rank0] step 2\n" in b"".join(heard)
        assert_attributes(cluster.info, "a cluster")
        assert_attributes(cluster.info.hosts[0], "a host")
        assert_attributes(failed, "a run")
        assert cluster.resume() == [failed.id] and cluster.wait(failed.id).state == "succeeded"
        [paused] = cluster.start(dataclasses.replace(job, args="--pause 1", fresh=True))
        wait_until(lambda: cluster.runs(paused)[0].saves, what="its first save")
        assert_attributes(cluster.stacks()[0], "a group of stacks")
        with ec2ddp.tensorboard(port=0) as board:
            assert_attributes(board, "a board")
        with ec2ddp.open_runs() as again:
            assert [(run.id, run.state) for run in again.stop()] == [(paused, "stopped")]
        assert [run.id for run in cluster.runs()] == [failed.id, paused]
        assert [run.id for run in cluster.logs()] == [paused]
        assert cluster.fetch(failed.id, "mine") == [Path("mine", failed.id)]
        [queued] = cluster.enqueue(dataclasses.replace(job, fresh=True))
        with ec2ddp.connect() as again:
            assert again.wait(queued).state == "succeeded"
        report = cluster.doctor(python="/absent/python")
        assert_attributes(report, "a doctor's report")
        assert_attributes(report.checks[0], "a check")
        assert_attributes(ec2ddp.down(dry_run=True), "a removal")
    assert [summary.id for summary in ec2ddp.compare([failed.id, paused])] == [failed.id, paused]
    with pytest.raises(ec2ddp.Ec2ddpError):
        ec2ddp.connect()


def test_run_and_compare(here):
    job = ec2ddp.Job("steps.py", launcher="direct", sweep="pause=0,9")
    runs, removal = ec2ddp.run(ec2ddp.ClusterSpec(local=True), job)
    assert [(run.state, run.params) for run in runs] == [("succeeded", {"pause": n}) for n in "09"]
    assert_attributes(removal, "a removal")
    summaries = ec2ddp.compare()
    assert_attributes(summaries[0], "a summary")
    assert {one.settings: one.loss for one in summaries} == {"pause=0": 0.2, "pause=9": 0.2}


def test_an_estimate():
    estimate = ec2ddp.estimate(ec2ddp.ClusterSpec(nodes=2), ec2ddp.Target(region="us-west-2"), offline=True)
    assert_attributes(estimate, "an estimate")
    assert_attributes(estimate.lines[0], "a line")
    assert estimate.hourly_usd == pytest.approx(sum(line.hourly_usd for line in estimate.lines))


def test_a_ranking_of_gpus():
    offers = ec2ddp.rank_gpus(ec2ddp.ClusterSpec(), ec2ddp.Target(region="us-west-2"), offline=True)
    assert_attributes(offers[0], "an offer")


def test_a_submission(here, tmp_path):
    job = ec2ddp.Job("steps.py", launcher="direct", sweep="fail=0,2")
    sweep = ec2ddp.submit(job, ec2ddp.Resources())
    good, bad = sweep.runs
    assert isinstance(sweep, ec2ddp.Submission) and ec2ddp.submitted().id == sweep.id
    assert_attributes(bad, "a submitted run")
    assert (bad.job_id, bad.params) == ("41", {"fail": "2"}) and Path(bad.folder).is_dir()
    for statuses in (sweep.wait(), sweep.status(), sweep.stop()):
        assert_attributes(statuses[bad.id], "a submitted run")
        ends = {key: (one.state, one.exit_code) for key, one in statuses.items()}
        assert ends == {good.id: ("succeeded", 0), bad.id: ("failed", 7)}
    assert sweep.logs() == {good.id: 0, bad.id: 7}
    assert [summary.loss for summary in ec2ddp.compare(sweep.fetch())] == [0.2, 0.5]

    (tmp_path / "bin/sbatch").write_text("#!/bin/bash\nexit 1\n")
    with pytest.raises(ec2ddp.Ec2ddpError):
        ec2ddp.submit(job, ec2ddp.Resources())
