"""Counts its starts, and runs on until there have been enough. It saves on SIGTERM alone, and slowly."""

import json
import os
import signal
import sys
import time
from pathlib import Path

rank, wanted = int(os.environ["RANK"]), int(sys.argv[1])
path = Path(f"ckpt/shard{rank}.json")
path.parent.mkdir(exist_ok=True)
starts = json.loads(path.read_text())["starts"] if path.exists() else 0


def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    path.write_text("")
    time.sleep(float(os.environ.get("WRITE_S", 1.5)) * rank)
    path.write_text(json.dumps({"starts": starts + 1}))
    sys.exit(0)


signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, lambda *_: print("got USR1"))
print("start", starts, "with", os.environ.get("TOKEN"), "pid", os.getpid())
while starts < wanted:
    time.sleep(0.1)
