"""Each method's share of the speed with no communication, on lab nodes with slow links.

sudo .venv/bin/python -m tests.benchmarks.sync_throughput transformer    # tiny_gpt.py, at a period of 30
sudo .venv/bin/python -m tests.benchmarks.sync_throughput small          # as in sync_accuracy
sudo .venv/bin/python -m tests.benchmarks.sync_throughput resnet18
"""

import argparse
import json
from pathlib import Path
from statistics import mean

from tests.benchmarks.sync_hosts import CODE, boot, run_ranks
from tests.lab.harness import Lab

# The batch, the nodes, their links in Mbit/s, the rounds, and the period.
MODELS = {
    "transformer": (16, 4, 50, 20, 30),
    "small": (128, 4, 10, 12, "auto"),
    "resnet18": (16, 2, 200, 2, "auto"),
}
TARGET = 0.95


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--mbit", type=int)
    parser.add_argument("--rounds", type=int)
    args = parser.parse_args()
    batch_size, nodes, mbit, rounds, period = MODELS[args.model]
    methods = {
        "DDP": ["--sync", "ddp"],
        "two-step": ["--sync", "two-step", "--period", str(period)],
        "no communication": ["--sync", "none"],
        "gossip": ["--sync", "gossip", "--period", str(period)],
    }
    with Lab() as lab:
        hosts = boot(lab, nodes, args.mbit or mbit)
        for host in hosts:
            host.write(f"{CODE}/periods.py", Path(__file__).with_name("sync_periods.py").read_bytes())
        plan = {"interface": hosts[0].interface, "rounds": args.rounds or rounds, "methods": methods}
        plan |= {"shape": args.model, "batch_size": batch_size}
        run_ranks(hosts, "run", "periods.py", [json.dumps(plan)])
        results = json.loads(hosts[0].path("/home/ubuntu/run/results.json").read_text())

    def average(name, key):
        return mean(window[key] for window in results[name])

    print("\n| Method | s/step | Throughput | Range | kB/step | `bytes_sent` | Schedule |")
    print("|---|--:|--:|--:|--:|--:|---|")
    shares = {name: average("no communication", "seconds") / average(name, "seconds") for name in methods}
    for name, share in shares.items():
        pairs = zip(results["no communication"], results[name], strict=True)
        each = [alone["seconds"] / window["seconds"] for alone, window in pairs]
        print(
            f"| {name} | {average(name, 'seconds'):.3f} | {share:.1%} | {min(each):.0%} to {max(each):.0%} "
            f"| {average(name, 'counted') / 1e3:.1f} | {average(name, 'payload') / 1e3:.1f} "
            f"| {', '.join(map(str, results[name][0]['schedule']))} |".replace("nan", "")
        )
    if missed := [name for name in ("two-step", "gossip") if shares[name] < TARGET]:
        raise SystemExit(f"Below {TARGET:.0%}: {', '.join(missed)}")


if __name__ == "__main__":
    main()
