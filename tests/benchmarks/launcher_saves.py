"""The benchmarks of saves: restarting from one, sending one, and what they cost the job."""

import json
import re
import statistics
import subprocess
import sys
import time

from tests.benchmarks import launcher_throughput
from tests.benchmarks.launcher_large import PLAIN, peak_megabytes
from tests.benchmarks.timing import medians, row, timed, ubuntu_nodes
from tests.lab.ec2.clusters import status, up, work
from tests.lab.harness import wait_until

# Rank 0 writes what the file `order` asks for, as "FILES MEGABYTES", and fails at "0 0".
OBEDIENT = """
import os, sys, time
os.makedirs("ckpt", exist_ok=True)
print("started", flush=True)
while True:
    time.sleep(0.05)
    if os.path.exists("/tmp/order"):
        files, megabytes = map(int, open("/tmp/order").read().split())
        os.unlink("/tmp/order")
        for number in range(files):
            with open(f"ckpt/part-{number + 1}.bin", "wb") as file:
                file.writelines([os.urandom(10**6)] * megabytes)
        print("written", flush=True) if files else sys.exit(1)
"""

# Steps in turns with and without the probe's hooks, and prints the microseconds of each.
STEPPING = """
import statistics, time, torch
from torch.optim.optimizer import _global_optimizer_post_hooks as after, _global_optimizer_pre_hooks as before
optimizer, hooks = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1), [dict(before), dict(after)]
took = {True: [], False: []}
for is_hooked in [True, False] * 30:
    for place, own in zip((before, after), hooks):
        place.update(own) if is_hooked else place.clear()
    began = time.perf_counter()
    for _ in range(1000):
        optimizer.step()
    took[is_hooked].append((time.perf_counter() - began) * 1000)
print("took", *map(statistics.median, took.values()))
"""
# Prints for how many milliseconds its steps were held up after each checkpoint.
CROWDED = """
import ec2ddp_job, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
for checkpoint in range(7):
    held_s = 0
    for _ in range(200):
        time.sleep(0.02), dist.all_reduce(torch.zeros(1))
        began = time.perf_counter()
        ec2ddp_job.step()
        held_s += time.perf_counter() - began
    print("held", checkpoint, held_s * 1000)
    if not dist.get_rank():
        torch.save(torch.zeros(10**6), "last.pt")
dist.destroy_process_group()
"""
GROWING = """
import os, time
log = open("metrics.jsonl", "a", buffering=1)
log.write(os.urandom(10_000_000).hex())
for _ in range(10):
    time.sleep(5), log.write("{}\\n")
"""


class Job:
    def __init__(self, lab, nodes, *flags):
        self.hosts = up(lab, *ubuntu_nodes(lab, nodes), *flags, timeout=600)
        (lab.home / "obedient.py").write_text(OBEDIENT)
        job = ["obedient.py", *PLAIN, "--checkpoint", "ckpt", "--restarts", 100, "--detach"]
        self.run_id, self.head = lab.ec2ddp("train", *job).stdout.strip(), self.hosts["node0"]

    def read(self, name, host=None):
        return (host or self.head).path(work(self.run_id)).with_name(name).read_text()

    def order(self, text):
        self.head.run(f"echo {text} >/tmp/draft && mv /tmp/draft /tmp/order")

    def save(self, files, megabytes):
        """Returns the seconds from the end of the job's write to the commit."""
        saves, written = json.loads(self.read("state.json"))["saves"], self.read("log").count("written")
        self.order(f"{files} {megabytes}")
        wait_until(lambda: self.read("log").count("written") > written, 600)
        return timed(lambda: wait_until(lambda: json.loads(self.read("state.json"))["saves"] > saves, 900))

    def restart(self):
        nodes = [host for name, host in self.hosts.items() if name != "bastion"]
        starts = self.read("log").count("started")
        self.order("0 0")
        return timed(
            lambda: wait_until(lambda: all(self.read("log", n).count("started") > starts for n in nodes), 600)
        )


def restart(lab, arguments):
    took = {}
    for nodes in (2, 8):
        lab.reset()
        job = Job(lab, nodes)
        for host in job.hosts.values():
            host.shape(100)
        took |= medians({nodes: lambda job=job: job.save(1, 50) and job.restart()}, 3)
    row("Restart of 8 nodes from a 50 MB save, at 100 Mbit/s", took[8], "2 nodes", took[2], at_most=1.5)


def one_change(lab, arguments):
    job = Job(lab, 2)
    job.save(10, 20)
    before = job.head.bytes_sent()
    job.save(1, 20)
    sent = (job.head.bytes_sent() - before) / 1e6
    row("Sent for a save in which one file of ten changed", sent, "that file", 20, at_most=1.1, unit="MB")


def large_save(lab, arguments):
    job = Job(lab, 1)
    job.head.shape(1000)
    job.save(1, 1)
    ours = job.save(1, 5000)
    peak = max(map(peak_megabytes, subprocess.getoutput("pgrep -f 'ec2ddp[.]node[.]runner[.]main'").split()))
    time.sleep(5)
    copy = f"scp -q {work(job.run_id)}/ckpt/part-1.bin bastion:"
    plain = timed(lambda: job.head.run(copy, timeout=900))
    row("A 5 GB save until committed, at 1 Gbit/s", ours, "scp", plain, at_most=1.5)
    row("the runner's memory meanwhile", peak, "the limit", 150, at_most=1, unit="MB")


def saving_throughput(lab, arguments):
    launcher_throughput.throughput(lab, arguments, saving=True)


def probe(lab, arguments):
    up(lab)
    (lab.home / "stepping.py").write_text(STEPPING)
    output = lab.ec2ddp("train", "stepping.py", "--launcher", "direct").stdout
    hooked, plain = map(float, re.search(r"took (\S+) (\S+)", output).groups())
    row("The probe's cost for each step", hooked - plain, "the limit", 20, at_most=1, unit="µs")


def held_up(lab, arguments):
    up(lab, "--nodes", 2)
    (project := lab.home / "crowded").mkdir()
    (project / "crowded.py").write_text(CROWDED)
    for number in range(10_000):
        (folder := project / f"part-{number // 100}").mkdir(exist_ok=True)
        (folder / f"{number}.txt").write_text(str(number))
    output = lab.ec2ddp("train", "crowded.py", "--launcher", "direct", cwd=project, timeout=300).stdout
    held = [float(ms) for number, ms in re.findall(r"rank0\] held (\d) (\S+)", output) if int(number)]
    print("held", held, file=sys.stderr)
    assert status(lab)["runs"][0]["saves"] == 7
    row(
        "Training held up for a save, among 10,000 files",
        statistics.median(held),
        "the limit",
        100,
        1,
        unit="ms",
    )


def growing_log(lab, arguments):
    node = up(lab, "--spot")["node0"]
    (lab.home / "growing.py").write_text(GROWING)
    before = node.bytes_sent()
    lab.ec2ddp("train", "growing.py", "--launcher", "direct", "--mirror-every", "2s")
    sent = (node.bytes_sent() - before) / 1e6
    row("Sent for a 20 MB log that grows by a line ten times", sent, "the limit", 25, at_most=1, unit="MB")
