"""Which ranks make up each node, and the process groups within and between the nodes."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class Nodes:
    """Every rank must make it. `within` is None on a node of one rank, and `between` with one node."""

    def __init__(self, ranks: Sequence[Sequence[int]] | None, timeout: timedelta) -> None:
        self.rank, self.ranks, self._leader = 0, [[0]], 0
        self.everyone = self.within = self.between = None
        if dist.is_initialized():
            self.rank, self.everyone = dist.get_rank(), dist.new_group(timeout=timeout, backend="gloo")
            self.ranks = [list(own) for own in ranks or _by_local_rank(self.everyone)]
        elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise RuntimeError("Call torch.distributed.init_process_group() before Averaged().")
        for own in self.ranks:  # Every rank must make every group.
            group = dist.new_group(own, timeout) if own[1:] else None
            if self.rank in own:
                self._leader, self.within = own[0], group
        self.leaders = [own[0] for own in self.ranks]
        self.are_several = len(self.leaders) > 1
        self.is_leader = self.are_several and self.rank == self._leader
        if self.are_several:
            self.between = dist.new_group(self.leaders, timeout, backend="gloo")

    def take_rank_0_s(self, tensor: Tensor) -> None:
        if self.everyone is not None:
            first = tensor.cpu().contiguous()
            dist.broadcast(first.view(-1).view(torch.uint8), 0, group=self.everyone)
            tensor.copy_(first)

    def from_leader(self, tensor: Tensor) -> Tensor:
        if self.within is not None:
            dist.broadcast(tensor, self._leader, group=self.within)
        return tensor

    def highest(self, *numbers: float) -> list[float]:
        """Each number's highest value on any rank."""
        tensor = torch.tensor(numbers, dtype=torch.float64)
        if self.everyone is not None:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.everyone)
        return tensor.tolist()


def _by_local_rank(group: Any) -> list[list[int]]:
    """A node begins at each local rank 0. Host names would not do: a rehearsal's nodes share one."""
    own = int(os.environ.get("LOCAL_RANK") or os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or 0)
    local_ranks = [torch.tensor(0) for _ in range(dist.get_world_size())]
    dist.all_gather(local_ranks, torch.tensor(own), group=group)
    nodes: list[list[int]] = []
    for rank, local_rank in enumerate(map(int, local_ranks)):
        if local_rank == 0:
            nodes.append([])
        if not nodes or local_rank != len(nodes[-1]):
            raise RuntimeError("A node's ranks are not consecutive. Give Averaged() each node's as `nodes`.")
        nodes[-1].append(rank)
    return nodes
