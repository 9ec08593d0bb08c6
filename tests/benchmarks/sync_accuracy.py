"""Fashion-MNIST on four lab nodes with slow links: each method's test accuracy, and the time to reach it.

sudo apt-get install dataset-fashion-mnist
sudo .venv/bin/python -m tests.benchmarks.sync_accuracy /tmp/accuracy

Each run's metrics go to a folder of its own, for `ec2ddp report`. Runs that are already there are kept.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

from tests.benchmarks.sync_hosts import boot, run_ranks
from tests.lab.harness import Lab

RECIPE = (
    "--small --data fashion-mnist --data-dir /usr/share/datasets/fashion-mnist "
    "--no-augment --warmup-steps 100 --precision bf16"
)
METHODS = {
    "gossip": "--sync gossip",
    "ddp": "--sync ddp",
    "two-step": "--sync two-step",
    "two-step-published": "--sync two-step --blend published",
}
SEEDS = (0, 1, 2)
MARGIN = 0.01


def train(folder, epochs, mbit):
    with Lab() as lab:
        hosts = boot(lab, 4, mbit)
        for seed in SEEDS:
            for method, flags in METHODS.items():
                name = f"{method}-{seed}"
                kept = folder / name / "metrics.jsonl"
                if not kept.exists():
                    run_ranks(
                        hosts, name, "resnet.py", f"{RECIPE} {flags} --epochs {epochs} --seed {seed}".split()
                    )
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    kept.write_bytes(hosts[0].path(f"/home/ubuntu/{name}/metrics.jsonl").read_bytes())


def evaluations(path):
    return [row for row in map(json.loads, path.read_text().splitlines()) if "accuracy" in row]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--mbit", type=int, default=200)
    args = parser.parse_args()
    train(args.folder, args.epochs, args.mbit)

    runs = {m: [evaluations(args.folder / f"{m}-{seed}/metrics.jsonl") for seed in SEEDS] for m in METHODS}
    accuracy = {method: mean(rows[-1]["accuracy"] for rows in seeds) for method, seeds in runs.items()}
    target = accuracy["ddp"] - MARGIN
    print(f"\n| Method | Accuracy | Seeds | Against DDP | Epochs to {target:.2%} | Seconds to it | MB sent |")
    print("|---|--:|---|--:|---|---|--:|")
    for method, seeds in runs.items():
        first = [next((row for row in rows if row["accuracy"] >= target), None) for rows in seeds]
        cells = [
            method,
            f"{accuracy[method]:.2%}",
            ", ".join(f"{100 * rows[-1]['accuracy']:.2f}" for rows in seeds),
            f"{100 * (accuracy[method] - accuracy['ddp']):+.2f}",
            *(
                ", ".join(f"{row[key]:.0f}" if row else "never" for row in first)
                for key in ("epoch", "seconds")
            ),
            f"{seeds[0][-1]['bytes_sent'] / 1e6:.0f}",
        ]
        print(f"| {' | '.join(cells)} |")
    if missed := [method for method in ("two-step", "gossip") if accuracy[method] < target]:
        raise SystemExit(f"More than a point below DDP: {', '.join(missed)}")


if __name__ == "__main__":
    main()
