"""Prints what a rank was given as JSON. With ALL_REDUCE set, also the sum of all ranks plus one each."""

import json
import os
import sys


def report():
    told = {"args": sys.argv[1:], "env": dict(os.environ), "python": sys.executable}
    if os.environ.get("ALL_REDUCE"):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor([dist.get_rank() + 1.0])
        dist.all_reduce(total)
        told["sum"] = total.item()
        dist.destroy_process_group()
    sys.stdout.write(f"ECHO {json.dumps(told)}\n")


def spawned(local_rank):
    rank = int(os.environ["NODE_RANK"]) * int(os.environ["NPROC_PER_NODE"]) + local_rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank))
    report()


if __name__ == "__main__":
    if "NPROC_PER_NODE" in os.environ:
        import torch.multiprocessing

        torch.multiprocessing.spawn(spawned, nprocs=int(os.environ["NPROC_PER_NODE"]))
    else:
        report()
