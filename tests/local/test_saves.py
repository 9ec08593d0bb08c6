"""Between attempts, --checkpoint behaves as if all ranks shared one disk."""

import json
import os
import re
import shutil
import signal
import time

import pytest

from tests.lab.harness import wait_until
from tests.reading import assert_refused, read_until

EXACT = ["exact.py", "--checkpoint", "ckpt"]


def starts(output):
    return [int(step) for step in re.findall(r"rank0\] starting from (\d+)", output)]


def fetched(laptop, *args):
    return laptop.project / laptop.ec2ddp("fetch", *args).stdout.strip()


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("layout", "latest", "files"),
    [
        ("file", "ckpt/last.pt", ["last.pt"]),
        ("shards", "ckpt", ["rank0.pt", "rank1.pt"]),
        ("steps", "ckpt/step-4", [f"step-{step}/rank{rank}.pt" for step in (5, 6) for rank in (0, 1)]),
        ("flat", "ckpt", [f"rank{rank}-step{step}.pt" for rank in (0, 1) for step in (5, 6)]),
    ],
)
def test_a_rank_dies_while_the_others_save(two_nodes, layout, latest, files):
    flags = ["--restarts", 1, "--resume-args=--load {latest}"]
    result = two_nodes.direct(*EXACT, *flags, "--", layout, 6, "--die-in", 5, "--pause", 2.5)
    # Rank 0 alone writes the one file, so its fifth save is whole.
    assert starts(result.stdout) == [0, 5 if layout == "file" else 4], result.stdout
    assert "starting from 0 with None" in result.stdout and f"with {latest} and" in result.stdout
    assert re.search(r"resuming with save \d", result.stdout) and "saves committed" in result.stderr
    assert names(fetched(two_nodes) / "checkpoint") == [*files, "train.log"]
    [run] = two_nodes.runs()
    assert run["saves"] >= 3 and run["started"] < run["saved_at"] <= run["ended"]
    if layout == "steps":  # What rank 0 has deleted does not pile up on the other node.
        assert sorted(os.listdir(two_nodes.work(1, run["id"]) / "ckpt")) == ["step-5", "step-6", "train.log"]


@pytest.mark.soak
def test_a_distributed_checkpoint_that_is_cut_between_two_tensors_is_no_save(two_nodes):
    job = ["sharded.py", "--checkpoint", "ckpt", "--resume-args={latest}", "--restarts", 1]
    output = two_nodes.ec2ddp("train", *job).stdout
    [saved], [loaded] = (re.findall(rf"rank0\] {word} 2 (\w+)", output) for word in ("saved", "loaded"))
    assert loaded == saved
    assert names(fetched(two_nodes) / "checkpoint") == [
        f"latest/{n}" for n in (".metadata", "__0_0.distcp", "__1_0.distcp")
    ]


@pytest.mark.parametrize("lost", [0, 1])
def test_any_one_node_s_disk_can_go(two_nodes, lost):
    two_nodes.direct(*EXACT, "--", "shards", 4, "--die-in", 4, check=False)
    shutil.rmtree(two_nodes.root(lost))
    assert starts(two_nodes.ec2ddp("resume").stdout) == [3]


def test_a_damaged_save_gives_way_to_the_one_before_and_says_so(laptop):
    laptop.up()
    laptop.direct(*EXACT, "--", "shards", 4, "--die-in", 4, "--pause", 2.5, check=False)
    [run] = laptop.runs()
    saves = laptop.root(0) / "saves" / run["id"]
    files = json.loads(max(saves.glob("*.json")).read_text())["files"]
    [[[blob, _]]] = [file[2] for file in files if file[0] == "ckpt/rank0.pt"]
    for path in (saves / "blobs" / blob, laptop.work(0, run["id"]) / "ckpt/rank0.pt"):
        path.write_bytes(b"rot")
    output = laptop.ec2ddp("resume").stdout
    assert starts(output) == [2] and "cannot be used, so an earlier one is tried" in output


def test_a_clock_that_steps_back_changes_nothing(two_nodes):
    def go_on():
        return two_nodes.direct(*EXACT, "--from", two_nodes.runs()[-1]["id"], "--", "file", 4).stdout

    two_nodes.direct(*EXACT, "--restarts", 0, "--", "file", 2)
    go_on()
    stale = two_nodes.work(1, two_nodes.runs()[-1]["id"]) / "ckpt/last.pt"
    os.utime(stale, (time.time() + 3600,) * 2)
    assert starts(go_on()) == [4]


def test_a_log_is_no_save_and_a_restart_without_one_says_so(two_nodes):
    flags = ["--restarts", 1, "--resume-args=--load yes"]
    result = two_nodes.direct(*EXACT, *flags, "--", "shards", 1, "--die-in", 1, check=False)
    assert starts(result.stdout) == [0, 0] and "with yes" not in result.stdout
    assert "warning: there is no save of ckpt, so the job starts over" in result.stdout
    assert two_nodes.runs()[0]["saves"] == 0


HALF_WRITTEN = """
import os, signal, time, zipfile
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.makedirs("ckpt", exist_ok=True)
print("found", os.listdir("ckpt"), flush=True)
time.sleep(1)
if os.environ["RANK"] == "1":
    time.sleep(1.5)
    os._exit(9)
with zipfile.ZipFile("ckpt/rank0.pt", "w") as archive:
    archive.writestr("weights", os.urandom(100_000))
time.sleep(60)
"""


def test_half_a_first_checkpoint_does_not_rest_while_its_writer_outlives_the_failed_rank(two_nodes):
    (two_nodes.project / "half.py").write_text(HALF_WRITTEN)
    result = two_nodes.direct("half.py", "--checkpoint", "ckpt", "--restarts", 1, check=False)
    assert re.findall(r"found \[(.*)\]$", result.stdout, re.MULTILINE) == [""] * 4


def test_a_status_file_that_never_rests_holds_no_save_up(laptop):
    (laptop.project / "busy.py").write_text(
        "import json, os, time\nos.makedirs('ckpt')\n"
        "for step in range(1000):\n"
        "    json.dump({'step': step}, open('ckpt/where.json', 'w'))\n"
        "    if step % 20 == 10: json.dump({'step': step}, open('ckpt/model.json', 'w'))\n"
        "    time.sleep(0.2)"
    )
    laptop.up()
    laptop.direct("busy.py", "--checkpoint", "ckpt", "--detach")
    model = fetched(laptop) / "checkpoint/model.json"
    wait_until(lambda: fetched(laptop) and model.exists() and json.loads(model.read_text())["step"] >= 30)
    assert re.search(r"running .* \d+, \d+s ago", laptop.ec2ddp("status").stdout)


def test_new_arguments_and_from(two_nodes):
    two_nodes.direct(*EXACT, "--", "file", 3, "--die-in", 2, "--pause", 0.5, check=False)
    assert "saved 4" in two_nodes.ec2ddp("resume", "--", "file", 4, "--pause", 0).stdout
    [first] = two_nodes.runs()
    assert first["args"] == ["file", "4", "--pause", "0"]
    other = two_nodes.direct(*EXACT, "--", "file", 1)
    assert starts(other.stdout) == [0] and f"`--from {first['id']}`" in other.stderr
    assert starts(two_nodes.direct(*EXACT, "--from", first["id"][-4:], "--", "file", 4).stdout) == [4]
    assert_refused(two_nodes.direct(*EXACT, "--from", "nothing", check=False), 2, "--from", "Fetch it first")

    fetched(two_nodes, first["id"])
    two_nodes.ec2ddp("down", "--yes")
    two_nodes.ec2ddp("up", "--local", "--nodes", 3)
    output = two_nodes.direct(*EXACT, "--from", first["id"], "--", "file", 4).stdout
    assert output.count("starting from 4") == 3 and two_nodes.runs()[0]["saves"] == 0


def test_fresh_leaves_out_a_checkpoint_in_the_project_and_seed_data_is_never_written(laptop):
    laptop.up()
    laptop.direct(*EXACT, "--", "file", 2, "--pause", 0)
    shutil.copytree(fetched(laptop) / "checkpoint", laptop.project.parent / "seed")
    seed = (laptop.project.parent / "seed/last.pt").read_bytes()
    other = ["exact.py", "--checkpoint", "./ckpt/", "--data", "ckpt=../seed"]
    assert starts(laptop.direct(*other, "--", "file", 3, "--pause", 0).stdout) == [2]
    assert [path.read_bytes() for path in laptop.root(0).glob("views/*/*/ckpt/last.pt")] == [seed]
    shutil.copytree(laptop.project.parent / "seed", laptop.project / "ckpt")
    assert starts(laptop.direct(*EXACT, "--fresh", "--", "file", 0).stdout) == [0]


GRACEFUL = """
import os, signal, sys, time, torch
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(1))
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
print("ready", flush=True)
while not stopping:
    time.sleep(0.1)
time.sleep(3 * int(os.environ["RANK"]))
for _ in range(10):
    next(batches)
torch.save(len(stopping), f"rank{os.environ['RANK']}.pt")
print("signalled", len(stopping), "time")
"""


def test_each_rank_has_its_time_to_save_with_its_data_loader_and_one_signal(laptop):
    (laptop.project / "graceful.py").write_text(GRACEFUL)
    laptop.up()
    train = laptop.start("train", "graceful.py", "--nproc-per-node", 2)
    read_until(train, "ready"), read_until(train, "ready")
    laptop.ec2ddp("stop")
    assert train.stdout.read().count("signalled 1 time") == 2


def test_a_job_whose_files_grow_is_not_hung(two_nodes):
    (two_nodes.project / "mute.py").write_text(
        "import time\nfor _ in range(12): open('metrics.csv', 'a').write('1'); time.sleep(0.5)"
    )
    two_nodes.direct("mute.py", "--hang-timeout", "3s")


def test_one_output_that_cannot_be_fetched_blocks_no_other(two_nodes):
    (two_nodes.project / "make.py").write_text("open('cache', 'wb').truncate(2**43); open('model.bin', 'w')")
    two_nodes.direct("make.py")
    assert_refused(two_nodes.ec2ddp("fetch", check=False), 1, "cache (8.8 TB) does not fit")
    assert len(list(two_nodes.project.glob("ec2ddp-runs/*/node?/model.bin"))) == 2
    assert_refused(two_nodes.ec2ddp("fetch", "--to", "s3://bucket/runs", check=False), 2, "up --store")


def test_two_fetches_take_turns(laptop):
    (laptop.project / "make.py").write_text("open('model.bin', 'wb').write(b'1' * 200_000_000)")
    laptop.up()
    laptop.direct("make.py")
    first = laptop.start("fetch")
    wait_until(lambda: list(laptop.project.glob("ec2ddp-runs/*/node0.log")))
    first.send_signal(signal.SIGSTOP)
    second = laptop.start("fetch")
    read_until(second, "Waiting for another fetch", second.stderr)
    first.send_signal(signal.SIGCONT)
    assert (first.wait(60), second.wait(60)) == (0, 0)
    assert next(laptop.project.glob("ec2ddp-runs/*/node0/model.bin")).read_bytes().count(b"1") == 200_000_000


def test_run_outlives_its_terminal(laptop):
    run = laptop.start("run", *EXACT, "--launcher", "direct", "--local", "--", "file", 2)
    read_until(run, "saved 1")
    run.stdout.close()
    run.send_signal(signal.SIGHUP)
    assert run.wait(60) == 0
    assert list(laptop.project.glob("ec2ddp-runs/*/node0/result.txt"))
