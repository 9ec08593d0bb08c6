"""Jobs under real Slurm, and under stand-ins for PBS that run them through real ssh and Open MPI."""

import json
import os
import re
import time

import pytest

from tests.lab.batch.cluster import LOGIN
from tests.lab.harness import wait_until
from tests.reading import AWKWARD, read_until

SECRET = "s3cr3t 'of' $mine/.*[a]\\^&"
DIRECT = ("worker.py", "--launcher", "direct", "--nodes", "2")


def on(*schedulers):
    return pytest.mark.parametrize("scheduler", schedulers)


def fetched(cluster, run_id):
    cluster.ec2ddp("fetch", run_id, "--to", "ec2ddp-runs")
    return json.loads((cluster.project / "ec2ddp-runs" / run_id / "run.json").read_text())


@pytest.mark.parametrize(
    ("scheduler", "nodes", "nproc", "flags"),
    [
        ("slurm", 2, 2, []),
        ("slurm", 2, 1, ["--launcher", "mpirun"]),
        ("pbs", 2, 1, ["--launcher", "mpirun", "--modules", "pytorch,openmpi"]),
        ("torque", 2, 1, ["--remote-shell", "ssh", "--cpus-per-node", "3"]),
    ],
    ids=str,
)
def test_all_reduce_with_arguments_and_secrets_intact(cluster, nodes, nproc, flags):
    shape = ["--nodes", nodes, "--gpus-per-node", nproc, "--walltime", "5m", "--memory", "1G"]
    given = ["--env", "ODD=" + "".join(AWKWARD), "--secret", "TOKEN"]
    run_id = cluster.submit(
        "worker.py", *shape, *given, *flags, "--", "reduce", *AWKWARD, env={"TOKEN": SECRET}
    )

    logs = cluster.follow(run_id)

    assert logs.returncode == 0, logs.stdout + logs.stderr
    size = nodes * nproc
    reports = cluster.reports(run_id)
    assert [report["host"] for report in reports] == [f"host{rank // nproc}" for rank in range(size)]
    for rank, report in enumerate(reports):
        assert report["sum"] == size * (size + 1) / 2
        assert report["args"] == AWKWARD
        assert (report["env"]["ODD"], report["env"]["TOKEN"]) == ("".join(AWKWARD), SECRET)
        assert report["cpus"] == len(os.sched_getaffinity(0))
        (line,) = [line for line in logs.stdout.splitlines() if f"hello from rank {rank}" in line]
        assert line.endswith(" with ***")
        assert line.startswith(f"[node{rank // nproc}")


@on("slurm", "pbs", "torque")
def test_watching_and_stopping_a_job(cluster, scheduler):
    shape = ["--gpus-per-node", "1", "--cpus-per-node", "3", "--secret", "TOKEN"]
    if scheduler == "slurm":
        shape += ["--gpus-per-node", "2", "--nproc-per-node", "1", "--directive=--gres=gpu:1"]
    cluster.write("ec2ddp.yaml", (cluster.project / "ec2ddp.yaml").read_text() + "walltime: 12:00:00\n")
    run_id = cluster.submit(*DIRECT, *shape, "--", "hang", env={"TOKEN": SECRET})
    cluster.wait_for_ranks(run_id, 2)

    (job,) = cluster.queue()["jobs"]
    assert (job["name"], job["user"], job["state"]) == (run_id, "ubuntu", "running")
    assert (job["nodes"], job["walltime"]) == (["host0", "host1"], "12:00:00")
    assert cluster.queue("--state", "queued") == {"jobs": []}
    assert run_id in cluster.queue("show", job["id"].split(".")[0])["details"].values()
    (queue,) = cluster.queue("queues")["queues"]
    assert (queue["name"], queue["open"], queue["running"], queue["queued"]) == ("workq", True, 1, 0)
    (node,) = cluster.queue("nodes", "*1")["nodes"]
    assert [node[key] for key in ("name", "cpus", "free_cpus", "gpus", "free_gpus")] == ["host1", 8, 5, 2, 1]
    assert cluster.ec2ddp("logs", "--rank", "1").stdout == "[node1 rank1] hello from rank 1 with ***\n"
    watching = cluster.login.popen(f"cd {cluster.project} && exec ec2ddp status --watch")
    frame = read_until(watching, "node1 ")
    watching.kill()
    assert re.search(rf"{run_id}: running.*node1 .* ago", frame, re.DOTALL), frame
    assert (cluster.workdir / run_id / "secrets").stat().st_mode & 0o777 == 0o600
    for host in cluster.hosts:
        assert "s3cr3t" not in host.run("ps -eww -o args").stdout
    assert not cluster.shell("grep -rls s3cr3t /var/tmp/slurmctld", user="root", check=False).stdout

    cluster.ec2ddp("stop", run_id)

    assert cluster.queue() == {"jobs": []}
    wait_until(lambda: not cluster.workers(), what="the workers to end")
    assert fetched(cluster, run_id)["state"] == "stopped"
    assert not list((cluster.workdir / run_id).glob("secrets*"))


@on("slurm")
def test_a_sweep_from_a_laptop_is_fetched_run_by_run(cluster):
    logins = cluster.login.ssh_logins()
    sweep = ["--sweep", "lr=0.1,0.01", "--sweep", "batch-size=32,64", "--login", LOGIN, "--json"]
    done = cluster.laptop("submit", "worker.py", "--launcher", "single", *sweep, "--", "report")
    cluster.write("worker.py", "raise SystemExit('a later edit')")

    assert "4 runs" in done.stderr
    assert cluster.login.ssh_logins() == logins + 1
    answer = json.loads(done.stdout)
    assert [list(run["params"].values()) for run in answer["runs"]] == [
        [lr, size] for lr in ("0.1", "0.01") for size in ("32", "64")
    ]
    wait_until(lambda: not cluster.shell("squeue -h").stdout, 60, "the sweep to end")
    assert "hello from rank 0" in cluster.laptop("logs").stdout
    cluster.laptop("fetch", answer["sweep"], "--to", "ec2ddp-runs")
    assert cluster.login.ssh_logins() == logins + 3
    assert [run["state"] for run in json.loads(cluster.laptop("status", "--json").stdout)["runs"]] == [
        "succeeded"
    ] * 4
    assert "0.01" in cluster.laptop("report").stdout
    for run in answer["runs"]:
        folder = cluster.project / "ec2ddp-runs" / run["id"]
        summary = json.loads((folder / "run.json").read_text())
        assert (summary["state"], summary["exit_code"]) == ("succeeded", 0)
        assert (summary["sweep"], summary["params"]) == (answer["sweep"], run["params"])
        assert summary["started"] <= summary["ended"] <= time.time()
        assert (folder / "node0.log").read_text() == "[node0 rank0] hello from rank 0\n"
        assert os.listdir(folder / "node0") == ["rank0.json"]
        args = json.loads((folder / "node0/rank0.json").read_text())["args"]
        assert args == ["--lr", run["params"]["lr"], "--batch-size", run["params"]["batch-size"]]


@on("slurm")
def test_the_users_own_ssh_connection_is_reused_and_left_open(cluster):
    plain = cluster.ssh_config.read_text()
    cluster.ssh_config.write_text(f"{plain}ControlPath {cluster.lab.home}/master\n")
    logins = cluster.login.ssh_logins() + 1
    master = cluster.lab.popen(["ssh", "-M", "-N", LOGIN])
    try:
        wait_until((cluster.lab.home / "master").exists, what="the user's connection")
        # sshd may log a login only after its client has gone on.
        wait_until(lambda: cluster.login.ssh_logins() == logins, what="its line in sshd's log")

        assert "host1" in cluster.laptop("queue", "nodes", "--login", LOGIN).stdout

        assert cluster.login.ssh_logins() == logins
        assert master.poll() is None
    finally:
        cluster.ssh_config.write_text(plain)
        master.terminate()
        master.communicate(timeout=20)


@on("slurm", "pbs")
def test_cancelling_asks_first_and_spares_other_users(cluster, scheduler):
    hold = "--hold" if scheduler == "slurm" else "-h"
    sweep = cluster.submit("worker.py", f"--directive={hold}", "--sweep", "lr=1,2")
    single = cluster.submit("worker.py", f"--directive={hold}")

    def names(*flags, user="ubuntu"):
        return [job["name"] for job in cluster.queue(*flags, user=user)["jobs"]]

    # The scheduler would let root cancel anything.
    refused = cluster.ec2ddp("queue", "cancel", single, "--yes", user="root", check=False)
    assert (refused.returncode, "belongs to ubuntu" in refused.stderr) == (1, True)
    assert cluster.queue("cancel", "--all", "--yes", user="root") == {"cancelled": []}
    assert "--yes" in cluster.ec2ddp("queue", "cancel", "--all", check=False).stderr
    assert cluster.queue("cancel", "--state", "running", "--yes") == {"cancelled": []}
    assert (names(user="root"), len(names("--all", user="root"))) == ([], 3)
    assert len(cluster.queue("cancel", sweep, "--yes")["cancelled"]) == 2
    assert names("--state", "held") == [single]
    cluster.ec2ddp("queue", "cancel", "--all", "--yes")
    assert names() == []
    assert fetched(cluster, single)["state"] == "stopped"


@on("slurm")
def test_a_dry_run_of_a_built_in_trainer_works_when_submitted_by_hand(cluster):
    plan = json.loads(
        cluster.ec2ddp("submit", "multinode", "--nodes", 2, "--dry-run", "--json", "--", 1, 1).stdout
    )
    (run,) = plan["runs"]
    cluster.write("job.sh", run["script"])

    cluster.shell("sbatch job.sh")

    folder = cluster.workdir / run["id"]
    wait_until(lambda: folder.exists() and not cluster.shell("squeue -h").stdout, 90, "the job to end")
    (output,) = cluster.project.glob("slurm-*.out")
    assert f"Run {run['id']} succeeded" in output.read_text(), output.read_text()
    assert "rank 1 of 2" in output.read_text()
    assert (folder / "work/snapshot.pt").exists()


@on("slurm", "pbs")
def test_a_rejected_job_is_explained_and_leaves_nothing(cluster, scheduler):
    before = set(cluster.workdir.glob("worker-*"))

    done = cluster.ec2ddp("submit", "worker.py", "--queue", "nowhere", "--sweep", "a=1,2", check=False)

    assert done.returncode == 1
    assert "rejected the job" in done.stderr
    assert ("invalid partition" if scheduler == "slurm" else "Unknown queue") in done.stderr
    assert set(cluster.workdir.glob("worker-*")) == before


@pytest.mark.parametrize(
    ("scheduler", "flags", "state", "message"),
    [
        ("pbs", ["--walltime", "3s"], "interrupted", "walltime"),
        ("pbs", ["--directive=-l place=pack"], "failed", "2 nodes were requested, but PBS_NODEFILE names 1"),
        ("slurm", ["--modules", "cuda/99"], "failed", "modulefile for 'cuda/99'"),
    ],
    ids=["walltime", "packed", "module"],
)
def test_an_early_end_names_its_cause(cluster, flags, state, message):
    run_id = cluster.submit(*DIRECT, *flags, "--", "hang")

    logs = cluster.follow(run_id)

    assert logs.returncode != 0
    assert message in logs.stdout + logs.stderr
    assert fetched(cluster, run_id)["state"] == state
    wait_until(lambda: not cluster.workers(), what="the workers to end")


@on("pbs")
def test_setup_runs_once_and_what_it_builds_reaches_every_run(cluster):
    setup = ["--setup", f"echo ran >>{cluster.shared}/setups; python -V >built", "--directive=-h"]
    cluster.write("old.py", "")
    cluster.submit("worker.py", *setup)
    (cluster.project / "old.py").unlink()

    run_id = cluster.submit(*DIRECT, *setup[:2], "--", "report")

    assert cluster.follow(run_id).returncode == 0
    assert cluster.shell(f"cd {cluster.workdir}/{run_id}/work && cat built && ! ls old.py").stdout.startswith(
        "Python 3"
    )
    assert (cluster.shared / "setups").read_text() == "ran\n"
    failed = cluster.ec2ddp("submit", "worker.py", "--setup", "echo no such package; false", check=False)
    assert (failed.returncode, "no such package" in failed.stderr) == (1, True)
    assert len(cluster.queue("cancel", "--all", "--yes")["cancelled"]) == 1


@on("slurm", "pbs")
def test_train_finds_the_nodes_of_an_allocation(cluster, scheduler):
    train = "ec2ddp train worker.py --launcher direct -- report"
    if scheduler == "slurm":
        done = cluster.shell(f"salloc --nodes 2 --gpus 4 {train}")
    else:
        # As in qsub -I, the shell is on the first node, which the login node stands in for.
        cluster.write("nodes", "host2\nhost1\nhost2\nhost1\n")
        cluster.write("ec2ddp.yaml", (cluster.project / "ec2ddp.yaml").read_text() + "remote_shell: ssh\n")
        done = cluster.shell(f"PBS_JOBID=99.server PBS_NODEFILE=$PWD/nodes CUDA_VISIBLE_DEVICES=0,1 {train}")

    assert sorted(line for line in done.stdout.splitlines() if "hello" in line) == [
        f"[node{n // 2} rank{n}] hello from rank {n}" for n in range(4)
    ]
    run_id = re.search(r"Running (\S+)", done.stderr)[1]
    assert fetched(cluster, run_id)["state"] == "succeeded"
    if scheduler == "slurm":
        assert [report["env"]["CUDA_VISIBLE_DEVICES"] for report in cluster.reports(run_id)] == ["0,1"] * 4


PIPELINE = """
import json, sys
import ec2ddp
where = ec2ddp.Resources(scheduler="slurm", workdir=sys.argv[1], modules="pytorch")
sweep = ec2ddp.submit(ec2ddp.Job("worker.py", args="report", launcher="direct", sweep="n=1,2"), where)
ended = ec2ddp.submitted(sweep.id).wait()
stopped = ec2ddp.submit(ec2ddp.Job("worker.py", args="hang", launcher="direct"), where).stop()
summaries = ec2ddp.compare(sweep.fetch())
print(json.dumps([[s.state for s in (ended | stopped).values()], [s.params for s in summaries]]))
"""


@on("slurm")
def test_a_pipeline_in_python(cluster):
    cluster.write("pipeline.py", PIPELINE)
    output = cluster.shell(f"{cluster.lab.python} pipeline.py {cluster.workdir}")
    assert output.stdout.count("hello from rank 0") == 2
    states, params = json.loads(output.stdout.splitlines()[-1])
    assert (states, params) == (["succeeded", "succeeded", "stopped"], [{"n": "1"}, {"n": "2"}])
