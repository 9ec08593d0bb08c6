"""The outer optimizer: once a period, it takes a node's progress as a gradient, and goes further with it.

Each node takes its step at once, and the nodes then average as ever. Nesterov's step is linear, so the mean
is where DiLoCo would be, and no step ever uses a stale mean, however long the transfer takes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ec2ddp_sync.fragments import Fragment
from ec2ddp_sync.settings import Settings

# The Newton-Schulz polynomial of Muon (Jordan et al., 2024), and how often it is applied.
POLYNOMIAL, ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with its singular values made nearly equal, and the same norm."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    (a, b, c), tiny, norm = POLYNOMIAL, torch.finfo(matrix.dtype).tiny, torch.linalg.vector_norm(matrix)
    result: Tensor = matrix / norm.clamp(min=tiny)
    for _ in range(ITERATIONS):
        gram = result @ result.T
        result = torch.addmm(result, torch.addmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result.mul_(norm / torch.linalg.vector_norm(result).clamp(min=tiny))


class OuterOptimizer:
    """For one fragment. Whatever moves its values but training must move `anchor` likewise."""

    def __init__(self, fragment: Fragment, settings: Settings) -> None:
        self._fragment, self._settings = fragment, settings
        self.anchor = fragment.read()
        self.momentum = torch.zeros_like(self.anchor)

    def step(self, values: Tensor) -> Tensor:
        progress, decay = values - self.anchor, self._settings.outer_momentum
        if self._settings.outer == "orthogonal":
            for view, piece in zip(self._fragment.views(progress), self._fragment.pieces):
                if piece.is_matrix:
                    view.copy_(orthogonalized(view.flatten(1)).reshape(view.shape))
        self.momentum.mul_(decay).add_(progress)
        return self.anchor.add_(progress.add_(self.momentum, alpha=decay), alpha=self._settings.outer_lr)
