"""Five steps, each saved by rank 0. After step `--pause` it waits for ever, and after `--fail` it exits."""

import argparse
import itertools
import json
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--pause", type=int)
parser.add_argument("--fail", type=int)
args = parser.parse_args()

saves = os.environ["RANK"] == "0"
saved, built = Path("last.json"), Path(sys.prefix, "built")
done = json.loads(saved.read_text())["step"] if saved.exists() else 0
print("starting from", done)
print("token", os.environ.get("TOKEN"), "and setup", built.exists() and built.read_text().strip())
for step in range(done + 1, 6):
    if saves:
        saved.write_text(json.dumps({"step": step}))
        with open("metrics.jsonl", "a") as metrics:
            print(json.dumps({"step": step, "loss": 1 / step}), file=metrics)
    print("step", step)
    if saves and step == args.fail:
        sys.exit(7)
    for tick in itertools.count() if step == args.pause else ():
        print("waiting", tick)
        time.sleep(0.2)
Path("model.txt").write_text(f"from {done}")
