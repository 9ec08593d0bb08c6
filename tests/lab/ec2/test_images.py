"""`--image`, with a real Docker on each node and a real registry."""

import base64
import json
import re
import subprocess

import pytest

from tests.lab.ec2.clusters import status, up, work
from tests.lab.harness import wait_until
from tests.reading import assert_refused, copy_jobs, read_until

PASSWORD, TOKEN = "registry-passw0rd", "s3cr3t-value"
INSIDE = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), open("saved", "w").write("x"), sys.exit()))
open(os.path.expanduser("~/cache"), "w")
given = os.environ["OF_IMAGE"], len(os.environ["TOKEN"])
print("in", open("/version").read(), *given, os.path.exists("saved"))
time.sleep(600)
"""
ELSEWHERE = """
import ec2ddp_job, os, sys, time
from safetensors.numpy import save_file
if os.path.exists("/tmp/out/model"):
    sys.exit(print("found", open("/tmp/out/model").read()))
os.makedirs("/tmp/out"), ec2ddp_job.step()
if os.environ["RANK"] == "0":
    save_file("weights", "/tmp/out/model")
while '"saves":1' not in open(os.environ["EC2DDP_RUN_FOLDER"] + "/state.json").read():
    ec2ddp_job.step(), time.sleep(0.05)
sys.exit(3)
"""


def containers(host):
    return host.run("docker ps --all --quiet").stdout.split()


@pytest.mark.soak
def test_a_private_image_runs_on_every_node_and_leaves_nothing(lab):
    lab.configure(docker=True)
    registry = lab.registry(login=("ana", PASSWORD))
    image = registry.push("own/train:latest", {"/version": "one"}, {"OF_IMAGE": "kept"}, ["false"])
    nodes = list(up(lab, "--nodes", 2, "--no-bastion").values())
    (copy_jobs(lab.home) / "inside.py").write_text(INSIDE)
    lab.env["TOKEN"] = TOKEN
    job = [
        "inside.py",
        "--launcher",
        "direct",
        "--image",
        image,
        "--secret",
        "TOKEN",
        "--checkpoint",
        "saved",
    ]
    assert_refused(lab.ec2ddp("train", *job, check=False), 1, "cannot be pulled", "docker login")

    (lab.home / ".docker").mkdir()
    (lab.home / ".ec2ddpignore").write_text(".docker")
    login = {"auth": base64.b64encode(f"ana:{PASSWORD}".encode()).decode()}
    (lab.home / ".docker/config.json").write_text(json.dumps({"auths": {registry.address: login}}))
    misspelt = lab.ec2ddp("train", "inside.py", "--image", f"{image}t", "--enqueue", check=False)
    assert_refused(misspelt, 2, "finds no")
    train = lab.start_ec2ddp("train", *job)
    for _ in nodes:
        read_until(train, "in one kept 12 False")
    assert lab.ec2ddp("stacks").stdout.startswith("ranks 0, 1 on node0, node1:\n    inside.py:7")
    for node in nodes:
        assert TOKEN not in node.run(f"docker inspect {' '.join(containers(node))}").stdout
        search = f"grep -rlsa -Dskip --exclude-dir={{vfs,overlay2}} -e {TOKEN} -e {PASSWORD}"
        search += " /home /root /run /var/log /var/lib/docker"
        assert not node.run(search, "root", check=False).stdout
    lab.ec2ddp("stop")
    run = status(lab)["runs"][-1]
    assert run["saves"] == 1 and re.fullmatch(r".*/own/train@sha256:\w{64}", run["image"])
    assert nodes[0].run(f"stat -c %U {work(run['id'])}/saved").stdout == "ubuntu\n"
    assert not any(map(containers, nodes))

    registry.push("own/train:latest", {"/version": "two"}, {"OF_IMAGE": "kept"})
    resumed = lab.start_ec2ddp("resume")
    for _ in nodes:
        read_until(resumed, "in one kept 12 True")
    nodes[1].run("pkill -KILL -f '[r]unner.main'")
    wait_until(lambda: not any(map(containers, nodes)))
    assert all(node.run("pgrep -f '^python3 inside.py'", check=False).returncode for node in nodes)
    assert "two" in lab.ec2ddp("train", "--command", "cat /version", "--image", image).stdout

    # A stand-in for safetensors has the probe follow a checkpoint into the container's own /tmp.
    (lab.home / "safetensors").mkdir()
    (lab.home / "safetensors/numpy.py").write_text(
        "def save_file(text, filename): open(filename, 'w').write(text)"
    )
    (lab.home / "elsewhere.py").write_text(ELSEWHERE)
    job = ["elsewhere.py", "--launcher", "direct", "--image", image]
    assert lab.ec2ddp("train", *job, check=False).returncode == 3
    assert lab.ec2ddp("resume").stdout.count("found weights") == 2
    assert not nodes[0].path("/tmp/out").exists()


@pytest.mark.soak
def test_an_image_s_python_may_lie_under_root_and_its_container_can_be_entered(lab):
    lab.configure(docker=True)
    python = '#!/bin/sh\nOF_ROOT=yes exec /usr/bin/python3 "$@"\n'
    variables = {"PATH": "/root/env/bin:/usr/bin:/bin"}
    image = lab.registry().push("own/train:v1", {"/root/": "", "/root/env/bin/python3": python}, variables)
    node = up(lab, "--no-bastion")["node0"]
    script = "import os\nopen('/tmp/inside', 'w').write(os.environ['OF_ROOT'])\nbreakpoint()\nos.sep\n"
    (lab.home / "job.py").write_text(script)
    flags = ("--launcher", "direct", "--image", image, "--secret", "TOKEN", "--debug", "--label", "a")
    train = lab.start_ec2ddp("train", "job.py", *flags, env={"TOKEN": TOKEN}, stdin=subprocess.PIPE)
    read_until(train, "-> os.sep")
    assert (
        lab.ec2ddp("exec", "--run", "a", "--", "cat /tmp/inside; echo $TOKEN").stdout
        == f"[node0] yes{TOKEN}\n"
    )
    train.communicate("c\n", timeout=120)
    assert train.returncode == 0
    ended = lab.ec2ddp(
        "ssh", "--run", "a", "--", "python3", "-c", "import os; print(os.listdir(), os.environ['OF_ROOT'])"
    )
    assert "job.py" in ended.stdout and ended.stdout.endswith(" yes\n")
    wait_until(lambda: not containers(node), what="the containers to go")
