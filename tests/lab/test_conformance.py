"""The promises of a run, on every back end. The table in docs/jobs.md has a row for each."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.lab.batch.cluster import LOGIN, Cluster
from tests.lab.ec2.clusters import up
from tests.lab.harness import wait_until
from tests.reading import AWKWARD, FOUND_BY_STEPPING, JOBS, assert_refused, echoes, seen_by_reads

BACK_ENDS = ("local", "hosts", "ec2", "slurm", "pbs")
SECRET = "s3cr3t 'of' $mine/.*[a]\\^&"
ARGS = [*AWKWARD, "x\r\ny", "\n#PBS -q x\n"]
DOCS = Path(__file__).parents[2] / "docs/jobs.md"
PROMISES = {}


def promise(text, refused_by=()):
    PROMISES[text] = ["no" if name in refused_by else "yes" for name in BACK_ENDS]
    return lambda test: test


class BackEnd:
    def __init__(self, site, name):
        self.site, self.name, self.lab, self.project = site, name, site.lab, site.lab.home / "project"
        self.is_batch = name in ("slurm", "pbs")
        self.hosts = site.hosts
        if name == "ec2":
            self.hosts = list(up(self.lab, "--nodes", 2, "--name", name).values())
        elif not self.is_batch:
            self.ec2ddp(
                "up", *(["--local", "--nodes", 2] if name == "local" else ["--hosts", "ubuntu@host0,host1"])
            )

    def ec2ddp(self, command, *args, **options):
        __tracebackhide__ = True
        return self.lab.ec2ddp(command, "--name", self.name, *args, cwd=self.project, **options)

    def begin(self, *args, **options):
        where = ["--scheduler", self.name, "--login", LOGIN, "--workdir", self.site.workdir, "--nodes", 2]
        command = ["submit", *where, "--modules", "pytorch"] if self.is_batch else ["train", "--detach"]
        return self.ec2ddp(*command, *args, **options)

    def start(self, *args, **options):
        return self.begin("promised.py", "--launcher", "direct", *args, **options).stdout.strip()

    def follow(self, run_id):
        return self.ec2ddp("logs", run_id, "--follow", check=False)

    def state(self, run_id):
        [run] = [
            run for run in json.loads(self.ec2ddp("status", "--json").stdout)["runs"] if run["id"] == run_id
        ]
        return run

    def everywhere(self, command):
        if self.name == "local":
            return self.lab.run(["sh", "-c", command], check=False).stdout
        return "".join(host.run(command, user="root", check=False).stdout for host in self.hosts)


@pytest.fixture(scope="module")
def site(module_lab, tmp_path_factory):
    site = Cluster(module_lab, tmp_path_factory.mktemp("shared"))
    site.install_pbs()
    site.start_slurm()
    site.new_project("pbs")
    for folder in (module_lab.home / "project", module_lab.home / "words"):
        folder.mkdir()
    for name in ("promised.py", "stepping.py", "varied.py", "reads.py"):
        shutil.copy(JOBS / name, module_lab.home / "project")
    (module_lab.home / "words/a.txt").write_text("alpha")
    site.fetched = []
    return site


@pytest.fixture(scope="module", params=BACK_ENDS)
def back_end(site, request):
    return BackEnd(site, request.param)


@pytest.fixture(scope="module")
def told(back_end):
    """One run that has succeeded, and its log."""
    given = [
        "--env",
        f"ODD={''.join(ARGS)}",
        "--secret",
        "TOKEN",
        "--data",
        "words=../words",
        "--label",
        "first",
    ]
    run_id = back_end.start(*given, "--checkpoint", "state.json", "--", "tell", *ARGS, env={"TOKEN": SECRET})
    followed = back_end.follow("first")
    assert followed.returncode == 0, followed.stdout + followed.stderr
    return run_id, followed.stdout


@promise("Arguments and variables arrive as typed, and `--data` is there")
def test_arguments(told):
    assert [(one["args"], one["env"]["ODD"]) for one in echoes(told[1])] == [(ARGS, "".join(ARGS))] * 2
    assert re.findall(r"\[(.*)\] data alpha", "\n".join(sorted(told[1].splitlines()))) == [
        "node0 rank0",
        "node1 rank1",
    ]


@promise("`ec2ddp_sync` and `ec2ddp_job` can be imported with no install step")
def test_the_job_modules(told):
    assert len(re.findall(r"sync from .*/hooks/library/ec2ddp_sync/", told[1])) == 2


@promise("A secret reaches the job, and no log, argument list or record")
def test_secrets(back_end, told):
    assert told[1].count(f"reversed {SECRET[::-1]} plain *** in ps False") == 2
    site = back_end.site
    places = f"{site.lab.state_dir} {site.workdir} {site.spool} /home/ubuntu/ec2ddp /var/tmp/slurm*"
    wait_until(lambda: not back_end.everywhere(f"grep -rlsF s3cr3t {places}"), what="the secret to be gone")


@promise("`fetch` gives the record, the logs, the outputs and the newest save, and `--label` names the run")
def test_fetching(back_end, told):
    folder = Path(back_end.project, back_end.ec2ddp("fetch", "first").stdout.strip())
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} - {"job.out"}
    assert "code/promised.py" in files
    files = {name for name in files if not name.startswith("code/")}
    outputs = {f"node0/{name}" for name in ("out/model.txt", "state.json", "metrics.jsonl")}
    assert files == {
        "run.json",
        "node0.log",
        "node1.log",
        "checkpoint.json",
        "checkpoint/state.json",
        *outputs,
    }
    record = json.loads((folder / "run.json").read_text())
    assert [record[key] for key in ("id", "state", "exit_code", "saves", "step")] == [
        told[0],
        "succeeded",
        0,
        1,
        1,
    ]
    assert back_end.ec2ddp("logs", "first", "--rank", 1, "--tail", 1).stdout == "[node1 rank1] data alpha\n"


@promise("A failure has the rank's exit status and names the first error, after any `--restarts`")
def test_a_failure(back_end):
    followed = back_end.follow(run_id := back_end.start("--restarts", 1, "--", "fail"))
    assert followed.returncode == 7
    assert (
        "rank 1 on node1 exited with status 7" in followed.stderr
        and "| ValueError: bad batch" in followed.stderr
    )
    run = back_end.state(run_id)
    assert [run[key] for key in ("state", "exit_code", "node", "rank", "attempts")] == [
        "failed",
        7,
        "node1",
        1,
        2,
    ]


@promise("`stacks` shows the ranks, `stop` leaves no process, and `resume` goes on from the save")
def test_stopping_and_resuming(back_end):
    run_id = back_end.start("--checkpoint", "ckpt", "--fresh", "--", "count")
    wait_until(lambda: back_end.ec2ddp("logs", run_id).stdout.count("starting from 0") == 2)
    [group] = json.loads(back_end.ec2ddp("stacks", run_id, "--json").stdout)["stacks"]
    assert group["ranks"] == [0, 1] and "wait_here" in str(group["frames"])
    assert back_end.state(run_id)["state"] == "running"

    back_end.ec2ddp("stop", run_id)

    assert not back_end.everywhere("pgrep -af '[p]romised.py'")
    assert [back_end.state(run_id)[key] for key in ("state", "saves")] == ["stopped", 1]
    back_end.ec2ddp("resume", run_id, "--detach", "--", "count", "once")
    followed = back_end.follow(run_id)
    assert (followed.returncode, followed.stdout.count("starting from 1")) == (0, 2), followed.stderr
    back_end.site.fetched.append((back_end.name, back_end.ec2ddp("fetch", run_id).stdout.strip()))


@promise("A restart has the job's files as they were at a step, with no flag")
def test_a_save_at_a_step(back_end):
    run_id = back_end.begin(
        "stepping.py", "--launcher", "direct", "--restarts", 1, "--", "logs"
    ).stdout.strip()
    assert (output := back_end.follow(run_id).stdout).count(FOUND_BY_STEPPING) == 2, output


@promise("`--from` takes a run that was fetched from any back end")
def test_going_on_elsewhere(back_end):
    """Each takes the run of the back end before it. EC2 also takes Slurm's."""
    fetched = dict(back_end.site.fetched)
    moves = [(back_end, [*fetched.values()][-2:][0])]
    moves += [(BackEnd(back_end.site, "ec2"), fetched["slurm"])] if back_end.name == "slurm" else []
    for there, folder in moves:
        followed = there.follow(there.start("--checkpoint", "ckpt", "--from", folder, "--", "count", "once"))
        assert (followed.returncode, followed.stdout.count("starting from 1")) == (0, 2), followed.stderr


@promise("`--per-node` files go back to their own nodes")
def test_files_of_each_node(back_end):
    job = ["--checkpoint", "ckpt", "--per-node", "*.bin"]
    back_end.follow(first := back_end.start(*job, "--", "own"))
    followed = back_end.follow(back_end.start(*job, "--from", first, "--", "own"))
    assert sorted(re.findall(r"rank(\d)\] mine is state of (\d)", followed.stdout)) == [
        ("0", "0"),
        ("1", "1"),
    ]


@promise("`--command` runs on each node, and `--hang-timeout` ends a job that does nothing")
def test_shell_text_that_hangs(back_end):
    text = 'echo "$NODE_RANK of $NNODES"; RANK=$NODE_RANK python3 promised.py hang'
    followed = back_end.follow(back_end.begin("--command", text, "--hang-timeout", "1s").stdout.strip())
    assert "[node0] 0 of 2" in followed.stdout and "[node1] 1 of 2" in followed.stdout
    assert_refused(followed, 1, "--hang-timeout", "wait_here")


@promise("`run:` waits for a run and takes its outputs, nothing follows a failure, and `files` and `rm` work")
def test_chains(back_end):
    def start(*args):
        return back_end.begin("reads.py", "--launcher", "direct", *args).stdout.strip()

    first = start("--env", "THEN=time.sleep(3); open('rows', 'w').write('made')")
    second = start("--data", f"in=run:{first}/rows", "--env", "THEN=time.sleep(3); exit(3)", "--", "in")
    third = start("--after", second)
    followed = back_end.follow(second)
    assert seen_by_reads(followed.stdout) == [{"in": "made"}] * 2, followed.stderr
    wait_until(lambda: back_end.state(third)["state"] == "failed", 120)
    assert back_end.state(third)["reason"] == f"it was not started, because run {second} has failed"
    assert "node0/rows" in back_end.ec2ddp("files", first).stdout
    back_end.ec2ddp("rm", first, second, third, "--yes")
    assert first not in back_end.ec2ddp("status", "--json").stdout
    assert not back_end.everywhere(f"find /home {back_end.site.workdir} ~ -path '*/runs/{first}'")


@promise("`--gpus-per-run` shares out nodes among runs", refused_by=("slurm", "pbs"))
def test_sharing_out(back_end):
    job = ["--gpus-per-run", 1, "--command", "echo $NNODES node"]
    if back_end.is_batch:
        assert_refused(back_end.begin(*job, check=False), 2, "the scheduler shares out GPUs")
    else:
        assert "] 1 node" in back_end.follow(back_end.begin(*job).stdout.strip()).stdout


def test_the_docs_have_the_same_table():
    section = DOCS.read_text().partition("## The same on every back end")[2].partition("\n## ")[0]
    rows = [
        [cell.strip() for cell in row.split("|")[1:-1]] for row in section.splitlines() if row.startswith("|")
    ]
    assert {text: cells for text, *cells in rows[2:]} == PROMISES
