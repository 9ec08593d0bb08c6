"""A job that saves only when it is asked to. Each rank has a shard, which depends on every step so far.

asked.py STEPS [STEP_S [SHARD_BYTES]]. It goes on past its steps for as long as the file in $UNTIL is missing.
"""

import hashlib
import os
import pickle
import shutil
import sys
import time

import ec2ddp_job

steps, step_s, size = map(float, [*sys.argv[1:], *[0, 0.1, 100][len(sys.argv) - 1 :]])
rank, step, digest = os.environ["RANK"], 0, b""


def folders():
    return sorted(
        (name for name in os.listdir(".") if name.startswith("step-")), key=lambda name: int(name[5:])
    )


for newest in folders()[-1:]:
    with open(f"{newest}/shard{rank}.pkl", "rb") as file:
        step, digest, weights = pickle.load(file)
    assert weights == hashlib.shake_128(digest).digest(int(size))
    assert len(os.listdir(newest)) == int(os.environ.get("SHARDS") or os.environ["WORLD_SIZE"])
print("starting from", step)
while step < steps or not os.path.exists(os.environ.get("UNTIL", ".")):
    ec2ddp_job.step()
    time.sleep(step_s)
    step += 1
    digest = hashlib.sha256(digest + f"{rank} {step}".encode()).digest()
    print("step", step, time.time())
    if ec2ddp_job.should_save():
        os.makedirs(f"step-{step}", exist_ok=True)
        with open(f"step-{step}/shard{rank}.pkl", "wb") as file:
            time.sleep(float(os.environ.get("WRITE_S", 0)))
            pickle.dump((step, digest, hashlib.shake_128(digest).digest(int(size))), file)
        for old in folders()[:-1]:
            shutil.rmtree(old, ignore_errors=True)
        print("saved", step)
print("digest", digest.hex())
