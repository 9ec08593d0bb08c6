"""A model's trained parameters, cut into fragments of like size that are exchanged in turn."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import torch
from torch import Tensor, nn

# A parameter stays whole up to this many fragments' worth, because an outer step gains from whole matrices.
LARGEST_WHOLE = 1.25


class Piece(NamedTuple):
    """A parameter, or some of its rows."""

    parameter: Tensor
    is_matrix: bool
    rows: slice | None = None

    @property
    def tensor(self) -> Tensor:
        whole = self.parameter.detach()
        return whole if self.rows is None else whole[self.rows]


class Fragment:
    """Pieces, read and written as one vector on their own device, in fp32 or wider."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self._layouts = [torch.empty_like(piece.tensor, device="meta") for piece in pieces]
        self._lengths = [layout.numel() for layout in self._layouts]
        self.length = sum(self._lengths)

    def views(self, vector: Tensor) -> list[Tensor]:
        """With the pieces' shapes and memory order, so that copying is a plain memcpy."""
        chunks = vector[: self.length].split(self._lengths)  # type: ignore[no-untyped-call]
        return [chunk.as_strided(like.shape, like.stride()) for chunk, like in zip(chunks, self._layouts)]

    def read(self) -> Tensor:
        first = self.pieces[0].parameter
        dtype = torch.promote_types(first.dtype, torch.float32)
        vector = torch.empty(self.length, dtype=dtype, device=first.device)
        for view, piece in zip(self.views(vector), self.pieces):
            view.copy_(piece.tensor)
        return vector

    def write(self, vector: Tensor) -> None:
        for view, piece in zip(self.views(vector), self.pieces):
            piece.tensor.copy_(view)


def trained_pieces(module: nn.Module) -> list[Piece]:
    """A matrix is a layer's weight. Tables of tokens or of positions are not, as their rows learn apart."""
    tables = {id(one.weight) for one in module.modules() if isinstance(one, (nn.Embedding, nn.EmbeddingBag))}
    return [
        Piece(one, one.dim() > 1 and "weight" in name.rpartition(".")[2] and id(one) not in tables)
        for name, one in module.named_parameters()
        if one.requires_grad
    ]


def cut(pieces: Sequence[Piece], count: int) -> list[Fragment]:
    """At most `count` fragments. Saved states rely on this giving the same ones for the same model."""
    share = sum(piece.parameter.numel() for piece in pieces) / count
    parts: list[Piece] = []
    for piece in pieces:
        size = piece.parameter.numel()
        if size <= max(1, LARGEST_WHOLE * share):
            parts.append(piece)
            continue
        rows = math.ceil(len(piece.parameter) / math.ceil(size / share))
        parts += [piece._replace(rows=slice(at, at + rows)) for at in range(0, len(piece.parameter), rows)]
    members: list[list[int]] = [[] for _ in range(count)]
    lengths = [0] * count
    for number in sorted(range(len(parts)), key=lambda number: -parts[number].tensor.numel()):
        lightest = lengths.index(min(lengths))
        members[lightest].append(number)
        lengths[lightest] += parts[number].tensor.numel()
    return [Fragment([parts[n] for n in sorted(own)]) for own, length in zip(members, lengths) if length]
