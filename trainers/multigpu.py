"""Train with mp.spawn and DDP over this machine's GPUs, or in two processes on a CPU.

python multigpu.py 50 10
"""

import argparse

import torch
from trainkit import flags, toy
from trainkit.errors import run
from trainkit.world import Place, free_port, join, spawn, variable


def worker(rank: int, processes: int, port: int, args: argparse.Namespace) -> None:
    with join(Place(rank, local_rank=rank, size=processes, address="127.0.0.1", port=port)) as world:
        toy.train(world, args, resume=False)


def main() -> None:
    parser = toy.parser(__doc__)
    parser.add_argument("--nprocs", type=flags.count, help="default: NPROC_PER_NODE, or one per GPU")
    args = parser.parse_args()
    processes = args.nprocs or variable("NPROC_PER_NODE") or torch.cuda.device_count() or 2
    spawn(worker, processes, processes, variable("MASTER_PORT") or free_port(), args)


if __name__ == "__main__":
    run(main)
