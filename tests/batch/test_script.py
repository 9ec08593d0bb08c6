import itertools
import json
import os
import random
import subprocess
import sys
import zipfile

import pytest

from ec2ddp.console import Console
from ec2ddp.errors import SettingError
from ec2ddp.node.batch import walltime
from ec2ddp.schedulers import submitting
from ec2ddp.schedulers.discovery import named
from ec2ddp.settings.job import Job
from ec2ddp.settings.resources import Resources

REPORT = """\
import json, os, sys
with open(f"rank{os.environ.get('RANK', 0)}.json", "w") as file:
    json.dump({"args": sys.argv[1:], "env": dict(os.environ)}, file)
"""
# Stays on this machine, and tells the rank which host it was meant for.
SSH = 'while [[ $1 = -o* ]]; do shift; done; SSH_HOST=$1 exec sh -c "$2"'


def script_for(account, scheduler="pbs", job=None, **resources):
    job = Job(
        **{"script": "train.py", "project": str(account.project), "python": sys.executable, **(job or {})}
    )
    planned = submitting.plan(job, Resources(**resources), named(scheduler), "default", Console(quiet=True))
    return planned.script(planned.orders[0], is_filed=False)


def run_by_hand(account, script, **env):
    (account.project / "train.py").write_text(REPORT)
    (account.project / "job.sh").write_bytes(os.fsencode(script))
    done = account.run("bash", "job.sh", **env)
    return done, [json.loads(path.read_text()) for path in sorted(account.project.glob("rank*.json"))]


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (
            "slurm",
            "--nodes=2|--ntasks-per-node=1|--cpus-per-task=16|--gres=gpu:4|--mem=65536M|--time=36:00:00"
            "|--partition=gpu|--account=lab|--no-requeue|-x y",
        ),
        (
            "pbs",
            "-l select=2:ncpus=16:ngpus=4:mem=65536mb:mpiprocs=4|-l place=scatter"
            "|-l walltime=36:00:00|-q gpu|-A lab|-S /bin/bash -j oe -r n|-x y",
        ),
        (
            "torque",
            "-l nodes=2:ppn=16:gpus=4|-l mem=131072mb|-l walltime=36:00:00|-q gpu|-A lab"
            "|-S /bin/bash -j oe -r n|-x y",
        ),
    ],
)
def test_directives_from_a_config_file_saved_on_windows(account, scheduler, expected):
    lines = ["nodes: 2", "gpus-per-node: 4", "cpus_per_node: 16", "memory: 64 GB", "walltime: 36:00:00"]
    lines += ["partition: gpu", "account: lab", "directive: -x y", f"scheduler: {scheduler.upper()}"]
    (account.project / "ec2ddp.yaml").write_text("\r\n".join(lines), encoding="utf-8-sig")

    script = account.ec2ddp("submit", "train.py", "--dry-run").stdout

    directives = [
        line.partition(" ")[2] for line in script.splitlines() if line.startswith(("#PBS", "#SBATCH"))
    ]
    assert directives[1:] == expected.split("|")
    assert not list(account.home.iterdir())


@pytest.mark.parametrize(
    ("scheduler", "given", "raw", "present", "absent"),
    [
        ("pbs", {}, "-l nodes=2:ppn=2", ['"nodes": 2'], ["select", "place"]),
        (
            "pbs",
            {"gpus_per_node": 1},
            "-l select=2:ncpus=4:ngpus=2",
            ["place=scatter", '"nproc": 2'],
            ["select=1"],
        ),
        ("slurm", {"gpus_per_node": 4}, "--gpus-per-node=a100:2", ['"nproc": 2'], ["--gres"]),
        ("slurm", {}, "-N2 --gpus 6", ['"nodes": 2, "nproc": 3'], ["--nodes=", "--gres"]),
        ("slurm", {}, "--ntasks-per-node=4 --gpus-per-task=1", ['"nproc": 4'], ["--ntasks-per-node=1"]),
        ("slurm", {"memory": "1G"}, "--mem-per-cpu=1G", [], ["--mem="]),
        ("slurm", {"nodes": 2}, "--exclusive", [], ["--cpus-per-task"]),
        (
            "slurm",
            {},
            "--container-image=a#b",
            ['"srun_flags": ["--container-image=a#b"'],
            ["#SBATCH --cont"],
        ),
    ],
)
def test_own_directives_give_way_to_raw_ones(account, scheduler, given, raw, present, absent):
    script = script_for(account, scheduler, directive=[raw], **given)
    assert [text for text in present if text not in script] + [
        text for text in absent if text in script
    ] == []


def test_scripts_are_short_and_pass_shellcheck(account, tmp_path):
    kinds = [
        {},
        {"conda": "ml", "modules": ("a,b",)},
        {"venv": "~/my env"},
        {"image": "~/x.sif"},
        {"login": "hpc"},
    ]
    job = {
        "restarts": 2,
        "checkpoint": "out/last.pt",
        "args": ("$x", "a\\", "`z`", "it's"),
        "env": {"A": "b c"},
    }
    for number, (scheduler, kind) in enumerate(itertools.product(("slurm", "pbs"), kinds)):
        (tmp_path / f"{number}.sh").write_text(script := script_for(account, scheduler, job, nodes=2, **kind))
        assert len(script.splitlines()) < 35

    done = subprocess.run(["shellcheck", "-f", "gcc", *tmp_path.glob("*.sh")], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "")


def test_a_scheduler_s_clock_is_read():
    generator = random.Random(15)
    for seconds in (generator.randrange(10**7) for _ in range(200)):
        rest = f"{seconds // 60 % 60:02}:{seconds % 60:02}"
        for hours in (seconds // 3600, f"{seconds // 86400}-{seconds // 3600 % 24:02}"):
            assert walltime.seconds(f"{hours}:{rest}") == seconds
    assert walltime.seconds("UNLIMITED") is None


@pytest.mark.parametrize(
    ("nodefile", "hosts"),
    [
        ("b\nb\na\na\n", ["b", "a"]),
        ("b\na\nb\na\n", ["b", "a"]),
        ("b\rb\ra\r", ["b", "a"]),
        ("w.1.x\nw.2.x", ["w.1.x", "w.2.x"]),
        ("\ufeffb \r\n\r\nB\r\n a\r\n", ["b", "a"]),
    ],
)
def test_each_host_of_the_node_file_runs_once_in_first_seen_order(account, nodefile, hosts):
    account.install("ssh", SSH)
    (path := account.home / "nodes").write_text(nodefile)

    done, reports = run_by_hand(
        account, script_for(account, job={"launcher": "direct"}, nodes=2), PBS_NODEFILE=path
    )

    assert done.returncode == 0, done.stderr
    seen = [[r["env"].get(key) for key in ("SSH_HOST", "NODE_RANK", "WORLD_SIZE")] for r in reports]
    assert seen == [[None, "0", "2"], [hosts[1], "1", "2"]]


def test_one_host_eight_times_is_not_two_nodes(account):
    (path := account.home / "nodes").write_text("a\n" * 8)

    done, reports = run_by_hand(account, script_for(account, nodes=2), PBS_NODEFILE=path)

    assert (done.returncode, reports) == (1, [])
    assert "2 nodes were requested, but PBS_NODEFILE names 1: a" in done.stdout


@pytest.mark.parametrize(("hop", "stand_in"), [("ssh", "exit 255"), ("pbsdsh", "echo error 17000 on spawn")])
def test_a_node_that_never_starts_fails_the_job(account, hop, stand_in):
    account.install(hop, stand_in)
    (path := account.home / "nodes").write_text("a\nb\n")
    script = script_for(account, job={"launcher": "direct"}, nodes=2, remote_shell=hop)

    done, _ = run_by_hand(account, script, PBS_NODEFILE=path)

    assert done.returncode != 0
    assert f"{hop} started no agent on node1" in done.stdout


def test_any_text_reaches_the_script_unchanged(account):
    account.install("ssh", SSH)
    (path := account.home / "nodes").write_text("a\nb\n")
    pieces = [*" '\"$`\\*?~#;&|<>(){}[]!%\n\r\té\x01", "\r\n", "\n#PBS -q x\n", "$(id)", "\udcff"]
    generator = random.Random(6)
    args = ["".join(generator.choices(pieces, k=generator.randrange(8))) for _ in range(300)]
    job = {"launcher": "direct", "args": tuple(args), "env": {"ODD": "".join(args)}}
    script = script_for(account, job=job, nodes=2)

    done, reports = run_by_hand(account, script, PBS_NODEFILE=path)

    assert "\r\n" not in script
    assert [(r["args"], r["env"]["ODD"]) for r in reports] == [(args, "".join(args))] * 2, done.stderr


@pytest.mark.parametrize("kind", ["conda", "venv", "image", "python"])
def test_the_chosen_environment_wins_over_a_decoy(account, kind):
    account.install("python3", "exit 9")
    (folder := account.home / "my env/bin").mkdir(parents=True)
    (folder / "python3").write_text(f'#!/bin/bash\nCHOSEN=yes exec {sys.executable} "$@"\n')
    (folder / "python3").chmod(0o755)
    (folder / "activate").write_text('PATH="$HOME/my env/bin:$PATH"')
    account.install("conda", """echo 'conda() { source "$2/bin/activate"; }'""")
    account.install(
        "singularity", '[[ "$1 $2" = "exec --nv" && -d $7 ]] && PATH="$7/bin:$PATH" exec "${@:8}"'
    )
    job = {"launcher": "single", "python": "~/my env/bin/python3" if kind == "python" else None}
    chosen = {} if kind == "python" else {kind: "~/my env"}

    done, reports = run_by_hand(account, script_for(account, job=job, **chosen))
    assert [report["env"]["CHOSEN"] for report in reports] == ["yes"], done.stderr

    (account.home / "my env").rename(account.home / "gone")
    assert run_by_hand(account, script_for(account, job=job, **chosen))[0].returncode != 0


@pytest.mark.parametrize(
    ("key", "job", "resources"),
    [
        ("image", {"image": "pytorch/pytorch:latest"}, {}),
        ("nodes", {"launcher": "single"}, {"nodes": 2}),
        ("activate", {"python": None, "activate": "true"}, {"conda": "ml"}),
        ("venv", {}, {"conda": "ml", "venv": "x"}),
        ("walltime", {}, {"walltime": "720"}),
        ("walltime", {}, {"walltime": "12:00"}),
        ("memory", {}, {"memory": "64"}),
        ("queue", {}, {"queue": "gpu\n#PBS -V"}),
        ("directive", {}, {"directive": ("-q a\nrm x",)}),
        ("directive", {}, {"directive": ("-m e -N mine",)}),
        ("login", {}, {"login": "-oProxyCommand=x"}),
        ("workdir", {}, {"workdir": "relative"}),
        ("gpus_per_node", {}, {"gpus_per_node": -1}),
    ],
)
def test_what_cannot_be_honoured_is_refused(account, key, job, resources):
    with pytest.raises(SettingError) as refusal:
        script_for(account, job=job, **resources)

    assert refusal.value.key == key


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["submit", "train.py", "--scheduler", "pbs"], 1, "no qsub (PBS) on PATH. Run this on a login node"),
        (["submit", "train.py", "--dry-run"], 2, "Name slurm, pbs or torque"),
        (["submit", "missing.py", "--scheduler", "pbs"], 2, "missing.py is neither a file"),
        (["queue"], 1, "no sbatch (Slurm) or qsub (PBS) on PATH"),
        (["queue", "--state", "asleep"], 2, "not one of queued"),
        (["queue", "cancel"], 2, "name the jobs to cancel"),
        (["queue", "--state", "queued", "cancel", "--all"], 2, "Put the options after `cancel`"),
    ],
)
def test_mistakes_get_one_clear_line(account, args, status, message):
    done = account.ec2ddp(*args)

    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (status, "", 1)
    assert message in done.stderr


def test_a_sweep_that_hits_a_limit_says_what_was_submitted(account):
    account.install(
        "qsub", '[[ -e ~/one ]] && { echo "qsub: would exceed limit" >&2; exit 1; }; touch ~/one; echo 1.s'
    )

    done = account.ec2ddp("submit", "train.py", "--sweep", "lr=1,2,3")

    assert done.returncode == 1
    assert "only 1 of 3 runs were submitted" in done.stderr
    assert "would exceed limit" in done.stderr
    assert len(list(account.home.glob("ec2ddp-jobs/train-*"))) == 1


@pytest.mark.parametrize("flags", [[], ["--setup", "pip install -r requirements.txt"]], ids=["file", "setup"])
def test_requirements_go_into_a_layer_over_the_environment(account, flags):
    with zipfile.ZipFile(account.project / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    (account.project / "requirements.txt").write_text("--no-index\n./tiny-1-py3-none-any.whl\n")
    (account.project / "train.py").write_text("import tiny, yaml; print(tiny.__file__)")
    account.install("qsub", "bash job.sh >job.out 2>&1; echo 1.server")

    done = account.ec2ddp("submit", "train.py", "--launcher", "single", *flags)

    assert done.returncode == 0, done.stderr
    output = (account.home / "ec2ddp-jobs" / done.stdout.strip() / "job.out").read_text()
    assert f"[node0 rank0] {account.home}/ec2ddp-jobs/.ec2ddp/" in output, output
    (account.project / "requirements.txt").write_text("--no-index\nabsent\n")
    assert "absent" in account.ec2ddp("submit", "train.py", "--launcher", "single", *flags).stderr


def test_a_pbs_job_that_a_cached_listing_lacks_is_queued_and_can_be_stopped(account):
    account.install("qsub", "echo 7.other")
    account.install("qstat", 'echo "$*" >>~/asked; exit 153')
    account.install("qdel", 'echo "$*" >~/deleted')
    # Slurm's client is installed too, and has never been set up.
    for name in ("sbatch", "sinfo"):
        account.install(name, "exit 1")
    account.ec2ddp("submit", "train.py")

    def state():
        return json.loads(account.ec2ddp("status", "--json").stdout)["runs"][0]["state"]

    assert state() == "queued" and (account.home / "asked").read_text().endswith("-f 7.other\n")
    account.install("qstat", "echo cannot connect to server >&2; exit 255")
    assert state() == "queued" and "cannot connect" in account.ec2ddp("status").stderr
    account.install("qstat", "exit 153")
    assert account.ec2ddp("stop").returncode == 0 and (account.home / "deleted").read_text() == "7.other\n"
    (account.bin / "qstat").unlink()
    assert state() == "stopped"
    account.install("qstat", "exit 153")
    os.utime(next(account.home.glob("ec2ddp-jobs/*/job.sh")), (0, 0))
    assert account.ec2ddp("resume").returncode == 0 and state() == "queued"


def test_a_run_goes_on_from_one_in_any_workdir_with_an_activation_of_the_project_s(account, tmp_path):
    account.install("qsub", "bash job.sh >job.out 2>&1; echo 1.server")
    account.install("qstat", "exit 153")
    (account.project / "env.sh").write_text(f"PATH={os.path.dirname(sys.executable)}:$PATH")
    (account.project / "train.py").write_text(
        "import os, sys\n"
        "step = int(open(sys.argv[1] + '/n.json').read()) + 1 if sys.argv[1:] else 1\n"
        "os.makedirs(f'ckpt/step-{step}')\n"
        "open(f'ckpt/step-{step}/n.json', 'w').write(str(step))\n"
        "print('step', step)"
    )

    def steps(*flags):
        job = ["--launcher", "single", "--activate", "source env.sh", "--checkpoint", "ckpt"]
        account.ec2ddp("submit", "train.py", *job, "--resume-args", "{latest}", *flags)
        return account.ec2ddp("logs", "--follow", "--rank", "0").stdout.split()[-1:]

    elsewhere = ["--workdir", str(tmp_path / "other")]
    flags = [["--label", "a"], [], ["--from", "a"], ["--from", "a", *elsewhere], ["--fresh"]]
    assert [steps(*more) for more in flags] == [["1"], ["1"], ["2"], ["2"], ["1"]]
