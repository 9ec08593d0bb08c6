"""Train a CIFAR-style ResNet on one GPU or on many nodes, with a choice of synchronisation.

python resnet.py --data synthetic --model small --epochs 2
torchrun --standalone --nproc_per_node gpu resnet.py --data cifar10
torchrun --nnodes 4 --node_rank 0 --master_addr 10.0.0.1 --nproc_per_node gpu resnet.py --sync two-step
"""

from __future__ import annotations

from pathlib import Path

import torch
from trainkit import datasets, flags, options
from trainkit.errors import run
from trainkit.loop import fit
from trainkit.models import SHAPES, ResNet
from trainkit.world import join, place_from_environment, together

DEFAULTS = options.Recipe(epochs=100, batch_size=128, lr=0.1, weight_decay=5e-4)


def main() -> None:
    parser = options.parser(__doc__, DEFAULTS)
    add = parser.add_argument_group("model and data").add_argument
    add("--model", choices=list(SHAPES), default="resnet18", help="small suits a CPU (default resnet18)")
    add("--resnet50", dest="model", action="store_const", const="resnet50", help="same as --model resnet50")
    add("--small", dest="model", action="store_const", const="small", help="same as --model small")
    add("--data", choices=list(datasets.SOURCES), default="cifar10", help="default cifar10")
    add("--data-dir", type=Path, help="folder of the data set's files (default ~/.cache/ec2ddp/DATA)")
    add("--mirror", metavar="URL", help="download the files from under this address instead")
    add("--validation", type=flags.count, metavar="N", help="score on N held-out training images instead")
    args = parser.parse_args()
    recipe = options.recipe(parser, args)
    source = datasets.SOURCES[args.data]
    folder = (args.data_dir or options.cache_folder() / args.data).expanduser()

    with join(place_from_environment(), args.backend, args.timeout) as world:
        together(world, lambda: datasets.prepare(source, folder, args.mirror) if world.leads_node else None)
        splits = (
            datasets.held_out(source.read(folder)[0], args.validation)
            if args.validation
            else source.read(folder)
        )
        train, test = (datasets.ImagesInMemory(split, source, world.device) for split in splits)
        torch.manual_seed(recipe.seed)
        model = ResNet(SHAPES[args.model], datasets.CLASSES, channels=len(source.mean))
        fit(world, model, train, test, recipe, {"model": args.model, "data": args.data})


if __name__ == "__main__":
    run(main)
