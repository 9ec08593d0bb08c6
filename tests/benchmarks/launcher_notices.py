"""The benchmarks of spot notices, and of saves and environments at real size."""

import contextlib
import hashlib
import itertools
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from unittest import mock

from ec2ddp.core.files.listing import list_files
from ec2ddp.core.run.roster import StoreAt
from ec2ddp.core.store.bucket import Bucket
from tests.benchmarks import bare_up
from tests.benchmarks.timing import medians, row, timed
from tests.lab.ec2.clusters import launches, status, up, work
from tests.lab.harness import scale, wait_until, web
from tests.lab.harness.aws.catalog import TYPES
from tests.local.conftest import Laptop
from tests.reading import copy_jobs

ASKED = ["asked.py", "--launcher", "direct"]
ROOT = "/home/ubuntu/ec2ddp"


def queued(lab, *arguments, flags=()):
    """An unattended spot cluster's hosts, and a function that starts a job and returns its log's reader."""
    lab.ec2ddp("account", "init", "--yes")
    hosts = up(lab, "--nodes", 2, "--spot", "--unattended", *flags)

    def start():
        run_id = lab.ec2ddp("train", "-d", *ASKED, "--", *arguments, cwd=copy_jobs(lab.home)).stdout.strip()

        def log():
            return hosts["node0"].run(f"sleep 0.5; cat {ROOT}/runs/{run_id}/log", check=False).stdout

        wait_until(lambda: "step 3 " in log())
        return log

    return hosts, start


def step_times(log, steps):
    """When each step was taken, once the job has ended with the result of an undisturbed run."""
    wait_until(lambda: "] digest" in log(), 600)
    digest, text = b"", log()
    for step in range(1, steps + 1):
        digest = hashlib.sha256(digest + f"0 {step}".encode()).digest()
    assert f"digest {digest.hex()}" in text, "the result is not that of an undisturbed run"
    assert text.count("starting from") > 1, "the job was never disturbed"
    print(*re.findall(r"ec2ddp:.*", text), sep="\n", file=sys.stderr)
    return [float(at) for at in re.findall(r"\] step \d+ (\S+)", text)]


def large_notice(lab, arguments):
    """Two p4d nodes with the default disks and bastion, and 1 GB for a checkpoint of 100."""
    lab.configure(boot_seconds=60)
    lab.give_nvme()
    for quota in ("L-7212CCBC", "L-417A185B"):
        lab.set_quota(quota, 400)
    hosts, start = queued(lab, 40, 2, 500_000_000, flags=("--instance-type", "p4d.24xlarge"))
    with contextlib.ExitStack() as stack:
        for name, host in hosts.items():
            request = launches(lab)[name == "bastion"].params
            disk, kind = request["BlockDeviceMappings"][0]["Ebs"], TYPES[request["InstanceType"]]
            most_mibps = kind["EbsInfo"]["EbsOptimizedInfo"]["BaselineThroughputInMBps"] * 1e6 / 2**20
            mibps, folder = (
                min(disk.get("Throughput", 125), most_mibps),
                "saves" if name == "bastion" else "runs",
            )
            print(
                name, request["InstanceType"], disk["VolumeSize"], "GB", int(mibps), "MiB/s", file=sys.stderr
            )
            scale.limit_link(host, kind["NetworkInfo"]["NetworkCards"][0]["BaselineBandwidthInGbps"])
            stack.enter_context(scale.ordered_disk(host, f"{ROOT}/{folder}", disk["VolumeSize"], int(mibps)))
        log, began = start(), time.monotonic()
        hosts["node1"].spot_notice()
        wait_until(lambda: "nodes that stay hold" in log() or time.monotonic() > began + 120, 130)
        print(f"The save was safe {time.monotonic() - began:.0f} s after the notice", file=sys.stderr)
        time.sleep(max(0, began + 120 - time.monotonic()))
        with contextlib.suppress(AssertionError):  # The supervisor may have ended it by now.
            hosts["node1"].vanish()
        times = step_times(log, 40)
    print(
        f"Training stood still for {max(b - a for a, b in itertools.pairwise(times)):.0f} s", file=sys.stderr
    )
    print(f"| Steps lost, 100 GB | {len(times) - 40} | | | none | {'**missed**' if times[40:] else 'met'} |")


def small_notice(lab, arguments):
    lab.configure(boot_seconds=60, api_latency=0.1)
    launch = timed(lambda: lab.run([sys.executable, bare_up.__file__, "--nodes", 1], timeout=300))
    lab.reset()
    lab.configure(boot_seconds=60, api_latency=0.1)
    hosts, start = queued(lab, 180, 0.5)
    log = start()
    hosts["node1"].spot_notice()
    times = step_times(log, 180)
    row(
        "Training time lost to a notice",
        times[-1] - times[0] - 179 * 0.5,
        "a bare launch of one node",
        launch,
        at_most=0.25,
    )


def goodput(lab, arguments):
    """The job's steps are sleeps, so the time that it takes undisturbed is known."""
    lab.configure(boot_seconds=10, api_latency=0.1)
    log, began = queued(lab, 2400, 0.5)[1](), time.time()
    for number in range(4):
        time.sleep(max(0, began + (number + 0.5) * 300 - time.time()))
        lab.host(status(lab)["hosts"][2]["id"]).spot_notice()
    times = step_times(log, 2400)
    row(
        "A 20-minute job, undisturbed", 2399 * 0.5, "with 4 spot notices", times[-1] - times[0], at_least=0.97
    )


def paced_bucket(lab, arguments):
    """A save's blobs, each a hundredth of 8 MiB, to a stand-in for S3 that paces each connection."""
    objects, size, disk_mbps = {}, (8 << 20) // scale.SCALE, 1680 * 2**20 / 1e6 / scale.SCALE

    def respond(method, path, headers, body):
        content = objects.setdefault(path, body)
        time.sleep(0.1 + len(content) / (85e6 / scale.SCALE))
        return 200, {"ETag": '"1"'}, content if method == "GET" else b""

    web.serve(listener := socket.create_server(("127.0.0.1", 0), backlog=256), respond)
    keys = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark"}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, keys):
        for number in range(3000):
            Path(folder, f"{number:064}").write_bytes(os.urandom(size))
        bucket = Bucket(
            StoreAt(None, "s3://paced", "us-east-1", f"http://127.0.0.1:{listener.getsockname()[1]}")
        )
        listing = list_files(folder)
        for what, move in (
            ("A save into", lambda: bucket.put("b", listing, folder)),
            ("A restore from", lambda: bucket.get("b", listing, f"{folder}/back")),
        ):
            row(
                f"{what} S3",
                3000 * size / 1e6 / timed(move),
                "a p4d's disk",
                disk_mbps,
                at_least=0.8,
                unit="MB/s",
            )
    web.stop(listener)


@contextlib.contextmanager
def local_nodes():
    with tempfile.TemporaryDirectory() as folder:
        (laptop := Laptop(Path(folder, "laptop"))).up(2)
        try:
            yield laptop
        finally:
            laptop.ec2ddp("down", "--yes")


LARGE = """
import os, time, ec2ddp_job
ec2ddp_job.step()
if os.environ["RANK"] == "1":
    os.rename(os.environ["FILE"], "state.bin")
    print("written", time.time())
while True:
    time.sleep(0.1)
    ec2ddp_job.step()
"""


def to_peer(lab, arguments):
    with local_nodes() as laptop:
        source, block = laptop.project.with_name("large"), random.randbytes(10**8)
        with source.open("wb") as file:
            for number in range(50):
                file.write(block[number:] + block[:number])
        by_hand = timed(
            lambda: subprocess.run(
                ["sh", "-c", 'cp "$0" "$0.2" & sha256sum "$0" >&2; wait', source], check=True
            )
        )
        source.with_suffix(".2").unlink()
        (laptop.project / "large.py").write_text(LARGE)
        run_id = laptop.direct(
            "large.py", "-d", "--checkpoint", "state.bin", "--env", f"FILE={source}"
        ).stdout.strip()
        state = laptop.root(0) / f"runs/{run_id}/state.json"
        wait_until(lambda: json.loads(state.read_text()).get("saves"), 600)
        took = time.time() - float(laptop.ec2ddp("logs").stdout.partition("written")[2].split()[0])
        peaks = subprocess.getoutput(
            f"for p in $(pgrep -f '[r]unner.main.*{run_id}'); do grep VmHWM /proc/$p/status; done"
        )
        row("A 5 GB save to a peer", took, "`cp` and `sha256sum` side by side", by_hand, at_most=1.3)
        row(
            "A runner's memory meanwhile",
            max(map(int, re.findall(r"\d+", peaks))) / 1000,
            "the limit",
            700,
            at_most=1,
            unit="MB",
        )


KEEPER = """
import glob, os, sys, time, torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
if found := sorted(glob.glob("step-*")):
    torch.load(f"{found[-1]}/w.pt")
    print("running at", time.time())
    time.sleep(600)
for step in range(10, 10 + int(sys.argv[1])):
    optimizer.step()
    if os.environ["RANK"] == "0":
        os.mkdir(f"step-{step}")
        torch.save(torch.rand(12_500_000), f"step-{step}/w.pt")
    time.sleep(1)
optimizer.step()
time.sleep(4)
sys.exit(1)
"""


def kept_checkpoints(lab, arguments):
    """node1 has none of node0's checkpoints of 50 MB, which cross a link of 200 Mbit/s."""
    took = {}
    for kept in (1, 10):
        lab.reset()
        hosts = up(lab, "--nodes", 2)
        (lab.home / "keeper.py").write_text(KEEPER)
        lab.ec2ddp("train", "keeper.py", "--launcher", "direct", "--", kept, check=False)
        hosts["node0"].shape(200)
        began, run_id = time.time(), lab.ec2ddp("resume", "-d").stdout.strip()
        log = hosts["node1"].path(work(run_id)).with_name("log")
        started = wait_until(lambda log=log: re.search(r"running at (\S+)\n", log.read_text()), 300)
        took[kept] = float(started[1]) - began
    row("A restart with ten kept checkpoints", took[10], "with one", took[1], at_most=1.3)


def copied_environment(lab, arguments):
    """A wheel of 1 GB in 2,000 files lies on node0 alone, so node1 could install nothing."""
    hosts, wheel = up(lab, "--nodes", 2), "/home/ubuntu/large-1-py3-none-any.whl"
    with zipfile.ZipFile(hosts["node0"].path(wheel), "w") as archive:
        for number in range(2000):
            archive.writestr(f"large/{number}.bin", os.urandom(500_000))
        archive.writestr("large-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: large\nVersion: 1\n")
        archive.writestr(
            "large-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("large-1.dist-info/RECORD", "")
    (lab.home / "requirements.txt").write_text(f"--no-index\n{wheel}\n")
    job = ["train", "--command", "python -c 'import large'", "--requirements", "requirements.txt"]
    lab.ec2ddp(*job, timeout=600)

    def anew():
        hosts["node1"].run(f"rm -rf {ROOT}/envs {ROOT}/trees/env* && find {ROOT}/pool -size +1M -delete")
        return timed(lambda: lab.ec2ddp(*job)) - timed(lambda: lab.ec2ddp(*job))

    copy = f"tar -C {ROOT} -cf - envs | ssh node1 'rm -rf copy && mkdir copy && tar -C copy -xf -'"
    took = medians({"ours": anew, "copy": lambda: timed(lambda: hosts["node0"].run(copy, timeout=300))}, 3)
    row("A replacement's set-up, with 1 GB", took["ours"], "tar through SSH", took["copy"], at_most=1.5)
