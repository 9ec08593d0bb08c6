"""A small transformer with AdamW in a plain loop, to show what `ec2ddp_sync` takes: three lines.

It learns to continue Python's own standard library, byte by byte, so there is nothing to download.

torchrun --nnodes 4 ... tiny_gpt.py --period 30
"""

from __future__ import annotations

import argparse
import math
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from ec2ddp_sync import Averaged
from torch import Tensor, nn

CONTEXT, WIDTH, BATCH, HELD_OUT, RATE = 64, 64, 16, 1000, 1e-2


class TinyGpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        later = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=text.device).triu(1)
        x = self.tokens(text[:, :-1]) + self.places
        for layer in self.layers:
            x = layer(x, later)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


def passages() -> Tensor:
    source = b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py")))
    rows = torch.frombuffer(bytearray(source), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].long()


def share_of_rate(step: int, steps: int) -> float:
    return min(1, (step + 1) / 30) * (1 + math.cos(math.pi * step / steps)) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sync", choices=["ddp", "gossip", "two-step"], default="two-step")
    parser.add_argument("--period", type=int, help="steps between exchanges (default: measured)")
    parser.add_argument("--lr", type=float, default=RATE)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.period is not None and (args.period < 1 or args.sync == "ddp"):
        parser.error("--period is a number of steps, for --sync two-step or gossip")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    text = passages().to(device)
    held_out, training = text[:HELD_OUT], text[HELD_OUT:]
    torch.manual_seed(args.seed)
    network = TinyGpt().to(device)
    model: nn.Module
    if args.sync == "ddp":
        model = nn.parallel.DistributedDataParallel(network)
    else:
        model = Averaged(network, args.sync, args.period)  # 1
    optimizer = torch.optim.AdamW(model.parameters())
    random, began = torch.Generator().manual_seed(1000 * args.seed + dist.get_rank()), time.perf_counter()

    for step in range(args.steps):
        optimizer.param_groups[0]["lr"] = args.lr * share_of_rate(step, args.steps)
        optimizer.zero_grad()
        loss = model(training[torch.randint(len(training), (BATCH,), generator=random)])
        loss.backward()
        optimizer.step()
        if isinstance(model, Averaged):
            model.exchange()  # 2
        if step % 100 == 0 and dist.get_rank() == 0:
            print(f"step {step}  loss {loss.item():.3f}")

    if isinstance(model, Averaged):
        model.average()  # 3
    if dist.get_rank() == 0:
        seconds = time.perf_counter() - began
        with torch.no_grad():
            print(f"{args.sync}: held-out loss {network(held_out).item():.4f} after {seconds:.0f} s")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
