"""What the probe makes possible: saves of any script, resuming with no flags, shared set-up, and progress."""

import json
import re
import sqlite3
import textwrap

import pytest

from tests.lab.harness import wait_until
from tests.local import any_script

PREAMBLE = """
import json, os, pathlib, pickle, sys, time, ec2ddp_job
rank, marks = int(os.environ["RANK"]), pathlib.Path(os.environ["HOME"])

def is_first(name="attempt"):
    mark = marks / f"{name}-{rank}"
    return not mark.exists() and not mark.touch()

def save(path, value):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        pickle.dump(value, file)

def load(path):
    return pickle.load(open(path, "rb")) if os.path.exists(path) else 0

def steps(count, seconds=0.02):
    for _ in range(count):
        ec2ddp_job.step()
        time.sleep(seconds)

def meet(name):
    (marks / f"{name}-{rank}").touch()
    while not (marks / f"{name}-{1 - rank}").exists():
        time.sleep(0.002)

def steps_together(name, count):
    for number in range(count):
        meet(f"{name}{number}"), steps(1)

def steps_until_saved(count):
    state = pathlib.Path(os.environ["EC2DDP_RUN_FOLDER"], "state.json")
    while json.loads(state.read_text()).get("saves", 0) < count:
        steps(1)
"""


def train(laptop, source, *flags, **options):
    (laptop.project / "job.py").write_text(PREAMBLE + textwrap.dedent(source))
    return laptop.direct("job.py", *flags, **options)


def fetched(laptop):
    return laptop.project / laptop.ec2ddp("fetch").stdout.strip()


@pytest.fixture
def one_node(laptop):
    laptop.up()
    return laptop


@pytest.mark.parametrize("seed", [1, 3, 7, 12])
def test_any_script_starts_again_from_one_moment(laptop, seed):
    any_script.strike(laptop, seed)


@pytest.mark.soak
@pytest.mark.parametrize("seed", [*range(20, 32), 19, 55, 74, 87])
def test_more_scripts(laptop, seed):
    any_script.strike(laptop, seed)


def test_logs_roll_back_with_the_save_and_their_tails_are_fetched(one_node):
    job = """
        print("found", load("last.pkl"), os.path.exists("rows.csv") and open("rows.csv").read(), os.listdir())
        if is_first():
            steps(7), print("kept", file=open("rows.csv", "a"), end="")
            save("last.pkl", 7), steps_until_saved(1)
            steps(3), print(" undone", file=open("rows.csv", "a"), end=""), os.mkdir("step-10")
            open("echo.py", "w").write("spoilt"), os.unlink("count.py")
            os._exit(3)
        print("project", open("echo.py").read() != "spoilt" and os.path.exists("count.py"))
    """
    output = train(one_node, job, "--restarts", 1).stdout
    assert "found 7 kept [" in output and "step-10" not in output and "project True" in output
    assert "resuming with save 1 (last.pkl, from step 7)" in output
    folder = fetched(one_node)
    assert (folder / "node0/undone/1/rows.csv").read_text() == "kept undone"
    assert (folder / "checkpoint/last.pkl").exists() and one_node.runs()[0]["lost_steps"] >= 4


def test_set_up_is_no_checkpoint_and_resume_args_need_no_other_flag(one_node):
    job = """
        print("given", sys.argv[1:])
        os.makedirs("out", exist_ok=True)
        json.dump({}, open("out/tokenizer.json", "w"))
        steps(50)
        if is_first():
            os._exit(3)
        if is_first("save"):
            save("out/last.pkl", 1), steps_until_saved(1), os._exit(3)
    """
    output = train(one_node, job, "--restarts", 2, "--resume-args={latest}").stdout
    assert re.findall(r"given (.*)", output) == ["[]", "[]", "['out/last.pkl']"]


def test_a_checkpoint_that_was_deleted_at_the_end_stays_away(one_node):
    job = "print('from', load('r.pkl')), steps(1), save('r.pkl', 9), steps_until_saved(1), os.remove('r.pkl')"
    assert ["from 0" in train(one_node, job, "--checkpoint", "r.pkl").stdout for _ in "12"] == [True] * 2


def test_a_script_that_ignores_its_save_is_told_so_and_the_better_save_is_kept(one_node):
    job = """
        if is_first():
            steps(100), save("last.pkl", 100), steps_until_saved(1), os._exit(3)
        steps(1), save("last.pkl", 1), time.sleep(1.5), steps(59), save("last.pkl", 60), steps(5)
    """
    output = train(one_node, job, "--restarts", 1, "--checkpoint", "last.pkl").stdout
    assert "without reading last.pkl" in output and "--resume-args" in output
    [run], folder = one_node.runs(), fetched(one_node)
    assert (
        (run["saves"], run["step"]) == (1, 65) and run["lost_steps"] >= 100 and run["lost_s"]["repeated"] > 2
    )
    steps = [(folder / place / "last.pkl").read_bytes()[-2] for place in ("checkpoint", "node0")]
    assert steps == [100, 60]


def test_a_pointer_file_follows_the_checkpoint_into_a_new_run(two_nodes):
    job = """
        done = load(open("work/last").read()) if os.path.exists("work/last") else 0
        print("after", done), steps(3)
        if not rank:
            save(path := os.path.abspath(f"work/epoch_{done + 1}.pkl"), done + 1)
            open("work/last", "w").write(path)
    """
    train(two_nodes, job)
    [first] = two_nodes.runs()
    fetched(two_nodes), two_nodes.ec2ddp("down", "--yes"), two_nodes.ec2ddp("up", "--local", "--nodes", 2)
    output = train(two_nodes, job, "--from", first["id"]).stdout
    assert output.count("after 1") == 2 and "warning" not in output


def test_outputs_at_a_path_that_the_arguments_name_are_fetched(one_node, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    (folder / "older").write_text("not the job's")
    train(one_node, "save(sys.argv[2] + '/model.bin', 1)", "--", "--output_dir", folder)
    assert [path.name for path in (fetched(one_node) / "node0/outside").rglob("*") if path.is_file()] == [
        "model.bin"
    ]


def test_a_database_and_a_mapped_file_that_stay_open_are_saved_as_they_were(one_node):
    job = """
        import mmap, sqlite3
        base = sqlite3.connect("log.db", isolation_level=None)
        base.execute("create table if not exists steps (row)")
        open("buffer", "ab").truncate(8)
        buffer = mmap.mmap(os.open("buffer", os.O_RDWR), 8)
        print("found", load("last.pkl"), base.execute("select count(*) from steps").fetchone()[0], buffer[0])
        if is_first():
            for count in (1, 2):
                steps(2), base.execute("insert into steps values (1)"), buffer.__setitem__(0, count)
                save("last.pkl", count), steps_until_saved(count)
            base.execute("insert into steps values (1)"), buffer.__setitem__(0, 9), steps(1), os._exit(3)
    """
    assert re.findall(r"found (.*)", train(one_node, job, "--restarts", 1).stdout) == ["0 0 0", "2 2 2"]
    assert sqlite3.connect(fetched(one_node) / "node0/log.db").execute(
        "pragma integrity_check"
    ).fetchone() == ("ok",)


def test_a_job_that_always_outruns_the_copy_is_made_to_wait(one_node):
    job = """
        state = pathlib.Path(os.environ["EC2DDP_RUN_FOLDER"], "state.json")
        data = bytes(30_000_000)
        while not json.loads(state.read_text()).get("saves"):
            ec2ddp_job.step(), pathlib.Path("last.bin").write_bytes(data)
    """
    train(one_node, job)
    assert one_node.runs()[0]["saves"] >= 1


def test_ranks_whose_steps_never_meet_still_get_saves(two_nodes):
    job = """
        steps(3 + 40 * rank)
        if rank:
            save("last.pkl", 1), steps_until_saved(1)
        else:
            while not json.load(open(os.environ["EC2DDP_RUN_FOLDER"] + "/state.json")).get("saves"):
                time.sleep(0.1)
    """
    train(two_nodes, job)
    assert two_nodes.runs()[0]["saves"] == 1


def test_a_built_in_trainer_tells_its_steps(one_node):
    one_node.ec2ddp("train", "singlegpu", 2, 1)
    [run] = one_node.runs()
    assert run["total_steps"] == run["step"] > 0


def test_status_has_the_step_and_a_silent_job_that_steps_is_not_hung(one_node):
    job = "while not (marks / 'enough').exists(): steps(1, 0.25)"
    train(one_node, job, "--hang-timeout", "1s", "--detach")
    run = wait_until(
        lambda: (one := one_node.runs()[0]) and ((one["step"] or 0) > 20 or one["ended"]) and one
    )
    assert run["state"] == "running" and run["step_seconds"] >= 0.25 and run["total_steps"] is None
    assert re.search(r"running .* \d+, 0\.\d+ s each", one_node.ec2ddp("status").stdout)


def test_a_node_s_own_renames_and_scratch_files_are_left_to_it(two_nodes):
    job = """
        import shutil
        steps_together("a", 3)
        save(f"cache/shard{rank}.pkl", 1), save(f"tmp/model{rank}.pkl", 1), time.sleep(2.5 * rank)
        save(f"tmp/optim{rank}.pkl", 1), os.rename("tmp", "step-1"), steps_together("b", 30)
        rank or shutil.rmtree("cache")
        save(f"step-2/model{rank}.pkl", 2), steps_together("c", 60)
        print("has", rank and load("cache/shard1.pkl"), sorted(os.listdir("step-1")))
    """
    assert "has 1 ['model1.pkl', 'optim1.pkl']" in train(two_nodes, job).stdout


def test_a_folder_that_rank_0_renames_has_every_shard_though_no_step_follows(two_nodes):
    job = """
        if not is_first():
            sys.exit(print("found", sorted(os.listdir("step-1")), os.path.exists("tmp")))
        steps_together("a", 3), save(f"tmp/shard{rank}.pkl", 1), meet("written")
        rank or os.rename("tmp", "step-1")
        while '"saves":1' not in open(os.environ["EC2DDP_RUN_FOLDER"] + "/state.json").read():
            time.sleep(0.1)
        os._exit(3)
    """
    assert (
        train(two_nodes, job, "--restarts", 1).stdout.count("found ['shard0.pkl', 'shard1.pkl'] False") == 2
    )


def test_among_many_files_one_that_another_program_changes_is_not_missed(one_node):
    # A stand-in for a writer that the probe knows, so that the files are looked at only at the bar.
    (one_node.project / "safetensors").mkdir()
    (one_node.project / "safetensors/__init__.py").touch()
    (one_node.project / "safetensors/numpy.py").write_text(
        "def save_file(text, filename): open(filename, 'w').write(text)"
    )
    for number in range(1100):
        (one_node.project / f"{number}.txt").write_text("old")
    job = """
        from safetensors.numpy import save_file
        print("found", os.path.exists("last") and open("last").read(), open("7.txt").read())
        if is_first():
            steps(2), save_file("1", "last"), steps_until_saved(1)
            os.system("printf new > 7.txt"), save_file("2", "last")
            steps_until_saved(2), os._exit(3)
    """
    assert "found 2 new" in train(one_node, job, "--restarts", 1).stdout


def test_a_file_that_is_never_whole_holds_no_save_up(one_node):
    job = """
        metrics = open("metrics.json", "w")
        steps(2), open("errors.json", "w").close(), save("last.pkl", 1), steps_until_saved(1)
    """
    train(one_node, job)
    assert one_node.runs()[0]["saves"] == 1


# As much of the Hugging Face Trainer as the probe touches. tests/frameworks has the real one.
TRAINER = """
import ec2ddp_job, os, types
class Trainer:
    def __init__(self, folder):
        self.args = types.SimpleNamespace(output_dir=folder)
        self.state = types.SimpleNamespace(global_step=0, max_steps=9)
    def _get_output_dir(self, trial):
        return self.args.output_dir
    def _save_checkpoint(self, model, trial):
        os.makedirs(folder := f"{self.args.output_dir}/checkpoint-{self.state.global_step}")
        open(f"{folder}/model.bin", "wb").write(bytes(9))
    def train(self, resume_from_checkpoint=None, then=None):
        print("fit", self.args.output_dir, resume_from_checkpoint and os.path.relpath(resume_from_checkpoint))
        if resume_from_checkpoint:
            open(f"{resume_from_checkpoint}/model.bin").read()
        else:
            ec2ddp_job.step(), self._save_checkpoint(None, None), then()
"""


def test_each_fit_gets_its_own_checkpoint_though_the_script_skips_those_that_are_done(one_node):
    (one_node.project / "transformers").mkdir()
    (one_node.project / "transformers/trainer.py").write_text(TRAINER)
    job = """
        from transformers.trainer import Trainer
        def after(fold):
            steps_until_saved(fold + 1)
            if fold and is_first(f"fold{fold}"):
                os._exit(3)
        for fold in range(3):
            if not os.path.exists(f"done{fold}"):
                Trainer(f"fold{fold}").train(then=lambda: after(fold))
                open(f"done{fold}", "w").close(), steps(10)
    """
    fits = re.findall(r"\] fit (.*)", train(one_node, job, "--restarts", 2).stdout)
    assert fits == [
        "fold0 None",
        "fold1 None",
        "fold1 fold1/checkpoint-0",
        "fold2 None",
        "fold2 fold2/checkpoint-0",
    ]


SET_UP = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    open("mine.txt", "w").write(str(rank))
    if not rank:
        os.makedirs("out", exist_ok=True), os.makedirs("cache", exist_ok=True)
        torch.save("rows", "cache/data.pt")
    dist.barrier()
    print("has", torch.load("cache/data.pt"), open("mine.txt").read(), os.path.isdir("out"))
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    optimizer.step()
    elsewhere = os.path.join(sys.argv[1], "last.pt")
    if is_first():
        if not rank:
            torch.save({"step": 1, "optimizer": optimizer.state_dict()}, elsewhere)
        while json.load(open(os.environ["EC2DDP_RUN_FOLDER"] + "/state.json")).get("saves", 0) < 1:
            time.sleep(0.1)
        if not rank:
            open(elsewhere, "wb").write(b"PK")
        dist.barrier(), os._exit(3)
    print("step", torch.load(elsewhere)["step"])
    if not rank:
        torch.save(1, "best.pt")
    dist.barrier()
    torch.load("best.pt"), time.sleep(60)
"""


def test_rank_0_prepares_a_checkpoint_goes_elsewhere_and_a_missing_file_is_explained(
    two_nodes, tmp_path_factory
):
    (folder := tmp_path_factory.mktemp("elsewhere")).joinpath("older").write_text("not the job's")
    result = train(two_nodes, SET_UP, "--restarts", 1, "--", folder, check=False)
    assert sorted(re.findall(r"has (.*)", result.stdout)[:2]) == ["rows 0 True", "rows 1 True"], result.stdout
    assert result.stdout.count("] step 1") == 2 and (folder / "older").exists(), result.stdout
    assert "best.pt is on node0, but not on node1" in result.stderr and "LOCAL_RANK 0" in result.stderr
    assert json.loads((fetched(two_nodes) / "run.json").read_text())["saves"] >= 1


def test_the_pace_counts_evaluations_and_a_run_that_will_be_late_is_told(one_node):
    job = """
        import ec2ddp_job
        ec2ddp_job.set_steps(1000)
        steps(10, 0.01), time.sleep(4)
        steps(290, 0.01), time.sleep(600)
    """
    train(one_node, job, "--detach", "--finish-by", "20s", "--steps", 10_000)
    run = wait_until(lambda: (one := one_node.runs()[0])["step"] == 300 and one)
    pace_s = run["seconds_left"] / (10_000 - run["step"])
    assert run["total_steps"] == 10_000 and pace_s > 4 / 300
    assert "past its finish time" in run["late"] and run["needed_usd"] is None
