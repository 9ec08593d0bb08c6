"""Scripts that were not written for ec2ddp, and a newcomer's first tries."""

import shutil

import pytest

from tests.reading import assert_refused, echoes

SHARD = """
import os, sys, time
rank = os.environ["RANK"]
if os.path.exists("m.txt"):
    print("loaded", open("m.txt").read())
    sys.exit()
if rank in sys.argv[1]:
    time.sleep(float(sys.argv[2]) * int(rank))
    open("m.txt", "w").write(rank)
time.sleep(1 + float(sys.argv[2]) * (1 - int(rank)))
sys.exit(3)
"""


def first_attempt(laptop, writers, *flags, lag_s=0.3):
    (laptop.project / "shard.py").write_text(SHARD)
    job = ["shard.py", "--checkpoint", "m.txt", *flags, "--", writers, lag_s]
    assert laptop.direct(*job, check=False).returncode == 3


@pytest.mark.parametrize("lag_s", [0.3, 6], ids=["in one save", "in two saves"])
def test_a_node_s_own_file_is_kept_when_another_s_replaces_it(two_nodes, lag_s):
    first_attempt(two_nodes, "01", lag_s=lag_s)
    output = two_nodes.ec2ddp("resume").stdout
    assert output.count("loaded 1") == 2
    log = two_nodes.ec2ddp("logs").stdout
    assert "[node0] ec2ddp: warning: the job wrote another m.txt" in log and "--per-node" in log
    folder = two_nodes.project / two_nodes.ec2ddp("fetch").stdout.strip()
    assert (folder / "node0/replaced-checkpoint/m.txt").read_text() == "0"


def test_a_mere_copy_is_replaced_without_a_warning(two_nodes):
    def train(steps, *flags):
        job = ["saver.py", "--checkpoint", "ckpt/last.pt", "--label", f"to{steps}"]
        return two_nodes.direct(*job, *flags, "--", steps).stdout

    outputs = [train(1), train(2, "--from", "to1"), train(3, "--from", "to2")]
    assert "[node1 rank1] starting from 2" in outputs[2] and "warning" not in "".join(outputs)


@pytest.mark.parametrize(("writers", "warned"), [("01", False), ("0", True)])
def test_a_node_without_its_own_file_is_named(two_nodes, writers, warned):
    first_attempt(two_nodes, writers, "--per-node", "m.txt")
    output = two_nodes.ec2ddp("resume", check=False).stdout
    assert ("warning: node1: no --per-node file" in output, "loaded 0" in output) == (warned, True)


def test_resume_args_are_added_on_every_node_once_there_is_a_checkpoint(two_nodes):
    (two_nodes.project / "flagged.py").write_text(
        "import echo, os, sys\n"
        "echo.report()\n"
        "if len(sys.argv) == 2 and os.environ['RANK'] == '0':\n"
        "    open('m.txt', 'w').write('saved')\n"
        "    __import__('time').sleep(1)\n"
        "    sys.exit(3)\n"
    )
    job = ["flagged.py", "--checkpoint", "m.txt", "--resume-args=--load 'm $x'", "--restarts", 1, "--", "a"]
    given = [echo["args"] for echo in echoes(two_nodes.direct(*job).stdout)]
    assert sorted(given) == [["a"]] * 2 + [["a", "--load", "m $x"]] * 2


def test_run_takes_data_that_git_ignores(laptop):
    (laptop.project / ".gitignore").write_text("data/\n")
    (laptop.project / "data").mkdir()
    (laptop.project / "data/train.bin").write_text("rows")
    (laptop.project / "read.py").write_text("print(open('input/train.bin').read())")
    command = ["run", "read.py", "--local", "--nodes", 2, "--launcher", "direct", "--data", "input/=./data"]
    assert laptop.ec2ddp(*command).stdout.count("] rows") == 2
    shutil.rmtree(laptop.project / "data")
    refused = laptop.ec2ddp(*command, check=False)
    assert_refused(refused, 2, "--data: data does not exist")
    assert "nodes" not in refused.stderr


def test_a_second_run_on_busy_nodes_warns_and_resume_finds_the_first(two_nodes):
    (two_nodes.project / "wait.py").write_text("import time; time.sleep(300)")
    first = two_nodes.direct("wait.py", "--detach")
    run_id = first.stdout.strip()
    assert "warning" not in first.stderr
    assert f"warning: run {run_id} is still going" in two_nodes.direct("echo.py").stderr
    two_nodes.ec2ddp("stop")
    assert_refused(two_nodes.ec2ddp("resume", check=False), 1, f"`ec2ddp resume {run_id}`")
    two_nodes.ec2ddp("down", "--yes")
    assert_refused(two_nodes.ec2ddp("logs", check=False), 1, str(two_nodes.state_dir / "logs/default"))


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["torchrun", "echo.py"], "Leave it out: echo.py runs under torchrun"),
        (["job.sh", "--launcher", "direct"], "--launcher"),
        (["echo.py", "--requirements", "../outside.txt"], "Name a file in"),
    ],
)
def test_habits_from_elsewhere_are_refused_before_there_is_a_cluster(laptop, words, phrase):
    (laptop.project / "job.sh").touch()
    (laptop.project.parent / "outside.txt").touch()
    assert_refused(laptop.ec2ddp("run", "--local", *words, check=False), 2, phrase)
