"""Shell text, shell scripts and accelerate, started as a repository's README would have them."""

import json
import re
import subprocess

import pytest

from tests.lab.harness import wait_until
from tests.reading import AWKWARD, FOUND_BY_STEPPING, assert_refused, echoes, read_until

ACCELERATED = """
import accelerate, sys, torch
a = accelerate.Accelerator()
total = a.reduce(torch.ones(1)).item()
print("GOT", a.process_index, total, a.mixed_precision, a.gradient_accumulation_steps, sys.argv[1:])
a.end_training()  # Or a thread of Gloo's may abort the process as Python ends.
"""
# As Lightning does: the first process starts the node's other ranks itself, and each has a data loader.
SELF_STARTING = """
import multiprocessing, os, signal, subprocess, sys, time
rank = os.environ.setdefault("LOCAL_RANK", "0")
if rank == "0":
    other = subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "LOCAL_RANK": "1"})
loader = multiprocessing.Process(target=time.sleep, args=(600,), daemon=True)
loader.start()
def save(*_):
    time.sleep(1)
    sys.stdout.write(f"saving {rank} with its loader {loader.is_alive()}\\n")
    sys.exit()
signal.signal(signal.SIGTERM, save)
sys.stdout.write("ready\\n")
time.sleep(600)
"""


def test_a_bare_torchrun_in_a_shell_script_forms_one_job_and_a_rank_s_error_is_named(two_nodes):
    (two_nodes.project / "sub").mkdir()
    (two_nodes.project / "sub/fail.py").write_text("import os\nassert os.environ['RANK'] != '3', 'boom'")
    (two_nodes.project / "run.sh").write_text(
        'echo "$NODE_RANK of $NNODES:" $(cat "$HOSTFILE")\n'
        'ALL_REDUCE=1 torchrun echo.py "$@"\n'
        "cd sub && torchrun --nproc_per_node 2 fail.py\n"
    )
    done = two_nodes.ec2ddp("train", "run.sh", "--", "two words", "{nnodes}x{nprocs}", check=False)
    assert "[node1] 1 of 2: 127.0.0.1 slots=1 127.0.0.1 slots=1" in done.stdout
    assert [(told["sum"], told["args"]) for told in echoes(done.stdout)] == [(3, ["two words", "2x1"])] * 2
    assert done.returncode == 1 and re.search(
        "rank 3 on node1 exited.*AssertionError: boom", done.stderr, re.S
    )


def test_shell_text_gets_its_arguments_and_a_sweep_s_values_as_text(two_nodes):
    command = ["train", "--command", 'x=1; python echo.py "${x}" {x} {nnodes};', "--sweep", "x=$(id) it's"]
    assert [told["args"] for told in echoes(two_nodes.ec2ddp(*command, "--", *AWKWARD).stdout)] == [
        ["1", "$(id) it's", "2", *AWKWARD]
    ] * 2


def test_shell_text_needs_no_files(two_nodes, tmp_path):
    two_nodes.project = tmp_path / "empty"
    two_nodes.project.mkdir()
    assert two_nodes.ec2ddp("train", "--command", "echo at once").stdout.count("] at once") == 2
    run = two_nodes.ec2ddp("train", "--command", "echo in turn", "--enqueue").stdout.strip()
    assert two_nodes.ec2ddp("logs", run, "--follow").stdout.count("] in turn") == 2


def test_shell_text_is_restarted_from_its_save_with_its_secrets(two_nodes):
    text = "echo $TOKEN; RANK=$NODE_RANK WORLD_SIZE=$NNODES python exact.py shards 4 --die-in 3"
    flags = ["--checkpoint", "ckpt", "--restarts", 1, "--resume-args", "--load {latest}", "--secret", "TOKEN"]
    output = two_nodes.ec2ddp("train", "--command", text, *flags, env={"TOKEN": "s3cr3t-value"}).stdout
    assert output.count("starting from 2 with ckpt") == 2 and output.count("] ***\n") == 4


def test_ranks_that_a_script_starts_itself_show_their_stacks_and_get_time_to_save(two_nodes):
    (two_nodes.project / "own.py").write_text(SELF_STARTING)
    train = two_nodes.start("train", "--command", "python own.py | cat", "--nproc-per-node", 2)
    for _ in range(4):
        read_until(train, "ready")
    assert two_nodes.ec2ddp("stacks").stdout.startswith("ranks 0, 1, 2, 3 on node0, node1:\n    own.py:14")
    two_nodes.ec2ddp("stop")
    output = train.stdout.read()
    assert sorted(re.findall(r"saving (\d) with its loader True", output)) == list("0011"), output


def test_accelerate_keeps_the_user_s_config_but_not_its_machines(two_nodes, tmp_path):
    (config := tmp_path / ".cache/huggingface/accelerate/default_config.yaml").parent.mkdir(parents=True)
    config.write_bytes(
        b"\xef\xbb\xbfcompute_environment: LOCAL_MACHINE\r\ndistributed_type: NO\r\nmixed_precision: bf16\r\n"
        b"num_processes: 8\r\nnum_machines: 1\r\ngpu_ids: '6,7'\r\nuse_cpu: true\r\n"
    )
    (two_nodes.project / "acc.py").write_text(ACCELERATED)
    env = {"HF_HOME": "", "XDG_CACHE_HOME": str(tmp_path / ".cache")}
    done = two_nodes.ec2ddp("train", "acc.py", "--launcher", "accelerate", "--", "--debug", env=env)
    assert f"Accelerate's config: {config}" in done.stderr
    assert "[node1 rank1] GOT 1 2.0 bf16 1 ['--debug']" in done.stdout


@pytest.mark.parametrize("kind", ["FSDP", "DEEPSPEED"])
def test_sharding_settings_reach_accelerate_and_need_no_pdsh(two_nodes, kind):
    own = {"distributed_type": kind, f"{kind.lower()}_config": {"stage": 3}, "mixed_precision": "fp16"}
    (two_nodes.project / "own.yaml").write_text(json.dumps(own))
    flags = ["--launcher", "accelerate", "--accelerate-config", "own.yaml", "--dry-run", "--json"]
    plan = json.loads(two_nodes.ec2ddp("train", "echo.py", *flags).stdout)["plans"][1]
    [sent] = map(json.loads, plan["processes"][0]["files"].values())
    assert (sent["distributed_type"], sent["machine_rank"], sent["mixed_precision"]) == (kind, 1, "fp16")
    assert sent[f"{kind.lower()}_config"]["stage"] == 3
    assert ('"deepspeed_multinode_launcher": "standard"' in json.dumps(sent)) == (kind == "DEEPSPEED")


def test_what_cannot_work_is_said_before_anything_starts(two_nodes):
    (two_nodes.project / "windows.sh").write_bytes(b"true\r\n")
    for words, code, phrase in [
        (["echo.py", "--launcher", "deepspeed"], 1, "has no deepspeed"),
        (["windows.sh"], 2, "dos2unix"),
        (["--command", "true", "--launcher", "direct"], 2, "starts its own launcher"),
        (["echo.py", "--sweep", "lr=1,2", "--", "--rate={lrr}"], 2, "Did you mean {lr}?"),
        (["echo.py", "--launcher", "accelerate", "--accelerate-config", "echo.py"], 2, "--accelerate-config"),
    ]:
        assert_refused(two_nodes.ec2ddp("train", *words, check=False), code, phrase)
    for text in (
        "torchrun --standalone t.py",
        "torchrun --rdzv_endpoint=localhost:0 t.py",
        "accelerate launch t.py",
    ):
        assert (
            "each node would train alone" in two_nodes.ec2ddp("train", "--command", text, "--dry-run").stderr
        )
    assert two_nodes.runs() == []


def test_a_run_has_a_label_a_commit_and_a_tail(two_nodes):
    def git(*words):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *identity, *words], cwd=two_nodes.project, text=True).strip()

    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(*words)
    two_nodes.ec2ddp("train", "--command", "seq 9", "--label", "first try")
    (two_nodes.project / "echo.py").write_text("")
    two_nodes.ec2ddp("train", "--command", "seq 5; sleep 600", "--label", "other", "--detach")
    head = git("rev-parse", "HEAD")
    assert [(run["commit"], run["dirty"]) for run in two_nodes.runs()] == [(head, False), (head, True)]
    assert two_nodes.ec2ddp("logs", "first try", "--tail", 2).stdout.split()[1::2] == list("8989")
    wait_until(lambda: "] 5" in two_nodes.ec2ddp("logs", "--node", 1).stdout)
    assert read_until(two_nodes.start("logs", "-f", "--tail", 1, "--node", 1), "] 5") == "[node1] 5\n"
    assert "stopped" in two_nodes.ec2ddp("stop", "other").stdout
    two_nodes.ec2ddp("fetch", "--all")
    [reported] = json.loads(two_nodes.ec2ddp("report", "first try", "--json").stdout)["runs"]
    assert reported["id"] == two_nodes.runs()[0]["id"]


def test_every_option_is_in_a_group_of_the_help(laptop):
    for command, first in (("train", "Everyday"), ("up", "The machines"), ("run", "Everyday")):
        sections = re.split(r"\n\n(?=\S)", laptop.ec2ddp(command, "--help").stdout)
        with_examples = [section for section in sections if "\n  $ ec2ddp " in section]
        assert with_examples[0].startswith(first)
        rest = set(re.findall(r"^  (?:-\w, )?--([\w-]+)", sections[-1], re.M))
        assert rest <= {"name", "region", "profile", "owner", "store", "yes", "json", "dry-run", "help", "to"}


@pytest.mark.parametrize(
    "job",
    [
        ["stepping.py", "--launcher", "spawn"],
        ["stepping.py", "--launcher", "mpirun"],
        ["--command", "PYTHONPATH=. torchrun stepping.py"],
        *(
            pytest.param(["stepping.py", "--launcher", n], marks=pytest.mark.soak)
            for n in ("launch", "accelerate")
        ),
    ],
)
def test_saves_are_taken_at_steps_under_every_launcher(two_nodes, job):
    flags = ["--rank-args", "{rank}"] if "launch" in job else []
    output = two_nodes.ec2ddp("train", *job, *flags, "--restarts", 1, "--", "logs").stdout
    assert output.count(FOUND_BY_STEPPING) == 2, output
