"""Nodes run what the user has now, in the environment that the project describes."""

import base64
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ec2ddp import Job, UsageError
from ec2ddp.node.environment import reads
from ec2ddp.runs.environments import choose
from ec2ddp.runs.registries import login_for
from ec2ddp.runs.resolving import files_of
from ec2ddp.runs.shell_jobs import accelerate_settings
from ec2ddp.settings.job import sweep_axes
from tests.lab.harness import web
from tests.metric_files import write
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
    assert_refused(project.direct("uses.py", check=False), 2, "Run `uv lock`")
    lock(project)
    assert "HAS alpha beta torch" in project.direct("uses.py").stdout


def test_a_bare_pyproject_is_laid_over_the_node_s_packages_for_torchrun_too(project):
    done = project.ec2ddp("train", "--command", "torchrun uses.py", "--group", "tools")
    assert "Environment: pyproject.toml, with pip" in done.stderr and "HAS alpha gamma torch" in done.stdout


@pytest.mark.parametrize(
    ("present", "job", "file"),
    [
        ("requirements.txt uv.lock", {}, "requirements.txt"),
        ("environment.yml uv.lock", {}, "environment.yml"),
        ("uv.lock", {}, "uv.lock"),
        ("", {}, "pyproject.toml"),
        ("uv.lock", {"extra": "more"}, "uv.lock"),
        ("uv.lock", {"setup": "pixi install"}, None),
        ("uv.lock", {"image": "pytorch/pytorch"}, None),
        ("uv.lock", {"image": "torch.sif"}, "uv.lock"),
        ("uv.lock", {"command": "uv sync && uv run t.py"}, None),
        ("poetry.lock", {"requirements": "pyproject.toml"}, "pyproject.toml"),
    ],
)
def test_which_file_is_chosen(tmp_path, present, job, file):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT % '"alpha"')
    for name in present.split():
        (tmp_path / name).touch()
    assert choose(Job(project=tmp_path, **job)).requirements_file == file


def test_a_job_never_runs_on_other_packages_than_its_project_asks_for(project, tmp_path):
    (wheel := tmp_path / "index/alpha-1-py3-none-any.whl").rename(tmp_path / "aside")
    failed = project.direct("uses.py", check=False)
    assert failed.returncode == 1 and "HAS" not in failed.stdout and "alpha" in failed.stderr
    (tmp_path / "aside").rename(wheel)
    assert "HAS alpha torch" in project.direct("uses.py").stdout, "a failure is not remembered"
    (project.project / "poetry.lock").touch()
    assert_refused(project.direct("uses.py", check=False), 2, "poetry install", "--no-setup")
    (project.project / "poetry.lock").unlink()
    (project.project / "pyproject.toml").write_text("[project")
    assert_refused(project.direct("uses.py", check=False), 2, "pyproject.toml cannot be read")


def test_setup_runs_again_when_what_it_has_read_changes_and_only_then(project):
    files = {
        "requirements.txt": "--requirement \\\r\n needs/all  # of them\r\n".encode("utf-16"),
        "needs/all": b"alpha\n",
        "tools/prepare.py": b"import helper, os; open('made', 'w').write(helper.text(os.listdir('parts')))",
        "tools/helper.py": b"def text(parts): return open('conf' + 'ig').read() + str(len(parts))",
        "config": b"first",
        "parts/a": b"",
    }
    write(project.project, files)
    job = [
        "train",
        "--requirements",
        "requirements.txt",
        "--setup",
        "python tools/prepare.py || test -e more/optional",
    ]

    def after(changes):
        write(project.project, changes)
        output = project.ec2ddp(*job, "--command", "echo $(cat made) $(python uses.py)").stdout
        return "setup:" in output, output.splitlines()[-1].removeprefix("[node0] ")

    assert after({}) == (True, "first1 HAS alpha torch")
    assert after({"echo.py": b"", "new.py": b"", "docs/new.md": b""}) == (False, "first1 HAS alpha torch")
    assert after({"config": b"other"}) == (True, "other1 HAS alpha torch")
    assert after({"config": b"first"}) == (False, "first1 HAS alpha torch")
    assert after({"parts/b": b""}) == (True, "first2 HAS alpha torch")
    assert after({"needs/all": b"beta\n"}) == (True, "first2 HAS beta torch")
    assert len(list(project.root(0).glob("envs/*.made"))) == 3, "the oldest of four has made room"
    assert after({"more/optional": b""})[0]


@pytest.mark.parametrize("watch", [reads.by_inotify, reads.by_access_times])
def test_reads_are_seen(tmp_path, watch):
    names, read = ["a", "b", "d/", "d/c", "e/", "e/f"], set()
    write(tmp_path, {name: b"x" for name in names if name[-1] != "/"})
    is_blind = watch is reads.by_access_times and os.statvfs(tmp_path).f_flag & os.ST_NOATIME
    with watch(str(tmp_path), names, read):
        subprocess.run(
            "cat a d/c; ls e; test -e b", shell=True, cwd=tmp_path, check=True, capture_output=True
        )
    assert read == (set() if is_blind else {"a", "d/c", "e/"})


def test_a_uv_workspace_gives_its_own_packages(project):
    head = '[project]\nname = "{}"\nversion = "1"\nrequires-python = ">=3.10"\n'
    files = {
        "pyproject.toml": '[tool.uv.workspace]\nmembers = ["packages/*"]\n',
        ".gitignore": "uv.lock\n",
        # The index has another alpha.
        "packages/alpha/pyproject.toml": head.format("alpha")
        + '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n',
        "packages/alpha/src/alpha/__init__.py": "WHOSE = 'ours'\n",
        "packages/app/pyproject.toml": head.format("app")
        + 'dependencies = ["alpha"]\n[tool.uv.sources]\nalpha = {workspace = true}\n',
        "packages/app/job.py": "import alpha; print('alpha is', alpha.WHOSE)",
    }
    write(project.project, {name: text.encode() for name, text in files.items()})
    lock(project)
    advice = "--requirements packages/app/pyproject.toml"
    assert_refused(project.direct("job.py", "--project", "packages/app", check=False), 2, "workspace", advice)
    assert "alpha is ours" in project.direct("packages/app/job.py", *advice.split()).stdout
    write(project.project, {"packages/alpha/src/alpha/__init__.py": b"WHOSE = 'edited'"})
    again = project.direct("packages/app/job.py", *advice.split()).stdout
    assert "alpha is edited" in again and "installing" not in again


def test_an_editable_package_of_another_name_comes_from_each_run_s_own_code(project):
    """The node has another sympy, which PyTorch brought."""
    files = {
        "pyproject.toml": b'[project]\nname = "sympy"\nversion = "1"\ndynamic = ["dependencies"]\n'
        b'[tool.setuptools]\npackages = ["sympy"]\npackage-dir = {sympy = "src"}\n'
        b'dynamic.dependencies.file = ["needs"]\n',
        "needs": b"beta",
        "job.py": b"import beta, sympy; print('width', sympy.WIDTH)",
    }
    project.env["PIP_NO_BUILD_ISOLATION"] = "0"  # To pip, that means "do not isolate".
    for width in (8, 9):
        write(project.project, {**files, "src/__init__.py": b"WIDTH = %d" % width})
        output = project.ec2ddp("train", "--command", "PYTHONPATH= python job.py").stdout
        assert f"width {width}" in output and ("installing" in output) == (width == 8)


@pytest.mark.parametrize(
    "job",
    [{"command": "bash outer.sh"}, {"script": "t.py", "setup": "cd bin && ./inner"}, {"script": "outer.sh"}],
)
def test_a_script_with_crlf_is_refused_however_it_is_reached(tmp_path, job):
    files = {"t.py": b"", "outer.sh": b"# unused.sh\n. bin/inner\n", "unused.sh": b"true\r\n"}
    write(tmp_path, {**files, "bin/inner": b"#!/bin/sh\ntrue\r\n"})
    with pytest.raises(UsageError, match=r"bin/inner .* CRLF"):
        files_of(Job(project=tmp_path, **job))
    write(tmp_path, {"bin/inner": b"#!/bin/sh\ntrue\n"})
    assert "unused.sh" in files_of(Job(project=tmp_path, **job)).files


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("Distributed_Type: fsdp", "FSDP"),
        ("distributed_type: NO", "NO"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config:", "DEEPSPEED"),
    ],
)
def test_accelerate_s_kind_is_kept(tmp_path, text, kind):
    (tmp_path / "accelerate.yaml").write_text(text)
    job = Job("t.py", project=tmp_path, launcher="accelerate")
    assert accelerate_settings(job) == {"distributed_type": kind}
    (tmp_path / "accelerate.yaml").write_text("distributed_type: FSPD")
    with pytest.raises(UsageError, match="FSPD"):
        accelerate_settings(job)


@pytest.mark.parametrize("seed", range(10))
def test_a_sweep_splits_at_its_own_commas_alone(seed):
    kinds = [
        "[1,2]",
        "[[3, 4],[5]]",
        "{a:1,b:2}",
        "(0.9,0.99)",
        "'x,y'",
        '["]",2]',
        "it's",
        "o'k",
        "1e-3",
        ":)",
    ]
    values = random.Random(seed).sample(kinds[:-1], 4) + kinds[-1:]
    assert sweep_axes([f"k={', '.join(values)}"]) == {"k": values}
    with pytest.raises(UsageError, match="bracket"):
        sweep_axes(["k=[1,2"])


def test_a_dry_run_can_be_pasted(project):
    project.direct("uses.py")
    pasted = project.direct("uses.py", "--dry-run").stdout
    assert project.ec2ddp("ssh", "node0", "--", pasted).stdout == "HAS alpha torch\n"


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
