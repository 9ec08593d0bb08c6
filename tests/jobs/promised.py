"""What the conformance suite runs on every back end. It does as its first argument says."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import ec2ddp_job

action, rank = sys.argv[1], int(os.environ["RANK"])


def wait_here():
    time.sleep(600)


if action == "tell":
    token = os.environ["TOKEN"]
    print("ECHO", json.dumps({"args": sys.argv[2:], "env": {"RANK": rank, "ODD": os.environ["ODD"]}}))
    print("reversed", token[::-1], "plain", token, "in ps", token in subprocess.getoutput("ps -eww -o args"))
    print("sync from", importlib.util.find_spec("ec2ddp_sync").origin)
    print("data", Path("words/a.txt").read_text())
    ec2ddp_job.step()
    if rank == 0:
        Path("out").mkdir()
        Path("out/model.txt").write_text("weights")
        Path("state.json").write_text("1")
        Path("metrics.jsonl").write_text('{"step": 1, "loss": 0.5}\n')
elif action == "fail":
    if rank == 1:
        time.sleep(0.3)
        sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(7))
        raise ValueError("bad batch")
    wait_here()
elif action == "hang":
    wait_here()
elif action == "count":
    # Each rank has a file, and saves it on SIGTERM. Given a second argument, it ends at once.
    path = Path(f"ckpt/shard{rank}.json")
    path.parent.mkdir(exist_ok=True)
    count = json.loads(path.read_text()) if path.exists() else 0

    def save(*_):
        time.sleep(0.5)
        path.write_text(json.dumps(count + 1))
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    subprocess.run("env -i setsid sh -c 'sleep 600; : promised.py' >/dev/null 2>&1 &", shell=True)
    print("starting from", count)
    sys.argv[2:] or wait_here()
elif action == "own":
    path = Path("ckpt/optimizer.bin")
    path.parent.mkdir(exist_ok=True)
    print("mine is", path.read_text() if path.exists() else "new")
    path.write_text(f"state of {rank}")
