"""Seeded scripts, each struck by a seeded fault on two local nodes.

    .venv/bin/python -m tests.local.any_script FIRST_SEED SEEDS [AT_ONCE]

The next attempt must find, on every node, what one shared disk held at some step. That must be no older
than the last save that `status` had reported, nor than any checkpoint that was finished 5 s before the fault.
"""

import collections
import contextlib
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.jobs.varied import Script
from tests.lab.harness import wait_until
from tests.local.conftest import Laptop

FAULTS = ("a rank is killed", "a runner is killed", "a node is lost", "it is stopped")
SAFE_AFTER_S = 5


def processes(root, word):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_there = bytes(root) in (folder / "environ").read_bytes() + (folder / "cmdline").read_bytes()
            found += [int(folder.name)] if is_there and word in (folder / "cmdline").read_bytes() else []
    return found


def kill(pids):
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def strike(laptop, seed):
    """Returns the fault, and whether no step had followed the last checkpoint."""
    rng, with_torch = random.Random(f"fault {seed}"), seed % 4 == 0
    script, evaluating = Script(seed, 2, with_torch), laptop.state_dir.parent / "evaluating"
    for path in laptop.project.iterdir():
        path.unlink() if path.name != "varied.py" and path.is_file() else None
    laptop.up(nodes=2)
    flags = ["--checkpoint", script.folder] * script.has_flag + ["--env", f"EVALUATE_WHILE={evaluating}"]
    run_id = laptop.direct(
        "varied.py", *flags, "-d", "--", seed, 10**6, *["torch"] * with_torch
    ).stdout.strip()
    logs = [laptop.root(node) / "runs" / run_id / "log" for node in (0, 1)]

    def times(word):
        return [
            (int(step), float(at)) for step, at in re.findall(rf"{word} (\d+) (\S+)\n", logs[0].read_text())
        ]

    fault, node, evaluates = rng.choice(FAULTS), rng.randrange(2), rng.random() < 0.3
    wait_until(lambda: times("BEGUN"), 120)
    time.sleep(rng.uniform(0, 8))
    if evaluates:
        evaluating.touch()
        wait_until(
            lambda: (
                times("SAVED") and time.time() > max(times("SAVED")[-1][1] + 5.1, times("BEGUN")[-1][1] + 7)
            ),
            60,
        )
    [run] = laptop.runs()
    saved, begun, struck = times("SAVED"), times("BEGUN"), time.time()
    floor = max([0, *(step for step, at in saved if at < struck - SAFE_AFTER_S)])
    floor = max([floor, *(step for step, at in begun if at <= (run["saved_at"] or 0))])
    if fault == "it is stopped":
        laptop.ec2ddp("stop")
    else:
        word = {"a rank is killed": b"varied.py", "a runner is killed": b"runner.main"}.get(fault, b"")
        kill(processes(laptop.root(node), word))
    wait_until(lambda: not any(processes(laptop.root(one), b"runner.main") for one in (0, 1)), 60)
    before = logs[0].read_text() + logs[1].read_text()
    if fault == "a node is lost":
        shutil.rmtree(laptop.root(node))
    output = laptop.ec2ddp("resume", "--", seed, 0, *["torch"] * with_torch).stdout
    found = re.findall(r"FOUND (\d+) (\w+)", output)
    story = f"seed {seed}: {fault} on node{node}, floor {floor}, {vars(script)}\n{before[-1500:]}\n{output}"
    assert len(found) == 2 and len(set(found)) == 1 and found[0][1] == "right", story
    assert int(found[0][0]) >= floor, story
    return fault, evaluates


def in_new_folder(seed):
    with tempfile.TemporaryDirectory() as folder:
        laptop = Laptop(Path(folder, "home"))
        try:
            return strike(laptop, seed)
        except AssertionError as error:
            print(f"FAILED {error}", flush=True)
            return "FAILED", seed
        finally:
            laptop.ec2ddp("down", "--yes", check=False)


if __name__ == "__main__":
    first, seeds, at_once = map(int, [*sys.argv[1:], 4][:3])
    with ThreadPoolExecutor(at_once) as pool:
        results = collections.Counter(pool.map(in_new_folder, range(first, first + seeds)))
    print(*(f"{number} {result}" for result, number in sorted(results.items())), sep="\n")
    sys.exit(any(fault == "FAILED" for fault, _ in results))
