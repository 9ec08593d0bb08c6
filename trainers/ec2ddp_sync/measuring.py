"""Timing the link and an exchange's own work, without changing the model."""

from __future__ import annotations

import time
from typing import Callable

import torch
import torch.distributed as dist

from ec2ddp_sync.exchange import Exchange
from ec2ddp_sync.fragments import Fragment, Piece
from ec2ddp_sync.link import Link
from ec2ddp_sync.settings import Settings

# The quickest try counts, because a busy machine only ever adds time.
TRIES = 3


def clock(device: torch.device) -> float:
    """The time once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def measure(fragment: Fragment, link: Link, settings: Settings) -> tuple[float, float, float]:
    """The latency, and for each number the seconds of transfer and of overhead. Every leader calls it."""
    copy = Fragment([Piece(piece.tensor.clone(), piece.is_matrix) for piece in fragment.pieces])
    exchange, values = Exchange(copy, link, settings), copy.read()
    message = exchange.pack(values).cpu()
    speck = Exchange(Fragment([Piece(values[:1], False)]), link, settings).pack(values[:1]).cpu()

    def seconds(work: Callable[[], object]) -> float:
        dist.all_reduce(torch.zeros(1), group=link.group)  # So that no wait for a slower node is timed.
        began = clock(values.device)
        work()
        return clock(values.device) - began

    latency = min(seconds(lambda: link.start(0, speck).result()) for _ in range(TRIES))
    transfer = min(seconds(lambda: link.start(0, message).result()) for _ in range(TRIES))
    overhead = min(seconds(lambda: exchange.pack(exchange.step()).cpu()) for _ in range(TRIES))
    return latency, max(0, transfer - latency) / copy.length, overhead / copy.length
