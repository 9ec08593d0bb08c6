"""Train with DDP under torchrun, resuming from snapshot.pt if it is there.

torchrun --standalone --nproc_per_node 2 multigpu_torchrun.py 50 10
torchrun --nnodes 2 --node_rank 0 --master_addr 10.0.0.1 --nproc_per_node gpu multigpu_torchrun.py 50 10
"""

import argparse

from trainkit import toy
from trainkit.errors import run
from trainkit.world import join, place_from_environment


def main() -> None:
    parser = toy.parser(__doc__)
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # repeats LOCAL_RANK
    args = parser.parse_args()
    with join(place_from_environment()) as world:
        toy.train(world, args, resume=True)


if __name__ == "__main__":
    run(main)
