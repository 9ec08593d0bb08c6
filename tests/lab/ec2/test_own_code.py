"""Users' own scripts on one cluster of two nodes: every launcher, a dropped connection, and doctor."""

import json
import os
import re

import pytest
import torch

from tests.lab.ec2.clusters import status, up, work
from tests.lab.harness import wait_until
from tests.reading import (
    AWKWARD,
    assert_counted_once,
    assert_refused,
    copy_jobs,
    echoes,
    random_words,
    read_until,
)


@pytest.fixture(scope="module")
def hosts(module_lab):
    hosts = up(module_lab, "--nodes", 2)
    copy_jobs(module_lab.home)
    for host in hosts.values():
        # A chatty login, a decoy python, and a host name that resolves to loopback, as many images have.
        host.run(
            "sed -i '1i echo Welcome; export PATH=~/decoy:$PATH' .bashrc"
            "; mkdir decoy; ln -s /bin/false decoy/python"
        )
        host.run('echo "127.0.1.1 $(hostname)" >>/etc/hosts', "root")
    return hosts


@pytest.mark.parametrize("launcher", ["torchrun", "launch", "mpirun", "direct", "spawn"])
def test_each_launcher_all_reduces_and_delivers_text_exactly(module_lab, hosts, launcher):
    words = [*AWKWARD, *random_words(launcher, 30)]
    flags = ["--launcher", launcher, "--nproc-per-node", 2, "--env", "ALL_REDUCE=1", "--env", f"TEXT={words}"]
    told = echoes(module_lab.ec2ddp("train", "echo.py", *flags, "--nccl-debug", "--", *words).stdout)
    assert [(t["env"]["RANK"], t["env"]["LOCAL_RANK"], t["sum"]) for t in told] == [
        (str(rank), str(rank % 2), 10) for rank in range(4)
    ]
    for rank, one in enumerate(told):
        assert one["args"] == ([f"--local-rank={rank % 2}"] if launcher == "launch" else []) + words
        assert (one["env"]["TEXT"], one["python"]) == (str(words), "/opt/pytorch/bin/python")
        assert (one["env"]["NCCL_SOCKET_IFNAME"], one["env"]["NCCL_DEBUG_SUBSYS"]) == (
            f"={hosts['node0'].interface}",
            "ALL",
        )


def weights(lab):
    folder = lab.home / lab.ec2ddp("fetch").stdout.strip()
    return torch.load(folder / "node0/snapshot.pt")["model"]


@pytest.mark.soak
def test_ranks_as_flags_and_a_restart_after_a_kill_end_with_the_same_weights(module_lab, hosts):
    train = ["train", "multinode", "--fresh"]
    module_lab.ec2ddp(*train, "--launcher", "spawn", "--rank-args", "per-node", "--", 30, 1)
    uninterrupted = weights(module_lab)
    process = module_lab.start_ec2ddp(
        *train, "--launcher", "direct", "--rank-args", "per-process", "--restarts", 1, "--", 30, 1
    )
    read_until(process, "epoch 3/30")
    process.kill()
    hosts["node1"].run("pkill -KILL -f '[m]ultinode.py'")
    output = module_lab.ec2ddp("logs", "--follow").stdout
    assert "rank 1 on node1 was killed by SIGKILL" in output and "Resuming" in output
    torch.testing.assert_close(weights(module_lab), uninterrupted, rtol=0, atol=0)


def test_a_dropped_connection_loses_and_repeats_no_line(module_lab, hosts):
    process = module_lab.start_ec2ddp("train", "count.py", "--launcher", "direct")
    seen = read_until(process, "count 5")
    module_lab.cut_laptop()
    while "Connection lost" not in (line := process.stderr.readline()):
        assert line
    module_lab.restore_laptop()
    run_id = status(module_lab)["runs"][-1]["id"]
    for node in ("node0", "node1"):
        hosts[node].write(f"{work(run_id)}/finish", "")
    assert_counted_once(seen + process.stdout.read(), ["node0", "node1"])
    assert process.wait(60) == 0


def test_one_failing_rank_ends_the_rest_without_the_laptop_and_gives_its_status(module_lab, hosts):
    (module_lab.home / "fail.py").write_text(
        "import os, sys, time\n"
        "if os.environ['RANK'] == '1': print('the marker'); sys.exit(7)\ntime.sleep(600)"
    )
    run_id = module_lab.ec2ddp("train", "fail.py", "--detach").stdout.strip()
    wait_until(lambda: "failed" in hosts["node0"].path(work(run_id)).with_name("state.json").read_text(), 90)
    assert hosts["node0"].run("pgrep -f '[f]ail.py'", check=False).returncode == 1
    assert_refused(
        module_lab.ec2ddp("logs", "-f", check=False),
        7,
        "rank 1 on node1 exited with status 7",
        "| the marker",
    )


def test_code_crosses_the_uplink_once(module_lab, hosts):
    (module_lab.home / "blob.bin").write_bytes(os.urandom(10_000_000))
    (module_lab.home / "size.py").write_text("import os; print('size', os.path.getsize('blob.bin'))")
    before = module_lab.laptop_bytes_sent()
    assert module_lab.ec2ddp("train", "size.py", "--launcher", "direct").stdout.count("size 10000000") == 2
    assert 10_000_000 < module_lab.laptop_bytes_sent() - before < 11_000_000
    (module_lab.home / "blob.bin").unlink()


def test_setup_waits_for_the_package_manager(module_lab, hosts):
    hold = "import fcntl, time; f = open('/var/lib/dpkg/lock-frontend', 'w')"
    hold += "; fcntl.lockf(f, fcntl.LOCK_EX); print(flush=True); time.sleep(90)"
    holder = hosts["node1"].popen(f'exec python3 -c "{hold}"', "root")
    holder.stdout.readline()
    process = module_lab.start_ec2ddp("train", "echo.py", "--launcher", "direct", "--setup", "true")
    assert "[node1] ec2ddp: setup:" not in read_until(process, "[node1] ec2ddp: waiting for the first boot")
    holder.kill()
    assert "[node1] ec2ddp: setup: true" in process.stdout.read() and process.wait(60) == 0


NVIDIA_SMI = """#!/bin/sh
case $1 in
  --query-gpu=name*) printf 'Tesla T4, 90, 1024, 15360\\nTesla T4, 70, 1024, 15360\\n';;
  --query-compute-apps*) echo '4242, 9000, python';;
  topo) echo 'GPU0 X NV1';;
  nvlink) echo 'Link 0: 25 GB/s';;
esac
"""
# Stands for a clock that is 90 s ahead, since the lab's hosts share one.
FAST_CLOCK = """#!/bin/sh
ahead='import time; real = time.time; time.time = lambda: real() + 90'
exec /usr/bin/python3 "$1" "$2" "$3" "$ahead; $4" "$5" "$6"
"""


def test_doctor_names_each_planted_fault(module_lab, hosts):
    def doctor():
        report = json.loads(module_lab.ec2ddp("doctor", "--json", check=False).stdout)
        return report, {check["name"]: f"{check['status']}: {check['detail']}" for check in report["checks"]}

    report, checks = doctor()
    assert report["ok"] and re.fullmatch(
        r"ok: 2 ranks on gloo, [\d.]+ Gbit/s bus bandwidth", checks["all-reduce"]
    )
    assert "node1: its name" in checks["host name"] and "loopback" in checks["host name"]
    node = hosts["node1"]
    node.write("/home/ubuntu/decoy/nvidia-smi", NVIDIA_SMI, 0o755)
    node.write("/home/ubuntu/decoy/python3", FAST_CLOCK, 0o755)
    node.write(
        "/home/ubuntu/old/torch/__init__.py",
        "class cuda:\n is_available = lambda: 1\n class nccl: version = lambda: '2.14'",
    )
    node.write("/home/ubuntu/old/torch/version.py", "__version__ = '1.13.1'\n")
    node.run("sed -i '1i export PYTHONPATH=~/old' .bashrc")
    node.run("mount -t tmpfs -o size=100m,mode=777 small /home/ubuntu/ec2ddp", "root")
    rules = "tcp dport 29500 reject; icmp type echo-request reject"
    node.nft(f"table ip f {{ chain c {{ type filter hook input priority 0; {rules}; }}; }}")
    report, checks = doctor()
    assert not report["ok"]
    for name, phrase in {
        "torch": "1.13.1 on node1",
        "nccl": "2.14 on node1",
        "gpus": "failed: 0 GPUs on node0; 2 GPUs on node1",
        "gpu processes": "node1: pid 4242",
        "disk": "warning: node1 has",
        "clock": "s ahead of",
        "ping": "node0 cannot reach node1",
        "rendezvous port": "node0 cannot reach node1",
        "all-reduce": "skipped",
    }.items():
        assert phrase in checks[name]
    assert report["topology"] == {"node1": "GPU0 X NV1\nLink 0: 25 GB/s\n"}
    assert all(check["fix"] for check in report["checks"] if check["status"] in ("warning", "failed"))
    watching = module_lab.start_ec2ddp("status", "--watch")
    frame = read_until(watching, "2 x 80%")
    watching.kill()
    assert "2.0/30 GiB" in frame and "\x1b" not in frame
