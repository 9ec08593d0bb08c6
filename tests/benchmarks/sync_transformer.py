"""trainers/tiny_gpt.py on four lab nodes: its held-out loss, and the bytes that a node sends, by method.

sudo .venv/bin/python -m tests.benchmarks.sync_transformer
"""

import re
from statistics import mean

from tests.benchmarks.sync_hosts import boot, output_of, run_ranks
from tests.lab.harness import Lab

# Fast, to save time: neither figure depends on the link. sync_throughput has a slow one.
MBIT = 1000
SEEDS = (0, 1, 2)
METHODS = {"DDP": "--sync ddp", "two-step": "--period 30", "gossip": "--sync gossip --period 30"}
MOST_LOSS, MOST_BYTES = 1.02, 1 / 100


def counted(host):
    return int(host.run(f"grep {host.interface}: /proc/net/dev").stdout.split(":")[1].split()[8])


def main():
    losses, sent = ({name: [] for name in METHODS} for _ in range(2))
    with Lab() as lab:
        hosts = boot(lab, 4, MBIT)
        for seed in SEEDS:
            for name, flags in METHODS.items():
                before = sum(map(counted, hosts))
                run_ranks(hosts, name, "tiny_gpt.py", f"{flags} --steps 1500 --seed {seed}".split())
                losses[name].append(float(re.search(r"held-out loss (\S+)", output_of(hosts[0], name))[1]))
                sent[name].append((sum(map(counted, hosts)) - before) / len(hosts))
    print("\n| Method | Held-out loss | Seeds | Against DDP | MB a node | Share of DDP's | Target |")
    print("|---|--:|---|--:|--:|--:|---|")
    for name in METHODS:
        loss, share = (mean(figures[name]) / mean(figures["DDP"]) for figures in (losses, sent))
        verdict = (
            "" if name == "DDP" else "met" if loss <= MOST_LOSS and share <= MOST_BYTES else "**missed**"
        )
        print(
            f"| {name} | {mean(losses[name]):.3f} | {', '.join(f'{one:.3f}' for one in losses[name])} "
            f"| {loss - 1:+.1%} | {mean(sent[name]) / 1e6:.1f} | 1/{1 / share:.0f} | {verdict} |"
        )


if __name__ == "__main__":
    main()
