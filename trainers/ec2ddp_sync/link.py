"""Carrying messages between the nodes' leading ranks, in the background."""

from __future__ import annotations

import atexit
import sys
import threading
from concurrent import futures
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ec2ddp_sync.compression import decode, encode

EXIT_WAIT_S = 60
_THREAD_NAME = "ec2ddp_sync transfer"


@atexit.register
def _let_transfers_end() -> None:
    """A thread that comes back from PyTorch while Python shuts down aborts the process."""
    has_crashed = hasattr(sys, "last_value")
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(0 if has_crashed else EXIT_WAIT_S)


def hops(nodes: int) -> int:
    return max(1, (nodes - 1).bit_length())


def peers(node: int, nodes: int, exchange: int) -> tuple[int, int]:
    """Whom a node sends to and receives from on the one-peer exponential graph: hops of 1, 2, 4...

    Each round is a permutation for any node count, so nobody idles and the mean is kept.
    """
    hop = 1 << exchange % hops(nodes)
    return (node + hop) % nodes, (node - hop) % nodes


class Link:
    """`group` must be Gloo, even with GPUs: an NCCL operation left in flight could deadlock with the node's
    gradient all-reduce.
    """

    def __init__(self, leaders: Sequence[int], group: Any, is_gossip: bool, compress: str) -> None:
        self._leaders, self.group, self.is_gossip, self.compress = leaders, group, is_gossip, compress
        self.node, self.nodes = leaders.index(dist.get_rank()), len(leaders)

    def start(self, number: int, message: Tensor) -> futures.Future[list[Tensor]]:
        """Begin exchange `number`. Count exchanges, not steps, or the hop might never change."""
        transfer: futures.Future[list[Tensor]] = futures.Future()

        def carry_out() -> None:
            try:
                transfer.set_result(self._swap(number, message) if self.is_gossip else self._mean(message))
            except BaseException as error:
                transfer.set_exception(error)

        # A daemon, so that a rank which fails does not wait for its peers. Gloo's time-out bounds the wait.
        threading.Thread(target=carry_out, name=_THREAD_NAME, daemon=True).start()
        return transfer

    def _swap(self, number: int, message: Tensor) -> list[Tensor]:
        """The peer's message."""
        to, source = peers(self.node, self.nodes, number)
        incoming = torch.empty_like(message)
        self._trade({to: message}, {source: incoming})
        return [incoming]

    def _mean(self, message: Tensor) -> list[Tensor]:
        """The mean of all messages. If it is compressed, also this node's row of it before rounding."""
        if self.compress == "none":
            total = message.clone()
            dist.all_reduce(total, group=self.group)
            return [total.div_(self.nodes)]
        # Each node averages one row for all, so that the traffic does not grow with their number.
        rows, others = message.clone(), [node for node in range(self.nodes) if node != self.node]
        theirs = {node: rows[node] for node in others}
        self._trade({node: message[node] for node in others}, theirs)
        exact = decode(rows, self.compress).mean(0, keepdim=True)
        rows[self.node] = encode(exact, self.compress)[0]
        self._trade(dict.fromkeys(others, rows[self.node]), theirs)
        return [rows, exact[0]]

    def _trade(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """No collective, as that runs in a thread of Gloo's own, which cannot be waited for at exit."""
        works = [dist.irecv(tensor, self._leaders[node], self.group) for node, tensor in incoming.items()]
        works += [dist.isend(tensor, self._leaders[node], self.group) for node, tensor in outgoing.items()]
        for work in works:
            assert work
            work.wait()
