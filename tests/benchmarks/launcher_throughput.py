"""Training speed under ec2ddp and by hand, finely enough to see a difference of 1%.

A machine's speed drifts by far more than that between two runs. So both jobs are alive at once, and take
short turns, each frozen with all its helpers while the other has the processors. Timers run on meanwhile, and
thawing wakes every thread, so the method overstates what the helpers cost.
"""

import contextlib
import os
import signal
import statistics
import sys
import time
from pathlib import Path

from tests.benchmarks.timing import row, start_by_hand
from tests.lab.ec2.clusters import up
from tests.lab.harness import wait_until

LAUNCHES, TURNS, TURN_S, WARM_UP_STEPS = 8, 80, 0.25, 15
SCRIPT = """
import ctypes, itertools, os, sys, time, torch, torch.distributed as dist
# Whether malloc gives memory back at each step, and which rank has which core, would differ between launches.
for threshold in (-1, -3):
    ctypes.CDLL(None).mallopt(threshold, 1 << 25)
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])
dist.init_process_group("gloo")
torch.set_num_threads(1)
layers = [torch.nn.Linear(256, 256) for _ in range(4)]
model, batch = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers)), torch.randn(2048, 256)
counter = os.open(f"/tmp/steps-{sys.argv[1]}", os.O_WRONLY | os.O_CREAT)
weights, saved = torch.zeros(12_500_000), time.monotonic()
for step in itertools.count():
    if sys.argv[2:] and dist.get_rank() == 0 and time.monotonic() > saved + 30:
        torch.save(weights.add_(1), sys.argv[2])
        saved = time.monotonic()
    model(batch).sum().backward()
    print("step", step, flush=True)
    os.pwrite(counter, b"%9d" % step, 0)
"""


def descendants(pid):
    """Parents first, so that a frozen child wakes no parent."""
    found = []
    for listed in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in listed.read_text().split():
                found += [int(child), *descendants(child)]
    return found


def guards():
    def is_guard(pid):
        with contextlib.suppress(OSError):
            return b"\0/run/ec2ddp/guard.py\0" in Path(f"/proc/{pid}/cmdline").read_bytes()

    return list(filter(is_guard, descendants(os.getpid())))


class Contender:
    """A job that has warmed up and is frozen, with every process that starting it has made."""

    def __init__(self, node0, start, helpers=()):
        name, before = os.urandom(4).hex(), set(descendants(os.getpid()))
        self.counter, self.seconds = node0.path(f"/tmp/steps-{name}"), 0
        start(name)
        wait_until(lambda: self.counter.exists() and self.steps() >= WARM_UP_STEPS, 120)
        self.own = [pid for pid in descendants(os.getpid()) if pid not in before]
        self.pids = [*helpers, *self.own]
        self.send(signal.SIGSTOP, self.pids)
        self.first_step = self.steps()

    def steps(self):
        return int(self.counter.read_text() or 0)

    @staticmethod
    def send(number, pids):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def take_turn(self):
        # Or the ranks, once woken, would keep this process from its clock and its other signals.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        started = time.perf_counter()
        self.send(signal.SIGCONT, self.pids[::-1])
        time.sleep(TURN_S)
        self.send(signal.SIGSTOP, self.pids)
        self.seconds += time.perf_counter() - started
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))

    def end(self):
        """Returns the steps a second."""
        speed = (self.steps() - self.first_step) / self.seconds
        self.send(signal.SIGKILL, self.own)
        self.send(signal.SIGCONT, self.pids)
        return speed


def compare(title, contender, reference, **target):
    """Each launch has a speed of its own, from where its memory lies, so there are several."""
    speeds = []
    for launch in range(LAUNCHES):
        order = slice(None, None, -1 if launch % 2 else 1)
        pair = [start() for start in (contender, reference)[order]][order]
        for turn in range(TURNS):
            for job in pair[:: -1 if turn % 2 else 1]:
                job.take_turn()
        speeds.append([job.end() for job in pair])
        print(f"{title}: {speeds[-1][0] / speeds[-1][1]:.3f}", file=sys.stderr)
    error = statistics.stdev(ours / theirs for ours, theirs in speeds) / LAUNCHES**0.5
    ours, theirs = map(statistics.mean, zip(*speeds, strict=True))
    row(title, ours, "by hand", theirs, unit="", error=error, **target)


def throughput(lab, arguments, saving=False):
    """With `saving`, rank 0 saves 50 MB every 30 s, of which it is frozen for half."""
    checkpoint = ["last.pt"] if saving else []
    hosts = up(lab, "--nodes", 2)
    (lab.home / "throughput.py").write_text(SCRIPT)
    for node in ("node0", "node1"):
        hosts[node].write("/home/ubuntu/throughput.py", SCRIPT)
    ports = iter(range(20_000, 30_000))

    with open(lab.home.with_name("output"), "w") as output:

        def torchrun(name):
            start_by_hand(
                hosts,
                f"--master_port {next(ports)} throughput.py {name} {''.join(checkpoint)}",
                stdout=output,
            )

        def train(name):
            # With restarts, the runners put up with being frozen while the other job warms up.
            flags = ["--restarts", 1]
            lab.start_ec2ddp("train", "throughput.py", *flags, "--", name, *checkpoint, stdout=output)

        def by_hand():
            return Contender(hosts["node0"], torchrun)

        def under_ec2ddp():
            return Contender(hosts["node0"], train, guards())

        if saving:
            return compare("the same, saving 50 MB every 30 s", under_ec2ddp, by_hand, at_least=0.98)
        compare("Training steps a second", under_ec2ddp, by_hand, at_least=0.99)
        return compare("the same by hand, as a control", by_hand, by_hand)
