"""Each rank saves a shard in place beside a busy log. At first, rank 0 dies in its second save."""

import os
import sys
import time
import zipfile

rank = os.environ["RANK"]
os.makedirs("ckpt", exist_ok=True)
if saved := sorted(name for name in os.listdir("ckpt") if name.endswith(".pt")):
    print("resuming from", *(zipfile.ZipFile(f"ckpt/{name}").read("step").decode() for name in saved))
    sys.exit(0)
for step, seconds in ((10, 7), (20, 3)):
    with zipfile.ZipFile(f"ckpt/shard{rank}.pt", "w") as archive:
        archive.writestr("step", str(step))
    if (rank, step) == ("0", 20):
        os.truncate("ckpt/shard0.pt", 30)
    for _ in range(seconds * 5):
        with open("ckpt/progress.txt", "a") as log:
            log.write("still going\n")
        time.sleep(0.2)
sys.exit(rank == "0")
