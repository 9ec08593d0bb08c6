"""What schedulers do to a job, and what sites and accounts are like."""

import json
import shutil

import pytest

from tests.lab.batch.cluster import HERE, LOGIN
from tests.lab.harness import wait_until
from tests.lab.harness.requirements import OLD_PYTHON
from tests.reading import copy_jobs, steps_by_rank

JOB = ("signalled.py", "--launcher", "direct", "--nodes", 2, "--checkpoint", "ckpt", "--fresh")


def on(*schedulers):
    return pytest.mark.parametrize("scheduler", schedulers)


def log(cluster, run_id):
    return "".join(path.read_text() for path in (cluster.workdir / run_id).glob("node*.log") if path.exists())


def started(cluster, *flags, ranks=2):
    shutil.copy(HERE / "signalled.py", cluster.project)
    [run] = json.loads(cluster.submit(*flags[:-1], "--json", "--", flags[-1], env={"TOKEN": "s3cr3t"}))[
        "runs"
    ]
    wait_until(lambda: log(cluster, run["id"]).count("] start 0") == ranks, 60, "the ranks to start")
    return run["id"], run["job_id"]


def ended(cluster, run_id):
    [run] = json.loads(cluster.ec2ddp("logs", run_id, "--follow", "--json", check=False).stdout)["runs"]
    return run


def ranks_left(cluster):
    return "".join(node.run("pgrep -af '[s]ignalled.py'", check=False).stdout for node in cluster.nodes)


# Slurm counts whole minutes, so the first attempt is told of a shorter limit. Its requeue goes as badly as
# one can that works: the job's SIGTERM reaches the command, and the controller's answer is lost.
SHORT_OF_TIME = """#!/bin/sh
[ -z "$SLURM_RESTART_COUNT" ] || exec /usr/bin/scontrol "$@"
[ "$1" != requeue ] || { kill -TERM $$; /usr/bin/scontrol "$@"; exit 1; }
/usr/bin/scontrol "$@" | sed "s/TimeLimit=[^ ]*/TimeLimit=00:00:40/"
"""


@on("slurm", "pbs")
@pytest.mark.soak
def test_a_job_saves_before_its_walltime_and_goes_on_by_itself(cluster, scheduler):
    wrapper = cluster.nodes[0].write("/usr/local/bin/scontrol", SHORT_OF_TIME, 0o755)
    try:
        run_id, _ = started(cluster, *JOB, "--walltime", "40s", "--requeue", "--secret", "TOKEN", 1)
        run = ended(cluster, run_id)
    finally:
        wrapper.unlink()

    assert (run["state"], run["attempts"], run["saves"]) == ("succeeded", 2, 1), log(cluster, run_id)
    assert log(cluster, run_id).count("start 1 with ***") == 2
    wait_until(lambda: not (cluster.workdir / run_id / "secrets").exists(), what="the secret to be gone")


@on("pbs")
@pytest.mark.soak
def test_a_walltime_costs_no_step_of_a_job_that_can_be_asked(cluster):
    copy_jobs(cluster.project)
    run_id = cluster.submit("asked.py", *JOB[1:5], "--walltime", "30s", "--requeue", "--", 250)
    run = ended(cluster, run_id)
    assert run["state"] == "succeeded" and run["attempts"] > 1, run
    assert steps_by_rank(log(cluster, run_id)) == [list(range(1, 251))] * 2


@on("slurm", "pbs")
@pytest.mark.parametrize("launcher", ["direct", "mpirun"])
def test_a_cancel_from_elsewhere_leaves_a_whole_save_and_is_no_success(cluster, scheduler, launcher):
    job = (*JOB[:2], launcher, "--modules", "pytorch,openmpi", *JOB[3:])
    run_id, job_id = started(cluster, *job, "--requeue", 1)
    cluster.shell(f"{'scancel' if scheduler == 'slurm' else 'qdel'} {job_id}")

    run = ended(cluster, run_id)

    assert (run["state"], run["exit_code"], run["saves"]) == ("interrupted", 1, 1), log(cluster, run_id)
    assert cluster.follow(cluster.submit(*job[:-1], "--", 1)).stdout.count("start 1") == 2


@on("pbs")
def test_a_save_that_outlasts_the_kill_delay_is_put_down_to_the_scheduler(cluster):
    run_id, job_id = started(cluster, *JOB, "--env", "WRITE_S=60", 1)
    cluster.shell(f"qdel {job_id}")
    assert "killed before its last save" in ended(cluster, run_id)["reason"]


@on("pbs")
@pytest.mark.soak
def test_a_server_s_refusal_to_requeue_is_passed_on(cluster):
    (cluster.spool / "no-flatuid").touch()
    try:
        run = ended(cluster, started(cluster, *JOB, "--walltime", "25s", "--requeue", 1)[0])
    finally:
        (cluster.spool / "no-flatuid").unlink()
    assert run["saves"] == 1 and "Bad UID" in run["reason"] and "flatuid" in run["reason"], run
    cluster.ec2ddp("resume", run["id"])
    assert ended(cluster, run["id"])["state"] == "succeeded"
    assert "walltime" in (cluster.workdir / run["id"] / "job.earlier.out").read_text()


@pytest.mark.parametrize(
    ("scheduler", "flags", "commands"),
    [
        ("slurm", ["--nodes", 2], ["scancel --batch --signal USR1", "scancel --signal USR1"]),
        ("slurm", ["--launcher", "direct"], ["scancel --signal USR1"]),
        ("pbs", ["--launcher", "direct", "--nodes", 2], ["qsig -s USR1"]),
    ],
    ids=str,
)
def test_a_warning_reaches_each_rank_once_and_a_kill_leaves_none(cluster, scheduler, flags, commands):
    ranks = 2 if "--nodes" in flags else 1
    run_id, job_id = started(cluster, "signalled.py", *flags, 1, ranks=ranks)
    for sent, command in enumerate(commands, 1):
        cluster.shell(f"{command} {job_id}")
        wait_until(
            lambda sent=sent: log(cluster, run_id).count("got USR1") >= sent * ranks, what="the signal"
        )
    cluster.shell(
        f"sleep 1; {'scancel --full --signal KILL' if scheduler == 'slurm' else 'qsig -s KILL'} {job_id}"
    )

    assert ended(cluster, run_id)["state"] == "interrupted"
    assert log(cluster, run_id).count("got USR1") == len(commands) * ranks
    wait_until(lambda: not ranks_left(cluster), what="the ranks to end")


@on("pbs")
def test_suspension_holds_every_rank_and_harms_nothing(cluster):
    run_id, job_id = started(cluster, *JOB, "--launcher", "torchrun", 1)
    cluster.shell(f"qsig -s suspend {job_id}")
    listed = [node.run("ps -o stat= $(pgrep -f '[s]ignalled.py')").stdout for node in cluster.nodes]
    cluster.shell(f"sleep 9; qsig -s resume {job_id}; sleep 1")  # Longer than the runners' patience.

    assert {state[0] for states in listed for state in states.split()} == {"T"}
    cluster.shell(f"qdel {job_id}")
    assert (run := ended(cluster, run_id))["saves"] == 1, f"{run}\n{log(cluster, run_id)}"


@on("slurm")
def test_signals_to_the_step_s_own_process_alone_as_under_cgroups(cluster):
    run_id, _ = started(cluster, *JOB, 1)
    for name, sign in (("USR1", "got USR1"), ("TERM", None)):
        for node in cluster.nodes:
            node.run(f"pkill -{name} -f '^[^ ]*python[^ ]* .*[b]atch.agent'")
        wait_until(lambda sign=sign: not sign or log(cluster, run_id).count(sign) == 2, what="the signal")
    assert [ended(cluster, run_id)[key] for key in ("state", "saves")] == ["interrupted", 1]


SECOND_CLUSTER = """#!/bin/bash
[[ $0 = *sbatch ]] && sed -i '/^#SBATCH --clusters/d' job.sh && exec echo "$(/usr/bin/sbatch "$@");gpu"
echo "${0##*/}" >>/tmp/calls
[[ $1 != --clusters=gpu ]] || exec "/usr/bin/${0##*/}" "${@:2}"
"""


@on("slurm")
def test_jobs_on_a_second_cluster_are_asked_about_in_one_call_and_stopped(cluster):
    wrappers = [
        cluster.login.write(f"/usr/local/bin/{name}", SECOND_CLUSTER, 0o755)
        for name in ("sbatch", "squeue", "scancel")
    ]
    try:
        flags = ["--directive=--clusters=gpu", "--directive=--hold", "--sweep", "n=1,2,3", "--name", "second"]
        sweep = cluster.submit("worker.py", *flags)
        runs = json.loads(cluster.ec2ddp("status", "--json", "--name", "second").stdout)["runs"]
        assert [run["state"] for run in runs] == ["queued"] * 3
        assert cluster.shell("cat /tmp/calls").stdout == "squeue\n"
        cluster.ec2ddp("stop", sweep, "--name", "second")
    finally:
        for wrapper in wrappers:
            wrapper.unlink()
    assert not cluster.shell("squeue -h").stdout


@pytest.mark.parametrize(
    ("scheduler", "flags", "ranks"),
    [
        ("pbs", ["--directive=-l ncpus=4,ngpus=2"], 2),
        ("pbs", ["--nodes", 2, "--gpus-per-node", 1, "--directive=-l mem=1gb"], 2),
        ("pbs", ["--nodes", 2, "--directive=-l place=excl"], 2),
        ("slurm", ["--gpus-per-node", 1, "--directive=--gpus-per-node=2", "--directive=--cpus-per-gpu=2"], 2),
    ],
    ids=str,
)
def test_a_raw_directive_wins(cluster, flags, ranks):
    run_id = cluster.submit("worker.py", "--launcher", "direct", *flags, "--", "report")
    assert cluster.follow(run_id).stdout.count("hello from") == ranks


@on("slurm")
def test_gloo_works_where_a_node_s_name_leads_to_loopback(cluster):
    tables = {node: node.run("cat /etc/hosts").stdout for node in cluster.nodes}
    try:
        for node, table in tables.items():
            node.run("cat >/etc/hosts", user="root", input=f"127.0.1.1 {node.name}\n{table}")
        run_id = cluster.submit("worker.py", "--launcher", "direct", "--nodes", 2, "--", "reduce")
        assert cluster.follow(run_id).returncode == 0
    finally:
        for node, table in tables.items():
            node.run("cat >/etc/hosts", user="root", input=table)


NOISE = "echo Loading the compiler\n"
START_UP = {
    "bash": {".bashrc": NOISE, ".bash_profile": f"{NOISE}exec zsh\n"},
    "zsh": {".zshenv": NOISE},
    "tcsh": {".cshrc": NOISE},
    "fish": {".config/fish/config.fish": NOISE},
}
OWN_SSH = (
    "RequestTTY force\nRemoteCommand tmux attach\nLocalForward 1 localhost:1\nExitOnForwardFailure yes\n"
)
OWN_SSH += "PermitLocalCommand yes\nLocalCommand echo connected\n"


@on("pbs")
@pytest.mark.parametrize("shell", START_UP)
@pytest.mark.soak
def test_any_account_that_works_with_plain_ssh(cluster, shell):
    plain, change = cluster.ssh_config.read_text(), "sed -i '/^ubuntu:/s|:[^:]*$|:/usr/bin/{}|' /etc/passwd"
    files = [
        host.write(f"/home/ubuntu/{name}", text)
        for host in cluster.hosts
        for name, text in START_UP[shell].items()
    ]
    try:
        cluster.ssh_config.write_text(plain + OWN_SSH)
        for host in cluster.hosts:
            host.run(change.format(shell), user="root")
        job = ["worker.py", "--launcher", "direct", "--name", shell]
        cluster.laptop(
            "submit", *job, "--login", LOGIN, "--nodes", 2, "--remote-shell", "ssh", "--", "report", "a!b\\"
        )
        assert cluster.laptop("logs", "--follow", "--name", shell).stdout.count("\n") == 2
        folder = cluster.laptop("fetch", "--name", shell).stdout.strip()
        assert json.loads((cluster.project / folder / "node0/rank1.json").read_text())["args"] == ["a!b\\"]
        cluster.laptop("up", "--hosts", "ubuntu@host0", "--name", f"{shell}-host")
        assert cluster.laptop("exec", "--name", f"{shell}-host", "--", "echo", "a!b\\").stdout.endswith(
            "] a!b\\\n"
        )
    finally:
        cluster.ssh_config.write_text(plain)
        for host in cluster.hosts:
            host.run(change.format("bash"), user="root")
        for file in files:
            file.unlink()


@on("slurm")
def test_the_oldest_python_runs_it_all_and_an_older_one_is_passed_over(cluster, needs):
    needs(OLD_PYTHON.exists(), "Python 3.8 is missing: install micromamba, and run scripts/lab-packages")
    noting = f'#!/bin/sh\necho "$*" | grep -oE "batch.head|agent.main" >>{cluster.shared}/used\n'
    noting += f'exec {OLD_PYTHON} "$@"\n'
    stand_ins = {"python3": "#!/bin/sh\nexit 1\n", "python3.11": "#!/bin/sh\nexit 1\n", "python3.8": noting}
    files = [
        host.write(f"/usr/local/bin/{name}", text, 0o755)
        for host in cluster.hosts
        for name, text in stand_ins.items()
    ]
    try:
        shutil.copy(HERE / "signalled.py", cluster.project)
        cluster.laptop("submit", *JOB, "--login", LOGIN, "--name", "old", "--setup", "true", "--", 1)
        wait_until(lambda: cluster.laptop("logs", "--name", "old").stdout.count("start 0") == 2)
        assert "signalled.py" in cluster.laptop("stacks", "--name", "old").stdout
        cluster.laptop("stop", "--name", "old")
        cluster.laptop("resume", "--name", "old")
        assert cluster.laptop("logs", "--follow", "--name", "old").stdout.count("start 1") == 2
        cluster.laptop("fetch", "--name", "old")
    finally:
        for file in files:
            file.unlink()
    assert set((cluster.shared / "used").read_text().split()) == {"batch.head", "agent.main"}
