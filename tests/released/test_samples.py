"""What the releases stored opens through today's command. Each `home` in tests/stored is a user's."""

import json
import os
import shutil

import pytest

from tests.released.releases import FIRST, SECOND, STORED, unpack

HOME = STORED / FIRST / "home"
[RUN] = os.listdir(HOME / "state/clusters/default/nodes/node0/runs")
GOOD, BAD = sorted(os.listdir(HOME / "fetched"))
SWEEP = GOOD.removesuffix("-1")
LATER_HOME = STORED / SECOND / "home"


@pytest.fixture
def ana(login_node, tmp_path, request):
    unpack(getattr(request, "param", HOME), tmp_path, tmp_path)
    login_node.project, login_node.state_dir = tmp_path / "project", tmp_path / "state"
    login_node.env["EC2DDP_HOME"] = str(login_node.state_dir)
    return login_node


def ask(laptop, *args):
    return json.loads(laptop.ec2ddp(*args, "--json").stdout)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_submission_is_listed_shown_and_fetched(ana):
    for run in ask(ana, "status", "--name", "hpc")["runs"]:
        stored = json.loads((HOME / "fetched" / run["id"] / "run.json").read_text())
        assert all(run[key] == stored[key] for key in ("state", "exit_code", "started", "ended", "params"))
        assert (run["scheduler"], run["job_id"]) == ("slurm", "41")
    shown = ana.ec2ddp("logs", BAD, "--follow", "--name", "hpc", check=False)
    assert shown.returncode == 7 and (HOME / "fetched" / BAD / "node0.log").read_text() in shown.stdout
    assert [run["id"] for run in ask(ana, "status", "--name", "hpc")["runs"]] == [GOOD, BAD]

    ana.ec2ddp("fetch", SWEEP, "--name", "hpc")
    for run_id in (GOOD, BAD):
        now, then = contents(ana.project / "ec2ddp-runs" / run_id), contents(HOME / "fetched" / run_id)
        new, old = (json.loads(files.pop("run.json")) for files in (now, then))
        assert all(new[key] == old[key] for key in old.keys() - {"format"})
        assert now.items() >= then.items() and "node0/steps.py" not in now


def test_a_new_submission_goes_on_from_the_stored_checkpoint(ana):
    job = ["steps.py", "--launcher", "direct", "--checkpoint", "last.json", "--from", BAD]
    ana.ec2ddp("submit", *job, "--name", "hpc")
    assert "starting from 2\n" in ana.ec2ddp("logs", "--follow", "--name", "hpc").stdout


def test_a_fetched_submission_is_reported(laptop):
    runs = ask(laptop, "report", "--from", HOME / "fetched", "--name", "hpc")["runs"]
    keys = ("id", "sweep", "state", "exit_code", "params", "loss", "notes")
    assert [[run[key] for key in keys] for run in runs] == [
        [GOOD, SWEEP, "succeeded", 0, {"fail": "0"}, 0.2, []],
        [BAD, SWEEP, "failed", 7, {"fail": "2"}, 0.5, []],
    ]


def test_a_local_cluster_is_listed_fetched_and_resumed(ana):
    [cluster] = ask(ana, "ls")["clusters"]
    assert [host["root"] for host in cluster["hosts"]] == [str(ana.root(0)), str(ana.root(1))]
    stored = HOME / "state/clusters/default/nodes/node0/runs" / RUN
    [run] = ana.runs()
    assert (run["state"], run["exit_code"], run["node"], run["rank"]) == ("failed", 7, "node0", 0)
    about = json.loads((stored / "plan.json").read_text())["about"]
    assert {key: run[key] for key in about} == about
    assert ana.ec2ddp("logs", "--node", 0).stdout == (stored / "log").read_text()

    ana.ec2ddp("fetch")
    fetched = ana.project / "ec2ddp-runs" / RUN
    outputs = {name: content for name, content in contents(stored / "work").items() if name != "steps.py"}
    assert contents(fetched / "node0") == outputs
    assert (fetched / "node0.log").read_text() == (stored / "log").read_text()

    output = ana.ec2ddp("resume").stdout
    assert "[node0 rank0] starting from 2\n" in output and "[node1 rank1] starting from 2\n" in output


@pytest.mark.parametrize("ana", [LATER_HOME], indirect=True, ids=[SECOND])
def test_a_stored_save_is_fetched_as_the_release_fetched_it_and_resumed(ana):
    [run] = ana.runs()
    assert (run["state"], run["exit_code"], run["saves"], run["label"]) == ("failed", 7, 1, "first-try")
    ana.ec2ddp("fetch")
    now, then = (contents(root / run["id"]) for root in (ana.project / "ec2ddp-runs", LATER_HOME / "fetched"))
    assert now.keys() == then.keys() and now["checkpoint/last.json"] == b'{"step": 2}'
    assert all(now[name] == then[name] for name in then.keys() - {"run.json", "checkpoint.json"})
    output = ana.ec2ddp("resume").stdout
    assert "resuming with save 1" in output and "[node1 rank1] starting from 2\n" in output


def test_a_fetched_run_with_a_save_is_reported_and_started_from(two_nodes):
    shutil.copytree(LATER_HOME / "fetched", two_nodes.project / "ec2ddp-runs")
    run, submitted = ask(two_nodes, "report")["runs"]
    assert (submitted["state"], submitted["loss"]) == ("failed", 0.5)
    assert (run["state"], run["loss"], run["label"], run["attempts"]) == ("failed", 0.5, "first-try", 1)
    job = ["steps.py", "--checkpoint", "last.json", "--from", f"ec2ddp-runs/{run['id']}"]
    assert "[node1 rank1] starting from 2\n" in two_nodes.direct(*job).stdout


@pytest.mark.parametrize("ana", [STORED / SECOND / "queue-home"], indirect=True, ids=[SECOND])
def test_a_stored_queue_goes_on(ana):
    """Its machine went down while the first run was going."""
    assert [run["state"] for run in ana.runs()] == ["interrupted", "queued", "stopped"]
    ana.ec2ddp("up")
    first, second, _ = (run["id"] for run in ana.runs())
    assert "step 5" in ana.ec2ddp("logs", second, "--follow").stdout
    assert "starting from 2\n" in ana.ec2ddp("logs", first).stdout


@pytest.mark.parametrize("ana", [LATER_HOME], indirect=True, ids=[SECOND])
def test_a_stored_run_folder_with_a_save_is_shown_fetched_and_continued(ana):
    [run] = ask(ana, "logs", "--name", "hpc")["runs"]
    assert (run["state"], run["exit_code"], run["saves"], run["rank"]) == ("failed", 7, 1, 0)
    ana.ec2ddp("fetch", "--name", "hpc")
    assert contents(ana.project / "ec2ddp-runs" / run["id"] / "checkpoint") == {"last.json": b'{"step": 2}'}
    job = ["steps.py", "--launcher", "direct", "--checkpoint", "last.json", "--from", run["id"]]
    ana.ec2ddp("submit", *job, "--name", "hpc")
    assert "starting from 2\n" in ana.ec2ddp("logs", "--follow", "--name", "hpc").stdout
