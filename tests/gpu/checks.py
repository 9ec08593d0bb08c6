"""What scripts/smoke-gpu checks. Each gets a cluster, and raises if the product falls short."""

import json
import math
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple


class Check(NamedTuple):
    run: Callable
    needs_gpu: bool = False
    nodes: int = 2
    modules: tuple[str, ...] = ()


def expect(pattern, text):
    found = re.search(pattern, text or "")
    assert found, f"expected {pattern!r} in {(text or '')[-400:]!r}"
    return found


def doctor(cluster):
    report = cluster.ec2ddp("doctor")
    details = {check["name"]: check["detail"] for check in report["checks"]}
    expect(f"2 ranks on {cluster.backend}", details["all-reduce"])
    if cluster.has_gpu:
        expect("usable", details["cuda"])
        expect(r"\d+\D+\d+\D+\d+", details["nccl"])


def learns(cluster, job, ranks=2):
    """Train, see that the loss falls on the right device, and return the last metrics."""
    cluster.ec2ddp(f"train {job}")
    place = f"rank 1 of 2 on {cluster.device}, node ., {cluster.backend}"
    expect(place if ranks == 2 else f"rank 0 of 1 on {cluster.device}", cluster.log())
    rows = [json.loads(line) for line in (cluster.fetch() / "metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["loss"] < 0.7 * rows[0]["loss"], f"the loss went from {rows[0]} to {rows[-1]}"
    return rows[-1]


def multigpu(cluster):
    learns(cluster, "multigpu 2 1", ranks=1 if cluster.has_gpu else 2)


def resnet(cluster, flags, says, is_large=False):
    """Only a large model has several of DDP's buckets, and only a GPU has the time for one."""
    model = "resnet18" if is_large and cluster.has_gpu else "small"
    recipe = "--data synthetic --batch-size 32 --max-steps 40 --log-every 5 --lr 0.03"
    last = learns(cluster, f"resnet -- --model {model} {recipe} {flags}")
    expect(says, cluster.log())
    assert last["accuracy"] > 0.4 and last["bytes_sent"] > 0, last
    # Nodes that have learnt nothing of each other end about 0.03 apart.
    assert last["disagreement"] < 0.01, last


def cassava(cluster):
    from tests.trainers.leaves import TEST_LABELS, write_leaves

    write_leaves(cluster.project / "leaves")
    recipe = "--model small --weights none --image-size 32 --batch-size 8 --epochs 12 --lr 0.1"
    learns(cluster, f"cassava --no-setup -- --data-dir {cluster.project}/leaves {recipe} --save-every 99")
    rows = (cluster.fetch() / "submission.csv").read_text().split()
    assert rows[1:] == [f"{name},{label}" for name, label in TEST_LABELS.items()], rows


def tiny_gpt(cluster):
    cluster.ec2ddp("train tiny_gpt.py -- --steps 120")
    loss = float(expect(r"held-out loss (\S+)", cluster.log())[1])
    assert loss < 0.6 * math.log(256), f"a held-out loss of {loss}"


def asserts_for_itself(cluster, job):
    cluster.ec2ddp(f"train {job}")
    expect(f"All agree on {cluster.device}", cluster.log())


def weights_by_step(log):
    """The digests that sharded.py has printed in its first attempt, and in its second."""
    expect(r"resuming with save \d+", log)
    found = re.findall(r"(first|resumed) attempt, step (\d+): (\w+)", log)
    return (
        {int(step): digest for one, step, digest in found if one == name} for name in ("first", "resumed")
    )


def fsdp2(cluster):
    crash = cluster.folder / "crash"
    cluster.ec2ddp(f"train sharded.py --checkpoint ckpt --restarts 1 -d -- --save-at 3 --crash-on {crash}")
    cluster.wait_until(lambda run: run["saves"] and "step 6:" in cluster.log())
    crash.touch()
    cluster.wait_until(lambda run: run["state"] == "succeeded")
    first, resumed = weights_by_step(cluster.log())
    assert resumed == {step: first[step] for step in range(3, 7)}, (first, resumed)
    assert cluster.run()["attempts"] == 2, cluster.run()


def save_on_demand(cluster):
    cluster.ec2ddp("train sharded.py --checkpoint ckpt -d")
    cluster.wait_until(lambda _: "step 2:" in cluster.log())
    assert not cluster.run()["saves"], "there is a save that nobody asked for"
    cluster.ec2ddp("stop")
    assert (cluster.run()["state"], cluster.run()["saves"]) == ("stopped", 1), cluster.run()
    cluster.ec2ddp("resume")
    first, resumed = weights_by_step(cluster.log())
    assert min(resumed.items()) == max(first.items()), (first, resumed)


def blames(cluster, fault, rank, reason, tail, flags=""):
    [run] = cluster.ec2ddp(f"train faults.py {flags} -- {fault} {rank}", fails=True)["runs"]
    assert (run["state"], run["rank"], run["node"]) == ("failed", rank, f"node{rank}"), run["reason"]
    expect(reason, run["reason"])
    expect(tail, run["tail"])


def out_of_memory(cluster):
    words = "CUDA out of memory" if cluster.has_gpu else "allocate memory"
    blames(cluster, "memory", 1, "rank 1 on node1", words)


def watchdog(cluster):
    words = "Watchdog caught collective operation timeout" if cluster.has_gpu else "Timed out waiting"
    blames(cluster, "late", 1, "rank 0 timed out .*; rank 1 on node1 did not", words)


def stalled_rank(cluster):
    reason = r"The odd one is rank 1 on node1, at faults.py:\d+ in stall"
    blames(cluster, "stall", 1, reason, "the others may be waiting for", "--hang-timeout 30s")


def _resnet(flags, says, is_large=False, **needs):
    return Check(partial(resnet, flags=flags, says=says, is_large=is_large), **needs)


# The slowest come first.
CHECKS = {
    "watchdog": Check(watchdog),
    "stalled-rank": Check(stalled_rank),
    "fsdp2": Check(fsdp2),
    "save-on-demand": Check(save_on_demand),
    "resnet": _resnet("", "sync ddp", is_large=True),
    "hook-powersgd": _resnet("--hook powersgd --powersgd-start 2", "sync ddp", is_large=True),
    "averaging": Check(partial(asserts_for_itself, job="averaging.py"), nodes=3),
    "doctor": Check(doctor),
    "cassava": Check(cassava, modules=("PIL", "bs4")),
    "fp16": _resnet("--precision fp16", "sync ddp, fp16", needs_gpu=True),
    "hook-fp16": _resnet("--hook fp16", "sync ddp"),
    # A measured period could end the run between an outer step and its blend, when the nodes are far apart.
    "gossip": _resnet("--sync gossip --period 12", "sync gossip"),
    "two-step": _resnet("--sync two-step --period 2", "sync two-step"),
    "post-local": _resnet("--sync post-local --period 3", "sync post-local"),
    "tiny-gpt": Check(tiny_gpt),
    "torchrun": Check(partial(learns, job="torchrun 2 1")),
    "multinode": Check(partial(learns, job="multinode -- 3 1 --gradient_accumulation 2")),
    "out-of-memory": Check(out_of_memory),
    "device-assert": Check(
        partial(blames, fault="label", rank=1, reason="rank 1 on node1", tail="Assertion `.*` failed"),
        needs_gpu=True,
    ),
    "multigpu": Check(multigpu),
    "singlegpu": Check(partial(learns, job="singlegpu 2 1", ranks=1)),
}
