"""Averaging one vector between nodes in the background: the core of two-step and gossip."""

from __future__ import annotations

from typing import Any, Sequence

import torch
import torch.distributed as dist


def peers(node: int, nodes: int, exchange: int) -> tuple[int, int]:
    """Whom a node sends to and receives from on the one-peer exponential graph: hops of 1, 2, 4...

    Each round is a permutation for any node count, so nobody idles and the mean is kept.
    """
    hop = 1 << exchange % max(1, (nodes - 1).bit_length())
    return (node + hop) % nodes, (node - hop) % nodes


class Exchange:
    """The buffers and transfers of one node's leading rank.

    Fill `sent`, `start`, keep training, then `wait`: `average` is then the mean of what the
    partners sent. `group` must be Gloo, even with GPUs. Its own threads move CPU memory, whereas an
    NCCL operation left in flight could deadlock with the node's gradient all-reduce.
    """

    def __init__(self, length: int, leaders: Sequence[int], group: Any, one_peer: bool, pin: bool = False):
        self.sent = torch.zeros(length, pin_memory=pin)
        self.average = torch.zeros(length, pin_memory=pin)
        self._leaders, self._group, self._one_peer = leaders, group, one_peer
        self._transfers: list[Any] = []

    def start(self, number: int) -> None:
        """Begin exchange `number`. Count exchanges, not steps, or the hop might never change."""
        if self._one_peer:
            to, source = peers(self._leaders.index(dist.get_rank()), len(self._leaders), number)
            receive = dist.P2POp(dist.irecv, self.average, self._leaders[source], self._group)
            send = dist.P2POp(dist.isend, self.sent, self._leaders[to], self._group)
            self._transfers = dist.batch_isend_irecv([receive, send])
        else:
            self.average.copy_(self.sent)
            self._transfers = [dist.all_reduce(self.average, group=self._group, async_op=True)]

    def wait(self) -> None:
        if not self._transfers:
            return
        while self._transfers:  # waiting twice for one Gloo send would block
            self._transfers.pop().wait()
        if self._one_peer:
            self.average.add_(self.sent).div_(2)
        else:
            self.average.div_(len(self._leaders))
