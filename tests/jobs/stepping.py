"""Saves a shard on each rank, fails in the middle of the next, and prints what the restart has found.

Its argument is the folder of its checkpoint.
"""

import json
import os
import sys
import time
from pathlib import Path

import ec2ddp_job
from varied import connect

rank = os.environ.get("RANK") or os.environ["NODE_RANK"]
folder, rows = Path(sys.argv[1]), Path(f"rows-{rank}.csv")
if found := sorted(folder.glob("shard-*.json")):
    print("FOUND", [json.loads(path.read_text()) for path in found], rows.read_text().split())
    sys.exit()


def save(step):
    with rows.open("a") as file:
        print(step, file=file)
    (folder / f"shard-{rank}.json").write_text(json.dumps({"step": step}))


def step():
    barrier()
    ec2ddp_job.step()


barrier = connect(int(rank), 2)
barrier()
folder.mkdir(parents=True, exist_ok=True)
step()
save(1)
state = Path(os.environ["EC2DDP_RUN_FOLDER"], "state.json")
while rank != "0" or not json.loads(state.read_text()).get("saves"):
    time.sleep(0.05)
    step()
step()
save(2)
sys.exit(3)
