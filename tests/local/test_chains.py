"""Runs that follow each other."""

import pytest

from tests.reading import assert_refused, seen_by_reads

PREPARE = (
    "THEN=os.makedirs('out/v1'); open('out/v1/shard' + os.environ['RANK'], 'w').write('rows'); "
    "os.symlink('v1', 'out/best'); open('last.pkl', 'w').write('I1\\n.')"
)


def queue(laptop, *args):
    return laptop.direct("reads.py", "--enqueue", *args).stdout.strip()


@pytest.mark.parametrize("nodes", [1, 2])
def test_three_stages_are_queued_at_once(laptop, tmp_path, nodes):
    laptop.up(nodes)
    gate = ["--env", f"GATE={tmp_path}/go"]
    laptop.direct("reads.py", *gate, "--env", PREPARE, "--label", "prepare", "-d")
    train = queue(
        laptop, "--data", "data=run:prepare/out/best", "--env", "THEN=open('m', 'w').write('w')", "--", "data"
    )
    evaluate = queue(laptop, "--data", f"weights/model.pt=run:{train}/m", "--", "weights")
    assert [(run["state"], run["after"]) for run in laptop.runs()[1:]] == [
        ("queued", [laptop.runs()[0]["id"]]),
        ("queued", [train]),
    ]
    (tmp_path / "go").touch()
    assert seen_by_reads(laptop.ec2ddp("logs", evaluate, "-f").stdout) == [{"weights/model.pt": "w"}] * nodes
    shards = {f"data/shard{rank}": "rows" for rank in range(nodes)}
    assert seen_by_reads(laptop.ec2ddp("logs", train).stdout) == [shards] * nodes
    assert not (laptop.project / "ec2ddp-runs").exists()
    assert_refused(
        laptop.direct("reads.py", "--data", "x=run:prepare/none", check=False), 1, "has no output none"
    )


def test_outputs_reach_a_run_on_other_nodes(two_nodes, tmp_path):
    share = ["--gpus-per-run", 1]
    blocker = queue(two_nodes, *share, "--env", f"GATE={tmp_path}/go")
    (tmp_path / "own").write_text("local")
    first = queue(two_nodes, *share, "--env", PREPARE, "--data", f"own={tmp_path}/own", "--", "own")
    assert seen_by_reads(two_nodes.ec2ddp("logs", first, "-f").stdout) == [{"own": "local"}]
    two_nodes.ec2ddp("stop", blocker)
    second = queue(two_nodes, *share, "--data", f"data=run:{first}/out/v1", "--", "data")
    assert seen_by_reads(two_nodes.ec2ddp("logs", second, "-f").stdout) == [{"data/shard0": "rows"}]
    assert [run["hosts"] for run in two_nodes.runs()[1:]] == [["node1"], []]


def test_runs_after_one_that_fails_are_not_started_and_go_on_once_it_has(laptop, tmp_path):
    laptop.up()
    fails_once = f"{PREPARE}; time.sleep(1); exit(not os.path.exists('{tmp_path}/mended'))".replace(
        "'out/v1')", "'out/v1', exist_ok=True)"
    ).replace("os.symlink('v1', 'out/best'); ", "")
    first = queue(laptop, "--checkpoint", "last.pkl", "--env", f"GATE={tmp_path}/go", "--env", fails_once)
    second = laptop.direct("reads.py", "--from", first, "-d", "--", "last.pkl").stdout.strip()
    third, other = queue(laptop, "--after", second), queue(laptop)
    (tmp_path / "go").touch()
    assert_refused(laptop.ec2ddp("logs", third, "-f", check=False), 1, f"because run {second} has failed")
    laptop.ec2ddp("logs", other, "-f")
    assert [(run["state"], run["attempts"]) for run in laptop.runs()] == [
        *(("failed", 1), ("failed", 0), ("failed", 0), ("succeeded", 1))
    ]
    assert_refused(laptop.ec2ddp("resume", second, check=False), 1, "Resume that one first")
    assert_refused(laptop.direct("reads.py", "--after", first, check=False), 2, f"run {first} is failed")
    (tmp_path / "mended").touch()
    laptop.ec2ddp("resume", first, "-d")
    assert seen_by_reads(laptop.ec2ddp("resume", second).stdout) == [{"last.pkl": "I1\n."}]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--after", "nothing"], "names no run"),
        (["--data", "x=run:"], "run:RUN/PATH"),
        (["--data", "x=run:a/../b"], "run:RUN/PATH"),
        (["--data", "x=run:nothing/out"], "names no run"),
    ],
)
def test_a_wrong_name_queues_nothing(laptop, flags, said):
    laptop.up()
    assert_refused(laptop.direct("reads.py", "--enqueue", *flags, check=False), 2, said)
    assert not laptop.runs()
