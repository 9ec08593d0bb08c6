"""A run gets exactly the inputs that it named, in every attempt."""

import json
import os
import pickle
import shutil
import subprocess

import pytest

from ec2ddp.runs import hashing
from tests.lab.harness import wait_until
from tests.reading import assert_refused, seen_by_reads, write_files

COUNTER = """
import os, pickle, sys, time
path = os.environ.get("AT", "last.pkl")
step = pickle.load(open(path, "rb")) if os.path.exists(path) else 0
print("FROM", step, "USING", open("config.txt").read(), flush=True)
os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
with open(path, "wb") as file:
    pickle.dump(step + 1, file)
while not os.path.exists(os.environ.get("GATE", ".")):
    time.sleep(0.05)
sys.exit(int(os.environ.get("STATUS", 0)))
"""


@pytest.fixture
def one_node(laptop):
    laptop.up()
    (laptop.project / "counter.py").write_text(COUNTER)
    (laptop.project / "config.txt").write_text("a")
    return laptop


def queue(laptop, *args, **options):
    return laptop.direct("--enqueue", *args, **options).stdout.strip()


def seen(laptop, run_id):
    return seen_by_reads(laptop.ec2ddp("logs", run_id, "--follow").stdout)


def test_queued_runs_keep_their_own_data_and_code_whatever_the_times_say(two_nodes, tmp_path):
    gate, source, ids = ["--env", f"GATE={tmp_path}/go"], tmp_path / "rows", []
    for files in ({"a": "full", "leak": "test"}, {"a": "tidy"}):
        write_files(source, files)
        write_files(two_nodes.project / "conf", {"lr": files["a"]})
        ids.append(queue(two_nodes, "reads.py", *gate, "--data", f"data={source}", "--", "data", "conf"))
    shutil.rmtree(source)
    (tmp_path / "go").touch()
    assert seen(two_nodes, ids[0]) == [{"data/a": "full", "data/leak": "test", "conf/lr": "full"}] * 2
    assert seen(two_nodes, ids[1]) == [{"data/a": "tidy", "conf/lr": "tidy"}] * 2
    for text in ("1111", "2222"):
        write_files(two_nodes.project / "conf", {"lr": text})
        assert seen_by_reads(two_nodes.direct("reads.py", "data", "conf").stdout) == [{"conf/lr": text}] * 2


def test_what_a_job_does_to_its_data_reaches_no_other_run_or_attempt(one_node, tmp_path):
    job = ["reads.py", "data", "--data", f"data={write_files(tmp_path / 'rows', {'a': '1', 'b': '2'})}"]
    spoil = "THEN=open('data/a', 'a').write('!'); os.unlink('data/b'); open('data/cache', 'w').write('c')"
    whole = {"data/a": "1", "data/b": "2"}
    assert seen_by_reads(one_node.direct(*job, "--env", spoil).stdout) == [whole]
    folder = one_node.project / one_node.ec2ddp("fetch").stdout.strip()
    assert sorted(os.listdir(folder / "node0/data")) == ["a", "cache"]
    again = one_node.direct(*job, "--restarts", 1, "--env", "THEN=os.unlink('data/b'); exit(3)", check=False)
    assert seen_by_reads(again.stdout) == [whole, whole]
    assert "Storing" not in again.stderr


def test_the_next_run_takes_over_the_same_files(one_node, tmp_path):
    job = ["reads.py", "--data", f"data={write_files(tmp_path / 'rows', {'a': '1'})}"]
    job += ["--env", "THEN=status = os.stat('data/a'); print('FILE', status.st_ino, status.st_ctime_ns)"]
    first, second = (one_node.direct(*job).stdout.partition("FILE")[2] for _ in range(2))
    assert first and first == second


def test_a_write_to_a_file_that_is_too_large_to_copy_is_mended_by_the_next_run(one_node, tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.write(b"as it was")
        file.truncate(257 << 20)
    job = ["reads.py", "big.bin", "--data", f"big.bin={tmp_path / 'big'}"]
    one_node.direct(*job, "--env", "THEN=open('big.bin', 'r+').write('spoilt')")
    assert seen_by_reads(one_node.direct(*job).stdout)[0]["big.bin"].startswith("as it was")


def test_a_runs_data_hides_pushed_data_and_the_projects_files_of_its_name(one_node, tmp_path):
    one_node.ec2ddp("push", write_files(tmp_path / "old", {"stale": "pushed"}), "data/train")
    one_node.ec2ddp("push", write_files(tmp_path / "val", {"v": "pushed"}), "data/val")
    write_files(one_node.project / "data", {"train/a": "project", "prepare.py": "code"})
    given = f"data/train={write_files(tmp_path / 'rows', {'a': 'own'})}"
    assert seen_by_reads(one_node.direct("reads.py", "data", "--data", given).stdout) == [
        {"data/train/a": "own", "data/val/v": "pushed", "data/prepare.py": "code"}
    ]


def test_setup_unpacks_each_runs_own_data(one_node, tmp_path):
    for text in ("one", "one", "two"):
        given = f"data={write_files(tmp_path / 'rows', {'a': text})}"
        output = one_node.direct("reads.py", "data", "--data", given, "--setup", "cp data/a data/b").stdout
        assert seen_by_reads(output) == [{"data/a": text, "data/b": text}]


def test_data_at_an_absolute_path_is_one_runs_at_a_time(two_nodes, tmp_path):
    def job(files):
        return [
            "reads.py",
            tmp_path / "at",
            "--data",
            f"{tmp_path}/at={write_files(tmp_path / 'rows', files)}",
        ]

    first = two_nodes.direct(*job({"a": "1", "b": "1"}), "-d", "--env", "THEN=time.sleep(600)").stdout.strip()
    wait_until(lambda: two_nodes.ec2ddp("logs").stdout.count("SEES") == 2)
    assert_refused(two_nodes.direct(*job({"a": "2"}), check=False), 1, f"run {first} has other data")
    two_nodes.ec2ddp("stop", first)
    assert seen_by_reads(two_nodes.direct(*job({"a": "2"})).stdout) == [{f"{tmp_path}/at/a": "2"}] * 2
    (tmp_path / "at/mine").write_text("the user's")
    assert_refused(two_nodes.direct(*job({"mine": "3"}), check=False), 1, "nor ec2ddp's to replace")
    assert (tmp_path / "at/mine").read_text() == "the user's"


def test_a_file_is_hashed_once_until_it_is_touched(tmp_path, monkeypatch):
    source, read = write_files(tmp_path / "rows", {"a": "1", "b": "2"}), []
    checksums = hashing.checksums
    monkeypatch.setattr(
        hashing, "checksums", lambda files, *rest: read.extend(files) or checksums(files, *rest)
    )
    monkeypatch.setattr(hashing, "FINE_TICK_NS", 0)

    def hashes():
        return hashing.hash_files(str(source), hashing.list_data(str(source)))

    before = hashes()
    assert hashes() == before and len(read) == 2
    changed_ns = (source / "a").stat().st_ctime_ns
    while (source / "a").stat().st_ctime_ns == changed_ns:
        (source / "a").write_text("2")
        os.utime(source / "a", (10**9, 10**9))
    assert hashes() == {"a": before["b"], "b": before["b"]} and len(read) == 3


def test_a_log_that_grows_in_the_project_holds_up_no_run(one_node):
    log = one_node.project / "nohup.out"
    with log.open("w") as file:
        writer = subprocess.Popen(["sh", "-c", "while echo line; do sleep 0.005; done"], stdout=file)
    try:
        assert "SEES" in one_node.direct("reads.py").stdout
        assert seen(one_node, queue(one_node, "reads.py")) == [{}]
    finally:
        writer.kill()
        writer.wait()


def test_only_the_very_same_unfinished_job_is_taken_over(one_node):
    def train(*args, status=1, **options):
        job = ["counter.py", "--checkpoint", "last.pkl", "--env", f"STATUS={status}"]
        return one_node.direct(*job, *args, check=False, **options)

    assert "FROM 0" in train().stdout
    assert "FROM 1" in train().stdout
    assert "FROM 0" in train(env={"LOGNAME": "ben"}).stdout
    assert "FROM 0" in train(env={"SEED": "2"}).stdout
    last = one_node.runs()[-1]["id"]
    (one_node.project / "config.txt").write_text("b")
    edited = train(status=0)
    assert "FROM 0 USING b" in edited.stdout and f"`--from {last}`" in edited.stderr
    assert "FROM 0" in train(status=0).stdout
    assert "FROM 1 USING b" in train("--from", last).stdout


def test_resume_keeps_its_code_and_says_how_to_use_the_new(one_node):
    one_node.direct("counter.py", "--checkpoint", "last.pkl", "--env", "STATUS=1", check=False)
    assert "has changed" not in one_node.ec2ddp("resume", check=False).stderr
    (one_node.project / "config.txt").write_text("b")
    resumed = one_node.ec2ddp("resume", check=False)
    assert "FROM 2 USING a" in resumed.stdout
    assert "has changed since" in resumed.stderr and f"--from {one_node.runs()[0]['id']}" in resumed.stderr


def test_runs_with_one_absolute_checkpoint_are_kept_apart(one_node, tmp_path):
    job = ["counter.py", "--checkpoint", tmp_path / "out", "--env", f"AT={tmp_path}/out/last.pkl"]
    write_files(tmp_path / "out", {"last.pkl": "I40\n."})
    assert "FROM 40" in one_node.direct(*job).stdout
    second = one_node.direct(*job, "--env", f"GATE={tmp_path}/go", "-d").stdout.strip()
    wait_until(lambda: "FROM 0" in one_node.ec2ddp("logs").stdout)
    assert_refused(one_node.direct(*job, check=False), 1, f"run {second} is writing to")
    (tmp_path / "go").touch()
    one_node.ec2ddp("logs", second, "--follow")
    first = one_node.runs()[0]["id"]
    assert "FROM 41" in one_node.direct(*job, "--from", first).stdout
    folder = one_node.project / one_node.ec2ddp("fetch", first).stdout.strip()
    assert {pickle.loads(path.read_bytes()) for path in folder.rglob("last.pkl")} == {41}

    write_files(tmp_path / "given", {"last.pkl": "I7\n."})
    given = ["--checkpoint", tmp_path / "given", "--env", f"AT={tmp_path}/given/last.pkl"]
    assert "FROM 0" in one_node.direct("counter.py", *given, "--fresh").stdout
    assert [path.read_text() for path in tmp_path.glob("given.*/last.pkl")] == ["I7\n."]


def test_a_run_has_the_variables_of_its_own_command(one_node, tmp_path):
    show = "THEN=print('ENV', *(str(os.getenv(n))[:8] for n in ['SEED', 'HF_TOKEN', 'WANDB'])); exit(1)"
    job = ["reads.py", "--env", f"GATE={tmp_path}/go", "--env", show]
    env = {"SEED": "1", "HF_TOKEN": "hf_of_the_first", "WANDB": "also_of_the_first"}
    first = queue(one_node, *job, "--secret", "WANDB", env=env)
    second = queue(one_node, *job, env={"SEED": "2"})
    (tmp_path / "go").touch()
    assert "ENV 1 hf_of_th also_of_" in one_node.ec2ddp("logs", first, "-f", check=False).stdout
    assert "ENV 2 None None" in one_node.ec2ddp("logs", second, "-f", check=False).stdout
    assert "ENV 2 None None" in one_node.ec2ddp("resume", second, env={"SEED": "3"}, check=False).stdout
    records = [path for path in one_node.state_dir.rglob("*.json") if b"_of_the_first" in path.read_bytes()]
    assert not records


def test_commands_without_an_id_mean_your_own_latest(one_node):
    ann, ben = {"LOGNAME": "ann"}, {"LOGNAME": "ben"}
    one_node.ec2ddp("train", "--command", "echo of ann", "--label", "best", env=ann)
    assert_refused(one_node.ec2ddp("logs", env=ben, check=False), 1, "You have no runs here", "ann's")
    one_node.ec2ddp("train", "--command", "echo of ben", "--label", "best", env=ben)
    assert "of ann" in one_node.ec2ddp("logs", env=ann).stdout
    assert "of ann" in one_node.ec2ddp("logs", "best", env=ann).stdout
    assert [run["owner"] for run in one_node.runs()] == ["ann", "ben"]
    assert_refused(one_node.ec2ddp("rm", one_node.runs()[0]["id"], "--yes", env=ben, check=False), 1, "ann's")


def test_a_fetched_run_has_its_job_and_its_code_as_they_were(one_node):
    (one_node.project / "link").symlink_to("config.txt")
    one_node.direct("reads.py", "--env", "THEN=open('config.txt', 'w').write('edited by the job')", "--", "x")
    (one_node.project / "config.txt").write_text("edited here")
    one_node.direct("reads.py")
    folder = one_node.project / one_node.ec2ddp("fetch", one_node.runs()[0]["id"]).stdout.strip()
    assert (folder / "code/link").is_symlink() and (folder / "code/link").read_text() == "a"
    job = json.loads((folder / "run.json").read_text())["job"]
    assert (job["entry"], job["args"], list(job["env"])) == (["reads.py"], ["x"], ["THEN"])
