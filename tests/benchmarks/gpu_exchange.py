"""For how long an exchange of 124M parameters holds training up on a GPU.

python -m tests.benchmarks.gpu_exchange

Rank 0 trains a transformer of GPT-2's size, for a period with an exchange and a period with none, in turns.
Its peer only exchanges, but on the same GPU, so the peer's share of the work counts against rank 0 too.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tests.benchmarks.timing import timed

TRAINERS = Path(__file__).parents[2] / "trainers"
WORDS, CONTEXT, WIDTH, BATCH = 50_304, 1024, 768, 8
PERIOD, ROUNDS, TARGET_MS = 30, 5, 20
CASES = [("two-step", "orthogonal"), ("gossip", "orthogonal"), ("two-step", "nesterov")]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        nn.init.normal_(self.words.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 12, nn.LayerNorm(WIDTH), enable_nested_tensor=False)

    def forward(self, text):
        scores = self.layers(self.words(text) + self.places) @ self.words.weight.T
        return nn.functional.cross_entropy(scores.flatten(0, 1), text.roll(-1).flatten())


def measure(rank, meeting):
    sys.path.insert(0, str(TRAINERS))
    from ec2ddp_sync import Averaged

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    with torch.device("cuda"):
        network = Transformer()
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)

    def train(model=None):
        """One period, in which each fragment takes its outer step, leaves, and is blended."""
        for _ in range(PERIOD):
            if rank == 0:
                optimizer.zero_grad()
                with torch.autocast("cuda", torch.bfloat16):
                    loss = network(torch.randint(WORDS, (BATCH, CONTEXT), device="cuda"))
                loss.backward()
                optimizer.step()
            if model:
                model.exchange()
        torch.cuda.synchronize()

    def period_ms(model=None):
        dist.barrier()
        return 1000 * timed(lambda: train(model))

    if rank == 0:
        length = sum(parameter.numel() for parameter in network.parameters())
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {length:,} parameters")
    for method, outer in CASES:
        model = Averaged(network, method, PERIOD, delay=3, outer=outer, nodes=[[0], [1]])
        period_ms(model)  # The first exchange allocates its buffers.
        rounds = [(period_ms(model), period_ms()) for _ in range(ROUNDS)]
        added = sorted(with_one - without for with_one, without in rounds)
        held_ms, plain_ms = statistics.median(added), statistics.median(without for _, without in rounds)
        if rank == 0:
            figures = f"{held_ms:.1f} ms ({added[0]:.1f} to {added[-1]:.1f}) | {held_ms / plain_ms:.1%}"
            verdict = "met" if held_ms < TARGET_MS else "**missed**"
            print(f"| {method}, `{outer}` | {figures} of {plain_ms:.0f} ms | {verdict} |", flush=True)
        model.wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/meeting",), nprocs=2)
