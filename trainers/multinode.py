"""One job that can be started in every usual way, and ends with the same weights in each.

torchrun --standalone --nproc_per_node 2 multinode.py
python -m torch.distributed.launch --nproc_per_node 2 multinode.py
mpirun -np 4 -H a:2,b:2 -x MASTER_ADDR=a python multinode.py
python multinode.py --local_rank 0 --global_rank 1 --world_size 2 --master_node IP --master_port P
python multinode.py --world_size 4 --nprocs 2 --start_rank 2 --master_node IP --master_port P
"""

from __future__ import annotations

import argparse

from trainkit import flags, toy
from trainkit.errors import TrainingError, run
from trainkit.world import Place, free_port, join, place_from_environment, spawn, variable


def parse_arguments() -> argparse.Namespace:
    parser = toy.parser(__doc__, "--per_gpu_batch_size")
    add = parser.add_argument
    add("--gradient_accumulation", type=flags.count, default=1, help="passes per step; only the last syncs")
    add("--is_distributed", action="store_true", help="fail rather than train alone if no ranks are given")
    add("--backend", choices=["nccl", "gloo"], help="default: nccl with a GPU, otherwise gloo")
    add("--world_size", type=flags.count, help="processes in the whole job")
    add("--master_node", help="address of the node that runs rank 0")
    add("--master_port", type=flags.port)
    add("--global_rank", type=flags.index, help="this process's rank in the job")
    add("--local_rank", "--local-rank", type=flags.index, help="this process's rank on its node")
    add("--nprocs", type=flags.count, help="spawn this many processes on this node")
    add("--start_rank", type=flags.index, help="rank of the first spawned process")
    args = parser.parse_intermixed_args()
    if args.global_rank is not None and (args.nprocs or args.start_rank is not None):
        parser.error("--global_rank is for one process, --nprocs and --start_rank for a node: give one kind")
    if args.start_rank is not None and not args.nprocs:
        parser.error("--start_rank needs --nprocs")
    if args.global_rank is not None and not (args.world_size or variable("WORLD_SIZE")):
        parser.error("--global_rank needs --world_size")
    return args


def train(place: Place, args: argparse.Namespace) -> None:
    with join(place, args.backend) as world:
        toy.train(world, args, resume=True, accumulation=args.gradient_accumulation)


def spawned(local_rank: int, first: Place, args: argparse.Namespace) -> None:
    train(Place(first.rank + local_rank, local_rank, first.size, first.address, first.port), args)


def start_node(processes: int, args: argparse.Namespace) -> None:
    size = args.world_size or variable("WORLD_SIZE") or processes
    start = args.start_rank if args.start_rank is not None else (variable("NODE_RANK") or 0) * processes
    if start + processes > size:
        raise TrainingError(f"{processes} processes from rank {start} exceed --world_size {size}.")
    address, port = args.master_node, args.master_port
    if size == processes:
        address, port = address or "127.0.0.1", port or variable("MASTER_PORT") or free_port()
    spawn(spawned, processes, Place(start, 0, size, address, port), args)


def start_process(args: argparse.Namespace) -> None:
    if args.global_rank is not None:
        size = args.world_size or variable("WORLD_SIZE") or 1
        found = Place(args.global_rank, variable("LOCAL_RANK") or 0, size)
    else:
        found = place_from_environment()
    if args.world_size not in (None, found.size):
        raise TrainingError(
            f"--world_size {args.world_size} needs --global_rank, or --nprocs and --start_rank."
        )
    local_rank = found.local_rank if args.local_rank is None else args.local_rank
    train(Place(found.rank, local_rank, found.size, args.master_node, args.master_port), args)


def main() -> None:
    args = parse_arguments()
    has_rank = args.global_rank is not None or variable("RANK", "OMPI_COMM_WORLD_RANK") is not None
    processes = args.nprocs or (None if has_rank else variable("NPROC_PER_NODE"))
    if processes:
        start_node(processes, args)
    elif has_rank or not args.is_distributed:
        start_process(args)
    else:
        raise TrainingError(
            "--is_distributed is set, but no ranks are. Use torchrun, or see --help for flags."
        )


if __name__ == "__main__":
    run(main)
