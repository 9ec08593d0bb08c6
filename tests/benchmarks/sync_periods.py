"""One rank of sync_throughput.py: times whole periods of a trainer's own step, method after method."""

import itertools
import json
import math
import sys
import time
from dataclasses import replace
from pathlib import Path

import tiny_gpt
import torch
from ec2ddp_sync import Averaged
from ec2ddp_sync.pacing import MEASURED_STEPS
from trainkit import datasets, options
from trainkit.loop import Learner, training_requests
from trainkit.models import SHAPES, ResNet
from trainkit.world import everyones, join, place_from_environment

RECIPE = options.Recipe(epochs=1, batch_size=16, lr=0.01, weight_decay=5e-4)
TURN_STEPS = 40
DDP_STEPS = 8  # all of DDP's steps are alike, and slow


def bytes_sent(interface):
    lines = dict(line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return next(int(counts.split()[8]) for name, counts in lines.items() if name.strip() == interface)


def resnet(world, recipe, shape):
    """A function that takes a step, and the model that it calls."""
    source = datasets.SOURCES["synthetic"]
    pixels, labels = source.read(None)[0]
    if shape == "small":  # As Fashion-MNIST's.
        pixels, source = pixels[:, :1, :28, :28].contiguous(), datasets.SOURCES["fashion-mnist"]
    images = datasets.ImagesInMemory((pixels, labels), source, world.device)
    batches = images.batches(training_requests(world, recipe, len(images), range(10**9)))
    model = ResNet(SHAPES[shape], 10, pixels.shape[1]).to(memory_format=torch.channels_last)
    learner, steps = Learner(world, model, next(batches)[0], recipe), itertools.count(1)
    return lambda: learner.step(next(steps), recipe.lr, batches), learner.sync.replica


def transformer(world, recipe, _):
    text, model = tiny_gpt.passages(), tiny_gpt.TinyGpt()
    if recipe.sync.method == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif recipe.sync.method != "none":
        model = Averaged(model, **recipe.sync.for_averaged())
    optimizer, random = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(world.rank)

    def step():
        optimizer.zero_grad()
        model(text[torch.randint(len(text), (recipe.batch_size,), generator=random)]).backward()
        optimizer.step()
        if isinstance(model, Averaged):
            model.exchange()

    return step, model


class Method:
    def __init__(self, world, flags, shape, batch_size):
        parser = options.parser(None, replace(RECIPE, batch_size=batch_size))
        recipe = options.recipe(parser, parser.parse_args(flags))
        self.world = world
        self.step, self.model = (transformer if shape == "transformer" else resnet)(world, recipe, shape)
        self.is_averaged = isinstance(self.model, Averaged)
        for _ in range(MEASURED_STEPS if self.is_averaged else 3):
            self.step()
        self.steps = DDP_STEPS if recipe.sync.method == "ddp" else TURN_STEPS
        if self.is_averaged:
            self.steps = math.ceil(TURN_STEPS / self.model.period) * self.model.period
            # A turn begins with a step that sends, so that its last transfer has steps to hide behind.
            exchanges = self.model.exchanges
            while self.model.exchanges == exchanges:
                self.step()
            for _ in range(self.model.period - 1):
                self.step()
            self.model.wait()

    def turn(self, interface):
        everyones(self.world, None)
        started, counter = time.perf_counter(), bytes_sent(interface)
        payload = getattr(self.model, "bytes_sent", math.nan)
        for _ in range(self.steps):
            self.step()
        if self.is_averaged:
            self.model.wait()
        everyones(self.world, None)
        return {
            "schedule": getattr(self.model, "schedule", ()),
            "seconds": (time.perf_counter() - started) / self.steps,
            "counted": (bytes_sent(interface) - counter) / self.steps,
            "payload": (getattr(self.model, "bytes_sent", math.nan) - payload) / self.steps,
        }


def main(world, interface, rounds, methods, shape, batch_size):
    ready = {name: Method(world, flags, shape, batch_size) for name, flags in methods.items()}
    results = {name: [] for name in methods}
    for number in range(1, rounds + 1):
        for name in list(methods)[:: 1 if number % 2 else -1]:  # so that a drift in speed favours none
            results[name].append(ready[name].turn(interface))
            world.say(f"round {number}, {name}: {results[name][-1]['seconds']:.3f} s a step")
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    with join(place_from_environment()) as joined:
        main(joined, **json.loads(sys.argv[1]))
