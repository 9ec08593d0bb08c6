"""DistributedDataParallel, set up so that a resumed run adds its numbers in the same order."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, ContextManager

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def replicate(model: nn.Module, example: torch.Tensor, group: Any = None) -> DistributedDataParallel:
    """Wrap `model` for the ranks of `group` (default: all). `example` is a batch on the model's device."""
    device_ids = [example.device.index] if example.is_cuda else None
    wrapped = DistributedDataParallel(
        model, device_ids=device_ids, process_group=group, gradient_as_bucket_view=True
    )
    # DDP rearranges its buckets after the first backward pass, which changes the rounding of an
    # all-reduce. Spend that pass here, or the first step after a resume would differ from the original.
    buffers = [buffer.clone() for buffer in model.buffers()]
    wrapped(example).sum().backward()
    model.zero_grad(set_to_none=True)
    for buffer, before in zip(model.buffers(), buffers):
        buffer.copy_(before)
    return wrapped


def syncing(model: nn.Module, now: bool) -> ContextManager[None]:
    """Around a forward and backward pass: all-reduce the gradients `now`, or only accumulate them."""
    return model.no_sync() if isinstance(model, DistributedDataParallel) and not now else nullcontext()
