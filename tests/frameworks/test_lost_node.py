"""Real frameworks lose one of two spot nodes, and must end with the weights that torchrun alone gives."""

import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.lab.ec2.clusters import status, up
from tests.lab.harness import wait_until

pytestmark = [pytest.mark.frameworks, pytest.mark.lab]

JOBS = Path(__file__).parent / "jobs"
# As in jobs/toy.py.
STEPS, BRAKE, SLOW_STEP_S = 40, "/tmp/brake", 0.25
SAVED, LOST_AFTER = 20, 26
# A checkpoint that was finished this long before a fault must not be lost.
PROMISED_S = 5
ENV = {"OMP_NUM_THREADS": "1", "USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"}


class Case(NamedTuple):
    job: list[str]
    lost: str
    # The end of the path that `{latest}` stands for, as a pattern.
    latest: str
    # ec2ddp's flags, and arguments of the script that change only where and how it saves.
    flags: tuple[str, ...] = ()
    saving: tuple[str, ...] = ()
    total_steps: int | None = STEPS


CASES = {
    "trainer": Case(["hf_trainer.py"], "node0", "out/checkpoint-20"),
    "trainer-fsdp": Case(["hf_trainer.py", "--fsdp"], "node1", "out/checkpoint-20"),
    "trainer-outside": Case(
        ["hf_trainer.py"], "node0", "/tmp/out/checkpoint-20", saving=("--output_dir", "/tmp/out")
    ),
    "lightning": Case(["lightning_fit.py"], "node0", r"epoch=1-step=20\.ckpt"),
    "lightning-async": Case(["lightning_fit.py"], "node0", r"epoch=1-step=20\.ckpt", saving=("--async_io",)),
    "lightning-optimizers": Case(["lightning_fit.py", "--two_optimizers"], "node1", r"epoch=1-step=40\.ckpt"),
    "lightning-sharded": Case(["lightning_fit.py", "--sharded"], "node1", r"epoch=1-step=20\.ckpt"),
    "deepspeed": Case(["deepspeed_zero.py"], "node1", "checkpoints/global_step20", total_steps=None),
    "fsdp2-async": Case(["fsdp2_async.py"], "node0", "checkpoints/20", total_steps=None),
    "hydra": Case(
        ["hydra_app.py"],
        "node0",
        r"outputs/[\d-]+/[\d-]+/last\.pt",
        ("--resume-args", "resume={latest}"),
        total_steps=None,
    ),
}


@pytest.fixture
def python(lab):
    """The Python with the frameworks, which the lab's hosts have too."""
    assert "FRAMEWORKS_VENV" in os.environ, "run these tests with scripts/frameworks"
    venv = Path(os.environ["FRAMEWORKS_VENV"]).absolute()
    lab.lend(venv)
    shutil.copytree(JOBS, lab.home / "project", ignore=shutil.ignore_patterns("__pycache__"))
    return venv / "bin/python"


def steps_of(output):
    return [int(step) for step in re.findall(r"finished step (\d+)$", output, re.MULTILINE)]


def weights_of(output):
    first, second = re.findall(r"weights (\w{64})$", output, re.MULTILINE)
    assert first == second, "the ranks ended with different weights"
    return first


@pytest.fixture(scope="module")
def known_weights():
    return {}


@pytest.fixture
def undisturbed(lab, python, known_weights):
    """Gives the weights of a job's two ranks under torchrun, with nothing of ec2ddp."""
    torchrun = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]

    def weights(*job):
        if job not in known_weights:
            folder = shutil.copytree(lab.home / "project", lab.home / "undisturbed")
            result = lab.run([*torchrun, *job], ENV | {"GLOO_SOCKET_IFNAME": "lo"}, folder, timeout=300)
            known_weights[job] = weights_of(result.stdout)
        return known_weights[job]

    return weights


def lose_a_node(lab, python, job, lost, flags=()):
    """Returns the run's status just before the loss and at its end, and its log."""
    hosts = up(lab, "--nodes", 2, "--spot")
    brakes = {name: hosts[name].write(BRAKE, str(LOST_AFTER)) for name in ("node0", "node1")}
    flags = [*flags, "--python", python, *(f"--env={name}={value}" for name, value in ENV.items())]
    with open(said := lab.home / "said", "w") as file:
        train = lab.start_ec2ddp(
            "train", job[0], *flags, "--", *job[1:], cwd=lab.home / "project", stdout=file, stderr=file
        )
    try:
        wait_until(lambda: LOST_AFTER in steps_of(said.read_text()) or train.poll() is not None, 300)
        assert train.poll() is None
        time.sleep(PROMISED_S)
        [before] = status(lab)["runs"]
        for brake in brakes.values():
            brake.unlink()
        hosts[lost].vanish()
        assert train.wait(300) == 0
    finally:
        print(said.read_text())
    [after] = status(lab)["runs"]
    assert (after["state"], after["attempts"]) == ("succeeded", 2)
    return before, after, said.read_text()


def assert_went_on_from(step, log):
    for node in ("node0", "node1"):
        lines = "\n".join(line for line in log.splitlines() if line.startswith(f"[{node} "))
        assert steps_of(lines) == [*range(1, LOST_AFTER + 1), *range(step + 1, STEPS + 1)]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_run_goes_on_from_its_last_checkpoint(lab, python, undisturbed, case):
    before, after, log = lose_a_node(lab, python, [*case.job, *case.saving], case.lost, case.flags)
    assert weights_of(log) == undisturbed(*case.job)
    assert_went_on_from(SAVED, log)
    assert re.search(rf"resuming with save \d+ \(\S*{case.latest}, from step {SAVED}\)", log)
    assert not re.findall(r"warning: .*(?:without reading|probe|save|wrote).*", log)
    assert (before["step"], before["total_steps"], before["lost_steps"]) == (LOST_AFTER, case.total_steps, 0)
    assert SLOW_STEP_S <= before["step_seconds"] < 3 * SLOW_STEP_S
    assert (after["step"], after["total_steps"]) == (STEPS, case.total_steps)
    assert after["lost_steps"] == LOST_AFTER - SAVED


OLDER = "lightning_logs/version_0/checkpoints/epoch=0-step=10.ckpt"
CHOICES = {
    "trainer": ("hf_trainer.py", "--resume_from_checkpoint out/checkpoint-10"),
    "lightning-argument": ("lightning_fit.py", f"--ckpt_path {OLDER}"),
    "lightning-attribute": ("lightning_fit.py", f"--set_ckpt_path {OLDER}"),
}


@pytest.mark.parametrize(("script", "choice"), CHOICES.values(), ids=CHOICES)
def test_a_script_that_chooses_an_older_checkpoint_keeps_its_choice(lab, python, undisturbed, script, choice):
    _, after, log = lose_a_node(lab, python, [script, "--keep_all"], "node1", [f"--resume-args={choice}"])
    assert_went_on_from(10, log)
    assert weights_of(log) == undisturbed(script)
    assert "the trainer goes on from" not in log
    assert (after["step"], after["lost_steps"]) == (STEPS, LOST_AFTER - 10)
