"""The Python API, as a notebook uses it."""

import os
import re
from pathlib import Path

import pytest

import ec2ddp
from ec2ddp import ClusterSpec, Job, Resources, Target

MANUAL = Path(__file__).parents[2] / "docs/python-api.md"


@pytest.fixture
def notebook(laptop, monkeypatch):
    monkeypatch.setattr(os, "environ", laptop.env)
    monkeypatch.chdir(laptop.project)
    return laptop


def test_a_with_tears_down_and_keeps_the_results(notebook):
    job = Job("saver.py", args=[2], launcher="direct")
    with pytest.raises(ZeroDivisionError), ec2ddp.up(ClusterSpec(nodes=2, local=True)) as cluster:
        [run] = cluster.train(job)
        with ec2ddp.connect() as again:
            assert again.execute(["false"]) == {"node0": 1, "node1": 1}
        assert cluster.runs() == [run]
        raise ZeroDivisionError
    assert (run.state, run.exit_code, run.nodes) == ("succeeded", 0, 2)
    assert (notebook.project / "ec2ddp-runs" / run.id / "node0/ckpt/last.pt").exists()
    assert not notebook.root(0).exists()
    assert ec2ddp.down().removed == []
    assert [(summary.id, summary.args) for summary in ec2ddp.compare()] == [(run.id, ["2"])]


def test_listing_commands_and_fetching_every_run(notebook):
    with ec2ddp.up(ClusterSpec(nodes=2, local=True)) as cluster:
        assert repr(cluster) == "<LiveCluster 'default': 2 nodes, running>"
        assert [(found.name, found.provider) for found in ec2ddp.ls()] == [("default", "local")]
        assert cluster.execute("exit $((2 + 3))", "node1") == {"node1": 5}
        with pytest.raises(ec2ddp.UsageError, match="Give a command"):
            cluster.execute([])
        assert ec2ddp.down(dry_run=True).removed
        runs = [cluster.train(Job(Path("saver.py"), args=steps, launcher="single"))[0] for steps in "12"]
        folders = cluster.fetch(to="all", every=True)
    assert folders == [Path("all", run.id) for run in runs]
    assert [summary.id for summary in ec2ddp.compare(folders[1], html="page.html")] == [runs[1].id]
    assert runs[1].id in Path("page.html").read_text()


def test_an_estimate_needs_no_account(notebook):
    one, two = (ec2ddp.estimate(ClusterSpec(nodes=n, instance_type="G5.xlarge")).hourly_usd for n in (1, 2))
    assert 1 < two - one < 1.1


def test_settings_take_what_python_has_at_hand():
    given = Job(Path("a/t.py"), args=["--lr", 0.1, Path("d")], env={"N": 4}, setup="make all", sweep="a=1,2")
    plain = {"env": {"N": "4"}, "setup": ("make all",), "sweep": ("a=1,2",)}
    assert given == Job("a/t.py", args=("--lr", "0.1", "d"), **plain)
    assert Job("t.py", args="--name 'a b'").args == ("--name", "a b")
    assert ClusterSpec(hosts="me@a, b").hosts == ("me@a", "b")
    assert Resources(modules="cuda").modules == ("cuda",)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (ClusterSpec, {"nodes": "2"}, "--nodes: give a whole number, not str"),
        (ClusterSpec, {"nodes": True}, "--nodes: give a whole number, not bool"),
        (ClusterSpec, {"spot": "false"}, "--spot: give True or False"),
        (ClusterSpec, {"budget": "5"}, "--budget: give a number"),
        (Target, {"name": None}, "--name: give text, not NoneType"),
        (Job, {"args": {"--lr": 1}}, "--args: give a list, not dict"),
        (Job, {"args": [["--lr", 1]]}, "--args: give text, not list"),
        (Job, {"args": "it's"}, "Balance the quotes"),
        (Job, {"env": ["A=1"]}, "--env: give a dict"),
        (Resources, {"nodes": 1.5}, "--nodes: give a whole number"),
    ],
)
def test_a_setting_of_the_wrong_type_is_refused(kind, given, message):
    with pytest.raises(ec2ddp.UsageError, match=message):
        kind(**given)


def test_the_manual_names_everything_that_is_offered():
    documented = set(re.findall(r"[`.](\w+)", MANUAL.read_text()))
    methods = [name for kind in (ec2ddp.LiveCluster, ec2ddp.Submission) for name in vars(kind)]
    assert {name for name in (*ec2ddp.__all__, *methods) if name[0] != "_"} - documented == set()
    assert all(getattr(ec2ddp, name) for name in dir(ec2ddp))
