"""What the launcher's benchmarks share."""

import statistics
import sys
import time


def timed(command):
    started = time.perf_counter()
    command()
    return time.perf_counter() - started


def medians(contenders, repeats):
    """They take turns, so that a machine which slows down is unfair to none."""
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(repeats)]
    for name in contenders:
        print(f"{name}:", *(f"{one[name]:.3g}" for one in rounds), file=sys.stderr)
    return {name: statistics.median(one[name] for one in rounds) for name in contenders}


def row(work, ours, reference, theirs, at_most=None, at_least=None, unit="s", error=None):
    ratio, target, verdict = ours / theirs, "", ""
    if at_most or at_least:
        target = f"at most {at_most}" if at_most else f"at least {at_least}"
        verdict = "met" if (at_least or 0) <= ratio <= (at_most or ratio) else "**missed**"
    shown = [f"{value:.3g} {unit}".strip() for value in (ours, theirs)]
    measured = f"{ratio:.2f}" if error is None else f"{ratio:.3f} ± {error:.3f}"
    print(
        f"| {work} | {shown[0]} | {reference}: {shown[1]} | {measured} | {target} | {verdict} |", flush=True
    )


def start_by_hand(hosts, arguments, env="", **options):
    """torchrun on node0 and node1, without SSH."""
    head = hosts["node0"]
    launch = (
        f"source /opt/pytorch/bin/activate; {env} GLOO_SOCKET_IFNAME={head.interface} torchrun --nnodes 2"
    )
    return [
        hosts[f"node{rank}"].popen(
            f"{launch} --node_rank {rank} --master_addr {head.private_ip} {arguments}", **options
        )
        for rank in range(2)
    ]


def ubuntu_nodes(lab, nodes):
    """Flags for nodes without PyTorch, whose warm-up on many hosts would swamp the lab's few cores."""
    wanted = [{"Name": "name", "Values": ["*noble*amd64*"]}]
    return (
        "--nodes",
        nodes,
        "--ami",
        lab.client("ec2").describe_images(Filters=wanted)["Images"][0]["ImageId"],
    )
