"""Tunes trainers/tiny_gpt.py with four replicas in one process. A run takes a minute or two of one core.

python -m tests.benchmarks.sync_simulation            # the same number of runs for each method
python -m tests.benchmarks.sync_simulation --rules    # what each part of the rule is worth
"""

import argparse
import copy
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

from ec2ddp.bundled import TRAINERS

sys.path.insert(0, str(TRAINERS))
import tiny_gpt
from ec2ddp_sync.fragments import cut, trained_pieces
from ec2ddp_sync.link import peers
from ec2ddp_sync.outer import OuterOptimizer
from ec2ddp_sync.pacing import first_schedule
from ec2ddp_sync.settings import with_defaults

NODES, STEPS, PERIOD, SEED = 4, 1500, 30, 10
TUNING = [
    *(("ddp", rate, {}) for rate in (0.005, 0.007, 0.01, 0.014, 0.02)),
    *(
        (method, rate, options)
        for method in ("two-step", "gossip")
        for rate, options in [
            *((rate, {}) for rate in (0.01, 0.014, 0.02)),
            (0.014, {"outer_lr": 1.2, "outer_momentum": 0.55}),
            (0.014, {"outer_lr": 0.8, "outer_momentum": 0.7}),
        ]
    ),
]
RULES = [
    ("two-step", tiny_gpt.RATE, options)
    for options in (
        {"outer": "none", "delay": PERIOD},
        {"outer": "none"},
        {"outer": "nesterov"},
        {"delay": PERIOD},
        {"period": 10},
        {"period": 100},
    )
]


class Simulated:
    """What `Averaged` does to one replica on each node, with no compression and nothing measured."""

    def __init__(self, replicas, **options):
        self.settings, self.steps, self.ways = with_defaults(options), 0, {}
        self.schedule = first_schedule(self.settings, sum(one.numel() for one in replicas[0].parameters()))
        by_node = [cut(trained_pieces(replica), self.schedule.fragments) for replica in replicas]
        self.fragments = list(zip(*by_node, strict=True))

    def exchange(self):
        self.steps += 1
        if self.steps == 1:
            self.outers = [
                [OuterOptimizer(one, self.settings) for one in copies] for copies in self.fragments
            ]
        self.blend()
        if (number := self.schedule.sent_after(self.steps)) is None:
            return
        for fragment, outer in zip(self.fragments[number], self.outers[number], strict=True):
            if self.settings.outer != "none":
                fragment.write(outer.step(fragment.read()))
        sent = torch.stack([fragment.read() for fragment in self.fragments[number]])
        turn, nodes = (self.steps - 1) // self.schedule.period, len(sent)
        theirs = sent[[peers(node, nodes, turn)[1] for node in range(nodes)]]
        mean = (sent + theirs) / 2 if self.settings.method == "gossip" else sent.mean(0)
        self.ways[self.steps + self.schedule.delay] = number, mean - sent
        self.blend()

    def blend(self):
        if self.steps in self.ways:
            number, ways = self.ways.pop(self.steps)
            for fragment, outer, way in zip(self.fragments[number], self.outers[number], ways, strict=True):
                fragment.write(fragment.read() + way)
                outer.anchor += way


def held_out_loss(run):
    method, rate, options = run
    torch.set_num_threads(1)
    text = tiny_gpt.passages()
    held_out, training = text[: tiny_gpt.HELD_OUT], text[tiny_gpt.HELD_OUT :]
    torch.manual_seed(SEED)
    first = tiny_gpt.TinyGpt()
    replicas = [first] if method == "ddp" else [copy.deepcopy(first) for _ in range(NODES)]
    nodes = replicas[1:] and Simulated(replicas, **{"method": method, "period": PERIOD, **options})
    optimizer = torch.optim.AdamW([one for replica in replicas for one in replica.parameters()], fused=True)
    randoms = [torch.Generator().manual_seed(1000 * SEED + node) for node in range(NODES)]
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = rate * tiny_gpt.share_of_rate(step, STEPS)
        optimizer.zero_grad()
        for node, random in enumerate(randoms):
            batch = training[torch.randint(len(training), (tiny_gpt.BATCH,), generator=random)]
            (replicas[node % len(replicas)](batch) * len(replicas) / NODES).backward()
        optimizer.step()
        if nodes:
            nodes.exchange()
    with torch.no_grad():
        for mean, *copies in zip(first.parameters(), *(one.parameters() for one in replicas), strict=True):
            mean.copy_(torch.stack(copies).mean(0))
        return first(held_out).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rules", action="store_true")
    runs = RULES if parser.parse_args().rules else TUNING
    print("| Method | Learning rate | Options | Held-out loss |\n|---|--:|---|--:|")
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        for (method, rate, options), loss in zip(runs, pool.map(held_out_loss, runs), strict=True):
            print(f"| {method} | {rate} | {options or ''} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
