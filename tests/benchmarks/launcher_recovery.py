"""The benchmarks of recovery: how soon a job runs again."""

import re
import statistics
import subprocess
import sys
import time

from tests.benchmarks import bare_up
from tests.benchmarks.timing import medians, row, timed
from tests.lab.ec2.clusters import status, up, work
from tests.lab.harness import wait_until
from tests.reading import copy_jobs

JOB = ["exact.py", "--launcher", "direct", "--checkpoint", "ckpt", "--", "shards"]


class Night:
    """node1 is the one to go, so node0's log tells the whole story."""

    def __init__(self, lab, *arguments, is_attached=False):
        lab.reset()
        lab.configure(boot_seconds=10, api_latency=0.1)
        lab.ec2ddp("account", "init", "--yes")
        self.lab = lab
        self.head = up(lab, "--nodes", 2, "--spot", *([] if is_attached else ["--unattended"]))["node0"]
        if is_attached:
            lab.start_ec2ddp("train", *JOB, *arguments, cwd=copy_jobs(lab.home), stdout=subprocess.DEVNULL)
            self.run_id = wait_until(lambda: status(lab)["runs"])[0]["id"]
        else:
            started = lab.ec2ddp("train", "--enqueue", *JOB, *arguments, cwd=copy_jobs(lab.home))
            self.run_id = started.stdout.strip()
        wait_until(lambda: self.times("starting from .* at"))

    def times(self, event):
        log = self.head.path(work(self.run_id)).with_name("log")
        return [float(at) for at in re.findall(rf"{event} (\S+)\n", log.read_text() if log.exists() else "")]

    def strike(self):
        """Returns the seconds from the loss until the job runs again."""
        time.sleep(5)
        starts, node = (
            len(self.times("starting from .* at")),
            self.lab.host(status(self.lab)["hosts"][2]["id"]),
        )
        time.sleep(2)
        began = time.time()
        node.vanish()
        wait_until(lambda: len(self.times("starting from .* at")) > starts, 200)
        return self.times("starting from .* at")[-1] - began


def recovery(lab, arguments):
    def bare():
        lab.reset()
        lab.configure(boot_seconds=10, api_latency=0.1)
        return timed(lambda: lab.run([sys.executable, bare_up.__file__, "--nodes", 1]))

    def after(is_attached):
        night = Night(lab, 10**6, "--pause", 1, is_attached=is_attached)
        return statistics.median(night.strike() for _ in range(3))

    launch = medians({"bare": bare}, 3)["bare"]
    reference = "a bare launch of one node"
    row("A node's loss, with a command attached", after(True), reference, launch, at_most=1.5)
    row("A node's loss, unattended", after(False), reference, launch, at_most=1.5)


def long_queue(lab, arguments):
    peaks = {}
    for size in (10, 1000):
        lab.reset()
        door = up(lab)["bastion"]
        job = ["gated.py", "--launcher", "direct", "--sweep", f"n={','.join(map(str, range(size)))}"]
        lab.ec2ddp("train", "--enqueue", *job, "--", "/never", cwd=copy_jobs(lab.home))
        time.sleep(20)
        status(lab)
        peaks[size] = door.run(
            "for p in $(pgrep -f '[s]upervisor.main'); do grep VmHWM /proc/$p/status; done"
        ).stdout
    many, few = (sum(map(int, re.findall(r"\d+", peaks[size]))) / 1000 for size in (1000, 10))
    row("The supervisor's memory with 1,000 queued runs", many, "10 runs", few, at_most=1.05, unit="MB")
