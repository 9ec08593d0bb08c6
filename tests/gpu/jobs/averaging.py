"""On three ranks, `Averaged` must give on the device what it gives on CPUs, and resume exactly."""

import copy
import itertools

import torch
import torch.distributed as dist
from ec2ddp_sync import Averaged

device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
dist.init_process_group("cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo")


def make(device, **options):
    torch.manual_seed(0)
    return Averaged(torch.nn.Linear(500, 501).to(device), period=2, delay=1, warmup=1, **options)


@torch.no_grad()
def drift(model, steps, node):
    """Move each node its own way, behind work that keeps the device's stream busy."""
    weight = model.module.weight
    for step in steps:
        way = torch.randn(weight.shape, generator=torch.Generator().manual_seed(10 * step + node))
        way = way.to(weight.device)
        if weight.is_cuda:
            torch.cuda._sleep(10_000_000)
        weight += way
        model.exchange()
    model.wait()
    return weight.cpu()


cases = [
    {"method": method, "compress": compress, "nodes": [[0], [1], [2]]}
    for method, compress in itertools.product(("gossip", "two-step"), ("none", "bf16", "int8"))
]
for options in [*cases, {"nodes": [[0, 1], [2]]}]:
    node = next(number for number, ranks in enumerate(options["nodes"]) if dist.get_rank() in ranks)
    whole, resumed = make(device, **options), make(device, **options)
    drift(whole, range(5), node)
    resumed.load_state_dict(copy.deepcopy(whole.state_dict()))
    ended = drift(whole, range(5, 9), node)
    assert torch.equal(drift(resumed, range(5, 9), node), ended), options
    # Devices divide differently, which now and then tips a number to the next level of its compression.
    apart = (drift(make("cpu", **options), range(9), node) - ended).abs().mean()
    assert apart < 1e-4, (options, apart)
print(f"All agree on {device}")
dist.destroy_process_group()
