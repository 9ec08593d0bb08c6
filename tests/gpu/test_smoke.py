"""scripts/smoke-gpu on CPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/smoke-gpu"


def smoke(*args, **env):
    env = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""} | env
    return subprocess.run([SCRIPT, *args], env=env, capture_output=True, text=True, timeout=3000)


def test_without_a_gpu_it_runs_what_it_can_and_names_the_rest():
    done = smoke("doctor", "device-assert")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "passed   doctor" in done.stdout and "left out device-assert: it needs a GPU" in done.stdout


def test_a_check_that_fails_fails_the_script_and_keeps_its_log(tmp_path):
    (torch := tmp_path / "torch").mkdir()
    (torch / "version.py").write_text("__version__ = '2.0'")
    (torch / "__init__.py").write_text("class cuda:\n    is_available = bool\n")  # And nothing to train with.
    done = smoke("singlegpu", "--logs", tmp_path, PYTHONPATH=f"{tmp_path}:{os.environ['PYTHONPATH']}")
    assert done.returncode == 1 and "FAILED   singlegpu" in done.stdout, done.stdout + done.stderr
    assert "ImportError" in (tmp_path / "singlegpu.log").read_text()


@pytest.mark.soak
def test_every_check_that_cpus_can_run_passes():
    done = smoke()
    assert done.returncode == 0 and "0 failed, 2 left out" in done.stdout, done.stdout + done.stderr
