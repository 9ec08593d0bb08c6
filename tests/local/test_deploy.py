"""Code, packages and data on their way to the nodes, and outputs on their way back."""

import functools
import http.server
import json
import os
import sys
import threading
import zipfile

import pytest

from tests.lab.harness import wait_until
from tests.reading import assert_refused, echoes


def test_only_changes_are_sent_and_a_running_job_is_not_touched(two_nodes):
    project = two_nodes.project
    (project / "old.txt").write_text("old")
    (project / "config.txt").write_text("first")
    running = two_nodes.direct("count.py", "--detach").stdout.strip()
    (two_nodes.work(1, running) / "output.bin").write_text("precious")
    assert "Deploying" not in two_nodes.direct("echo.py").stderr
    (project / "config.txt").write_text("second")
    (project / "old.txt").unlink()
    assert "Deploying 1 file (6 B)" in two_nodes.direct("echo.py").stderr
    before, after = two_nodes.work(1, running), two_nodes.work(1, two_nodes.runs()[-1]["id"])
    assert [(before / name).read_text() for name in ("config.txt", "old.txt", "output.bin")] == [
        "first",
        "old",
        "precious",
    ]
    assert (after / "config.txt").read_text() == "second"
    assert not (after / "old.txt").exists()


def test_a_module_and_a_script_that_is_ignored(two_nodes):
    (two_nodes.project / "pkg").mkdir()
    (two_nodes.project / "echo.py").rename(two_nodes.project / "pkg/main.py")
    output = two_nodes.ec2ddp("train", "-m", "pkg.main", "--", "--log", "x").stdout
    assert [told["args"] for told in echoes(output)] == [["--log", "x"]] * 2
    (two_nodes.project / ".ec2ddpignore").write_text("pkg/\n")
    assert_refused(two_nodes.direct("pkg/main.py", check=False), 2, "would not be deployed")


def write_wheel(folder, version):
    path = folder / f"tiny-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny.py", f"VERSION = {version!r}")
        wheel.writestr(
            f"tiny-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n"
        )
        wheel.writestr(
            f"tiny-{version}.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        wheel.writestr(f"tiny-{version}.dist-info/RECORD", "")
    (folder / "requirements.txt").write_text(f"--no-index\n./{path.name}\n")


def test_requirements_install_once_beside_the_base_environment(laptop):
    laptop.up()
    script = (
        "import importlib.util, tiny; print('tiny', tiny.VERSION, bool(importlib.util.find_spec('torch')))"
    )
    (laptop.project / "use.py").write_text(script)
    for version, installs in (("1.0", True), ("1.0", False), ("2.0", True)):
        if installs:
            write_wheel(laptop.project, version)
        output = laptop.direct("use.py").stdout
        assert f"tiny {version} True" in output
        assert ("installing requirements.txt" in output) == installs
    assert "No module named 'tiny'" in laptop.direct("use.py", "--no-setup", check=False).stderr


def test_setup_runs_again_only_when_it_changes_or_has_failed(two_nodes):
    (two_nodes.project / "show.py").write_text("print('built', open('build/made.txt').read())")

    def train(text):
        (two_nodes.project / "setup.sh").write_text(
            f"mkdir build; printf {text} >build/made.txt; [ {text} != bad ]"
        )
        return two_nodes.direct("show.py", "--setup", "sh setup.sh", check=False)

    for text, setups in (("one", 2), ("one", 0), ("two", 2)):
        output = train(text).stdout
        assert (output.count("setup: sh setup.sh"), output.count(f"built {text}")) == (setups, 2)
    for _ in range(2):
        assert_refused(train("bad"), 1, "node", "setup `sh setup.sh` ended with status 1")


def test_a_wrong_environment_names_the_host(two_nodes):
    assert_refused(
        two_nodes.direct("echo.py", "--python", "/no/python", check=False), 1, "node0: the interpreter"
    )
    wrong = two_nodes.direct("echo.py", "--activate", "source /no/activate", check=False)
    assert_refused(wrong, 1, "node0: the activation command", "No such file")
    activated = two_nodes.direct("echo.py", "--activate", "export CHOSEN=yes; python() { false; }").stdout
    assert [told["env"]["CHOSEN"] for told in echoes(activated)] == ["yes", "yes"]


def test_pushed_data_appears_in_each_run_and_is_not_an_output(two_nodes, tmp_path):
    (tmp_path / "images/a").mkdir(parents=True)
    (tmp_path / "images/a/1.txt").write_text("cat")
    (tmp_path / "labels").write_text("dog")
    (tmp_path / "images/link.txt").symlink_to(tmp_path / "labels")
    (two_nodes.project / "data").mkdir()
    (two_nodes.project / "data/own.txt").write_text("own")
    two_nodes.ec2ddp("push", tmp_path / "images", "data/train")
    two_nodes.ec2ddp("push", tmp_path / "labels", "data/labels.csv")
    assert json.loads(two_nodes.ec2ddp("push", "data/own.txt", "--json").stdout) == {
        "destination": "data/own.txt"
    }
    assert "Pushing 0 B" in two_nodes.ec2ddp("push", tmp_path / "images", "data/train").stderr
    (tmp_path / "labels").unlink()
    names = ["train/a/1.txt", "train/link.txt", "labels.csv", "own.txt"]
    (two_nodes.project / "read.py").write_text(f"print(*(open('data/' + name).read() for name in {names}))")
    assert two_nodes.direct("read.py").stdout.count("cat dog dog own") == 2
    assert "Fetched 0 outputs" in two_nodes.ec2ddp("fetch").stderr


def test_a_push_that_does_not_fit_sends_nothing(two_nodes, tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(os.statvfs(tmp_path).f_bavail * os.statvfs(tmp_path).f_frsize + 10**10)
    assert_refused(two_nodes.ec2ddp("push", tmp_path / "huge", check=False), 1, "node0", "do not fit")
    assert not (two_nodes.root(0) / "data").exists()


@pytest.fixture
def web(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_nodes_pull_data_once_from_a_url_and_from_s3(two_nodes, tmp_path, web):
    (tmp_path / "set.txt").write_text("from the web")
    (tmp_path / "bin").mkdir()
    aws = tmp_path / "bin/aws"
    aws.write_text(
        '#!/bin/sh\ncase $2 in ls) echo "Total Size: 9";; sync) mkdir "$5"; printf "$4" >"$5/a";; esac\n'
    )
    aws.chmod(0o755)
    (two_nodes.project / "ec2ddp.yaml").write_text(f"data:\n  set.txt: {web}/set.txt\n  s3: s3://bucket/x/\n")
    (two_nodes.project / "read.py").write_text("print(open('set.txt').read(), open('s3/a').read())")
    env = {"PATH": f"{aws.parent}:{os.environ['PATH']}", "no_proxy": "*"}
    for downloads in (4, 0):
        output = two_nodes.direct("read.py", env=env).stdout
        assert (output.count("from the web s3://bucket/x/"), output.count("downloading")) == (2, downloads)
    missing = two_nodes.direct("read.py", "--data", f"b={web}/nope", env=env, check=False)
    assert_refused(missing, 1, "could not be downloaded", "404")


def test_fetch_brings_every_node_s_outputs_and_leaves_an_edited_copy(two_nodes):
    run_id = two_nodes.direct("count.py", "--detach").stdout.strip()
    content = os.urandom(600_000)
    (two_nodes.work(1, run_id) / "deep/er").mkdir(parents=True)
    (two_nodes.work(1, run_id) / "deep/er/it's\n学.bin").write_bytes(content)
    for node in (0, 1):
        (two_nodes.work(node, run_id) / "finish").touch()
    wait_until(lambda: two_nodes.runs()[0]["state"] == "succeeded")
    two_nodes.ec2ddp("fetch", "--to", "here")
    copy = two_nodes.project / "here" / run_id / "node1/deep/er/it's\n学.bin"
    assert copy.read_bytes() == content
    assert not (copy.parents[2] / "count.py").exists()
    copy.write_bytes(b"edited")
    assert "is your own, and stays" in two_nodes.ec2ddp("fetch", "--to", "here").stderr
    assert copy.read_bytes() == b"edited"
    copy.unlink()
    two_nodes.ec2ddp("fetch", "--to", "here")
    assert copy.read_bytes() == content


def test_a_second_fetch_adds_to_a_log_unless_the_copy_differs(two_nodes):
    run_id = two_nodes.direct("count.py", "--detach").stdout.strip()
    logs = [two_nodes.root(node) / "runs" / run_id / "log" for node in (0, 1)]
    wait_until(lambda: all("count 2" in log.read_text() for log in logs))
    folder = two_nodes.project / two_nodes.ec2ddp("fetch").stdout.strip()
    copies = [folder / "node0.log", folder / "node1.log"]
    (folder / "same file").hardlink_to(copies[0])
    copies[1].write_text(copies[1].read_text().replace("count 1", "count ?"))
    two_nodes.ec2ddp("stop")
    two_nodes.ec2ddp("fetch")
    assert [copy.read_bytes() for copy in copies] == [log.read_bytes() for log in logs]
    assert copies[0].samefile(folder / "same file")


def test_setup_sees_the_data_and_what_the_job_adds_to_it_is_fetched(two_nodes, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/base.txt").write_text("base")
    (tmp_path / "models").mkdir()
    (tmp_path / "models/linked").symlink_to(tmp_path / "real")
    two_nodes.ec2ddp("push", tmp_path / "models")
    (two_nodes.project / "cfg.txt").write_text("original")
    (two_nodes.project / "tune.py").write_text("open('models/tuned.txt', 'w').write(open('cfg.txt').read())")
    two_nodes.direct("tune.py", "--setup", "cat models/linked/base.txt >cfg.txt")
    node1 = two_nodes.project / two_nodes.ec2ddp("fetch").stdout.strip() / "node1"
    assert {path.name: path.read_text() for path in node1.rglob("*") if path.is_file()} == {
        "tuned.txt": "base"
    }
    (tmp_path / "real/circle").symlink_to(tmp_path / "models")
    assert_refused(two_nodes.ec2ddp("push", tmp_path / "models", check=False), 2, "in a circle")


def test_an_environment_file_is_built_by_the_node_s_conda(laptop, tmp_path):
    laptop.up()
    (laptop.project / "environment.yml").write_text("dependencies: [python]\n")
    (tmp_path / "bin").mkdir()
    script = f'[ "$2" = create -a -f "$6" ]; mkdir -p "$4/bin"; ln -s {sys.executable} "$4/bin/python"'
    (tmp_path / "bin/mamba").write_text(f"#!/bin/sh -e\n{script}\n")
    (tmp_path / "bin/mamba").chmod(0o755)
    [told] = echoes(laptop.direct("echo.py", env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}).stdout)
    assert told["python"] == told["env"]["CONDA_PREFIX"] + "/bin/python"
