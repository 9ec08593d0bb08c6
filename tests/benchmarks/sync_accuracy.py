"""Fashion-MNIST on four lab nodes with slow links: each method's accuracy, and the time to reach it.

sudo apt-get install dataset-fashion-mnist
sudo .venv/bin/python -m tests.benchmarks.sync_accuracy /tmp/tuning --tune
sudo .venv/bin/python -m tests.benchmarks.sync_accuracy /tmp/accuracy --plot docs/accuracy.svg

Each run's metrics go to a folder of its own, for `ec2ddp report`. Runs that are already there are kept.
"""

import argparse
import json
import math
from pathlib import Path
from statistics import mean

from tests.benchmarks.sync_hosts import boot, run_ranks
from tests.lab.harness import Lab

RECIPE = "--small --data fashion-mnist --data-dir /usr/share/datasets/fashion-mnist --save-every 9999"
DDP = "--sync ddp"
# Four settings for each rival that has any. Neither their seed nor their images are the table's.
TUNING = [
    DDP,
    *(
        f"--hook powersgd --powersgd-rank {rank} --powersgd-start {start}"
        for rank in (1, 4)
        for start in (2, 50)
    ),
    *(f"--sync post-local --period {period}" for period in (3, 6, 12, 24)),
]
TABLE = {
    "DDP": DDP,
    "DDP, fp16": "--hook fp16",
    "DDP, PowerSGD": "--hook powersgd --powersgd-rank 4 --powersgd-start 2",
    "post-local SGD": "--sync post-local --period 3",
    "gossip": "--sync gossip",
    "two-step": "--sync two-step",
}
MARGIN = 0.01


def train(hosts, folder, flags, seed, more, script="resnet.py"):
    """The run's evaluations."""
    name = f"{flags.replace('--', '').replace(' ', '-')}-seed{seed}"
    kept = folder / name / "metrics.jsonl"
    if not kept.exists():
        run_ranks(hosts, name, script, f"{RECIPE} {flags} {more} --seed {seed}".split())
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(hosts[0].path(f"/home/ubuntu/{name}/metrics.jsonl").read_bytes())
    return [row for row in map(json.loads, kept.read_text().splitlines()) if "accuracy" in row]


def show(runs, reference):
    accuracy = {method: mean(rows[-1]["accuracy"] for rows in seeds) for method, seeds in runs.items()}
    target = accuracy[reference] - MARGIN
    reached = {
        method: [
            next((row["seconds"] for row in rows if row["accuracy"] >= target), math.inf) for rows in seeds
        ]
        for method, seeds in runs.items()
    }
    print(f"\n| Method | Accuracy | Seeds | Against DDP | Seconds to {target:.2%} | Ratio | Total s | MB |")
    print("|---|--:|---|--:|---|--:|--:|--:|")
    for method, seeds in runs.items():
        cells = [
            method,
            f"{accuracy[method]:.2%}",
            ", ".join(f"{100 * rows[-1]['accuracy']:.2f}" for rows in seeds),
            f"{100 * (accuracy[method] - accuracy[reference]):+.2f}",
            ", ".join(f"{seconds:.0f}" for seconds in reached[method]),
            f"{mean(reached[method]) / mean(reached[reference]):.2f}",
            f"{mean(rows[-1]['seconds'] for rows in seeds):.0f}",
            f"{mean(rows[-1]['bytes_sent'] for rows in seeds) / 1e6:.0f}",
        ]
        print(f"| {' | '.join(cells)} |".replace("inf", "never"))
    return target


def plot(runs, target, path):
    """Each line is the mean of the seeds, evaluation by evaluation."""
    import matplotlib.pyplot as pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7.5, 3.8), layout="constrained")
    for method, seeds in runs.items():
        points = [
            [mean(row[key] for row in rows) for rows in zip(*seeds, strict=True)]
            for key in ("seconds", "accuracy")
        ]
        axes.plot(points[0], [100 * share for share in points[1]], label=method)
    axes.axhline(100 * target, color="grey", linestyle=":", label="a point below DDP's end")
    axes.set(xlabel="seconds of training", ylabel="test accuracy, %", xlim=0, ylim=(100 * target - 7, None))
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tune", action="store_true", help="try settings, on held-out training images")
    parser.add_argument("--only", nargs="+", choices=TABLE, default=TABLE, help="DDP must come first")
    parser.add_argument("--mbit", type=int, default=10)
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    args = parser.parse_args()
    methods, seeds, more = {name: TABLE[name] for name in args.only}, (0, 1, 2), "--epochs 10 --eval-every 39"
    if args.tune:
        methods, seeds, more = (
            {flags: flags for flags in TUNING},
            (10,),
            "--epochs 5 --eval-every 32 --validation 10000",
        )
    runs = {method: [] for method in methods}
    with Lab() as lab:
        hosts = boot(lab, 4, args.mbit)
        for seed in seeds:  # The methods take turns, so that a drift in the machine's speed favours none.
            for method, flags in methods.items():
                runs[method].append(train(hosts, args.folder, flags, seed, more))
    target = show(runs, next(iter(methods)))
    if args.plot:
        plot(runs, target, args.plot)


if __name__ == "__main__":
    main()
