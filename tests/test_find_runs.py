"""Where `find_runs` looks. No host is started: each place is only its record on this machine."""

import pytest

from ec2ddp import Cluster, Console, Host, LiveCluster, RunInfo, Target, UsageError, state
from ec2ddp.api import runs
from ec2ddp.clusters import lookup
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.run.info import BatchJob
from ec2ddp.errors import NoClusterError
from ec2ddp.model.runs import base_id
from ec2ddp.schedulers import records

SWEEP = "train-0102-030405-abcd"
STORE = "s3://bucket/runs"
PURPOSES = ("control", "read", "resume")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The name was last used without AWS, and there are no credentials, so AWS is not asked."""
    monkeypatch.setenv("EC2DDP_HOME", str(tmp_path))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    write_text(state.adopted_mark("default"), "")


@pytest.fixture
def cluster(home, tmp_path):
    made = Cluster("default", "local", (Host("node0", "127.0.0.1", str(tmp_path / "node0")),))
    cluster_file.save(made)
    return made


@pytest.fixture
def submitted(home):
    job = BatchJob("slurm", "7", None, "/nowhere", "torchrun", False)
    for number in range(2):
        about = {"sweep": SWEEP, "label": "best", "batch": job}
        records.save(RunInfo(f"{SWEEP}-{number}", "train", "default", "succeeded", 1, 1, number, **about))
    return [f"{SWEEP}-0", f"{SWEEP}-1"]


@pytest.fixture
def store(home):
    write_text(state.last_store("default"), STORE)


def find(purpose, run_id=None, **target):
    with runs.find_runs(run_id, Target(**target), Console(quiet=True), purpose) as found:
        return found


@pytest.mark.parametrize("purpose", PURPOSES)
def test_a_cluster_comes_before_the_last_store(cluster, store, purpose):
    assert find(purpose).info == cluster


@pytest.mark.parametrize("purpose", PURPOSES)
def test_with_no_cluster_the_scheduler_comes_before_the_last_store(submitted, store, purpose):
    assert [run.id for run in find(purpose).select(None).runs] == submitted


def test_the_scheduler_refuses_an_unknown_run_and_a_bad_node(submitted):
    with pytest.raises(UsageError, match="'other' names no run"):
        find("control", "other").stop("other")
    with pytest.raises(UsageError, match="'bastion' is not a node such as node1"):
        find("read").logs(None, False, "bastion", None, None)


@pytest.mark.parametrize(
    ("run_id", "place"),
    [
        *((wanted, LiveCluster) for wanted in (None, "tra", "train", "train-0102-", "other")),
        *(
            (wanted, runs.SchedulerRuns)
            for wanted in (SWEEP, f"{SWEEP}-1", "abcd-1", "best", "train-0102-03")
        ),
    ],
)
def test_with_both_the_scheduler_needs_more_than_the_script_s_name(cluster, submitted, run_id, place):
    assert type(find("control", run_id)) is place


def test_a_store_alone_can_be_read_but_not_controlled(store):
    found = find("read").info
    assert (found.store, found.hosts) == (STORE, ())
    with pytest.raises(NoClusterError):
        find("control")


def test_resuming_from_a_store_alone_makes_a_cluster(store, monkeypatch):
    def rebuild(session, run_id, target, console):
        return Cluster(f"for {run_id}", "local", (), store=session.cluster.store)

    monkeypatch.setattr(runs, "rebuild_cluster", rebuild)
    made = find("resume", SWEEP).info
    assert (made.name, made.store) == (f"for {SWEEP}", STORE)


def test_a_store_that_is_named_is_read_without_asking_for_a_cluster(cluster, monkeypatch):
    monkeypatch.setattr(lookup, "find_cluster", lambda *_: pytest.fail("a cluster was looked for"))
    assert find("read", store=STORE).info.store == STORE


@pytest.mark.parametrize("purpose", PURPOSES)
def test_with_nothing_the_error_names_the_next_step(purpose):
    with pytest.raises(NoClusterError, match=r"no cluster 'default'.*`ec2ddp up`"):
        find(purpose)


def test_status_says_that_there_is_no_cluster_only_if_nothing_was_submitted(request, capsys):
    assert runs.status(Target(), Console()) == (None, [])
    assert "There is no cluster 'default'" in capsys.readouterr().err
    ids = request.getfixturevalue("submitted")
    absent, listed = runs.status(Target(), Console())
    assert (absent, [run.id for run in listed], capsys.readouterr().err) == (None, ids, "")


@pytest.mark.parametrize(
    ("run_id", "base"),
    [
        (SWEEP, SWEEP),
        (f"{SWEEP}-12", SWEEP),
        (f"a-1-{SWEEP}-0", f"a-1-{SWEEP}"),
        ("train", None),
        ("7", None),
    ],
)
def test_a_run_s_id_holds_its_sweep_s(run_id, base):
    assert base_id(run_id) == base
