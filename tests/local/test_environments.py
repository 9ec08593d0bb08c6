"""Nodes run what the user has now, in the environment that the project describes."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ec2ddp import Job
from ec2ddp.runs.environments import choose
from ec2ddp.runs.registries import login_for
from tests.lab.harness import web
from tests.reading import assert_refused, echoes

UV = Path(sys.executable).with_name("uv")
OFFLINE = {"UV_OFFLINE": "1", "UV_NO_CONFIG": "1", "UV_PYTHON": sys.executable, "PIP_NO_INDEX": "1"}
PYPROJECT = """
[project]
name = "own"
version = "1"
dependencies = [%s]
optional-dependencies = {more = ["beta"]}
[dependency-groups]
base = ["gamma"]
tools = [{include-group = "base"}]
"""
USES = """
import importlib.util, sys
print("HAS", *(n for n in ("alpha", "beta", "gamma", "torch") if importlib.util.find_spec(n)))
"""


@pytest.fixture
def project(laptop, tmp_path):
    """One node, and an index that is a folder with three packages."""
    (index := tmp_path / "index").mkdir()
    for name in ("alpha", "beta", "gamma"):
        with zipfile.ZipFile(index / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(
                f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
            )
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    laptop.env |= OFFLINE | {"UV_FIND_LINKS": str(index), "PIP_FIND_LINKS": str(index)}
    laptop.env["PATH"] = f"{UV.parent}:{laptop.env['PATH']}"
    (laptop.project / "uses.py").write_text(USES)
    (laptop.project / "pyproject.toml").write_text(PYPROJECT % '"alpha"')
    laptop.up()
    return laptop


def lock(laptop):
    subprocess.run([UV, "lock", "-q"], cwd=laptop.project, env=laptop.env, check=True)


def test_a_lock_file_is_installed_by_uv_once_with_its_extras_and_groups(project):
    lock(project)
    first = project.direct("uses.py")
    assert "Environment: uv.lock, with uv" in first.stderr and "HAS alpha torch" in first.stdout
    again = project.ec2ddp("train", "--command", "uv run uses.py").stdout
    assert "HAS alpha torch" in again and "installing" not in again
    assert "HAS alpha beta gamma" in project.direct("uses.py", "--extra", "more", "--group", "tools").stdout
    assert_refused(project.direct("uses.py", "--extra", "less", check=False), 2, "no extra less. It has more")

    (project.project / "pyproject.toml").write_text(PYPROJECT % '"alpha", "beta"')
    assert_refused(project.direct("uses.py", "--requirements", "uv.lock", check=False), 2, "Run `uv lock`")
    stale = project.direct("uses.py")
    assert "warning: uv.lock could not be installed" in stale.stdout and "HAS torch" in stale.stdout
    lock(project)
    assert "HAS alpha beta torch" in project.direct("uses.py").stdout


def test_a_bare_pyproject_is_laid_over_the_node_s_packages_for_torchrun_too(project):
    done = project.ec2ddp("train", "--command", "torchrun uses.py", "--group", "tools")
    assert "Environment: pyproject.toml, with pip" in done.stderr and "HAS alpha gamma torch" in done.stdout


@pytest.mark.parametrize(
    ("present", "job", "file", "is_optional"),
    [
        ("requirements.txt uv.lock", {}, "requirements.txt", False),
        ("environment.yml uv.lock", {}, "environment.yml", False),
        ("uv.lock", {}, "uv.lock", True),
        ("", {}, "pyproject.toml", True),
        ("uv.lock", {"extra": "more"}, "uv.lock", False),
        ("uv.lock", {"setup": "pixi install"}, None, False),
        ("uv.lock", {"image": "pytorch/pytorch"}, None, False),
        ("uv.lock", {"image": "torch.sif"}, "uv.lock", True),
        ("uv.lock", {"command": "uv sync && uv run t.py"}, None, False),
    ],
)
def test_which_file_is_chosen(tmp_path, present, job, file, is_optional):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT % '"alpha"')
    for name in present.split():
        (tmp_path / name).touch()
    chosen = choose(Job(project=tmp_path, **job))
    assert (chosen.requirements_file, chosen.is_setup_optional) == (file, is_optional)


@pytest.mark.parametrize(
    ("files", "job"),
    [
        ({"uv.lock": ""}, {"setup": "uv sync"}),
        ({"poetry.lock": ""}, {"setup": "poetry install"}),
        ({"req/the pins": "", "req/base": "-c 'the pins'", "requirements.txt": "-rreq/base  # all"}, {}),
        ({"b.in": "", "requirements.txt": "--requirement \\\r\n b.in\r\n".encode("utf-16")}, {}),
        ({"lib/own/model.py": "", "lib/pyproject.toml": "", "requirements.txt": "./lib"}, {}),
        ({"lib/kernel.cu": "", "lib/setup.py": "", "requirements.txt": "-e ./lib"}, {}),
        ({"src/kernel.cpp": "", "pyproject.toml": "", "uv.lock": ""}, {}),
    ],
)
def test_setup_runs_again_when_a_file_that_it_reads_changes_and_only_then(tmp_path, files, job):
    for name, content in {**files, "train.py": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    digests = []
    for name in ("README", "train.py", next(iter(files))):
        (tmp_path / name).write_text("changed")
        digests.append(choose(Job("train.py", project=tmp_path, **job)).setup_digest)
    assert digests[0] == digests[1] != digests[2]


def test_a_job_has_the_open_files_that_it_may_and_those_that_the_user_has_chosen(two_nodes):
    limits = "ulimit -Sn; ulimit -Hn"
    started = ["sh", "-c", 'ulimit -Sn 1024 && ulimit -Hn 4000 && exec "$@"', "sh", shutil.which("env")]
    command = [*started, Path(sys.executable).with_name("ec2ddp"), "train", "--command", limits]
    for flags, soft in (([], 4000), (["--activate", f"ulimit -Sn 2000; PATH={UV.parent}:$PATH"], 2000)):
        done = subprocess.run(
            [*command, *flags], cwd=two_nodes.project, env=two_nodes.env, capture_output=True
        )
        assert f"[node1] {soft}\n[node1] 4000\n".encode() in done.stdout, done.stderr


def test_chosen_gpus_decide_the_number_of_ranks(with_gpus):
    told = echoes(with_gpus.direct("echo.py", "--env", "CUDA_VISIBLE_DEVICES=1,3").stdout)
    assert [one["env"]["CUDA_VISIBLE_DEVICES"] for one in told] == ["1", "3"]


def test_a_pytorch_that_setup_has_installed_meets_its_own_libraries_first(two_nodes):
    setup = 'cd "$VIRTUAL_ENV"/lib/*/site-packages && mkdir -p torch nvidia/cudnn/lib'
    job = ["train", "--command", "echo $LD_LIBRARY_PATH", "--setup", setup]
    output = two_nodes.ec2ddp(*job, env={"LD_LIBRARY_PATH": "/image/cuda"}).stdout
    assert output.count("/site-packages/nvidia/cudnn/lib:/image/cuda\n") == 2


def test_the_user_is_told_what_the_nodes_will_not_have(two_nodes, tmp_path):
    (two_nodes.project / "ec2ddp.yaml").write_text("script: echo.py\nargs: [--lr, 1]\nlauncher: direct\n")
    assert "echo.py --lr 1" in two_nodes.ec2ddp("train", "./echo.py", "--dry-run").stdout
    assert "take the place of those in" in two_nodes.ec2ddp("train", "--dry-run", "--", "-x").stderr
    (two_nodes.project / "common").symlink_to(tmp_path)
    assert "the link common leads out" in two_nodes.ec2ddp("train", "--dry-run").stderr
    subprocess.run(["git", "init", "-q"], cwd=two_nodes.project, check=True)
    refused = two_nodes.ec2ddp("train", env={"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"}, check=False)
    assert_refused(refused, 2, "dubious ownership", "none is sent")
    assert not os.path.exists(two_nodes.root(0) / "code")


def test_a_registry_s_login_comes_from_ecr_or_from_docker_s_helper(monkeypatch, tmp_path):
    def ecr(*_):
        token = base64.b64encode(b"AWS:for-12-hours").decode()
        return (
            200,
            "application/x-amz-json-1.1",
            json.dumps({"authorizationData": [{"authorizationToken": token}]}),
        )

    web.serve(listener := socket.create_server(("127.0.0.1", 0)), ecr)
    (tmp_path / "config.json").write_text('{"credsStore": "own"}')
    (helper := tmp_path / "docker-credential-own").write_text(
        """#!/bin/sh\necho "{\\"Username\\": \\"ana\\", \\"Secret\\": \\"of $(cat)\\"}" """
    )
    helper.chmod(0o755)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), os.pathsep)
    images = ["123456789012.dkr.ecr.eu-west-1.amazonaws.com/own:1", "registry.example:5000/own", "ana/own"]
    found = [json.loads(login_for(image, None))["Secret"] for image in images]
    assert found[:2] == ["for-12-hours", "of registry.example:5000"] and "docker" in found[2]
    web.stop(listener)
