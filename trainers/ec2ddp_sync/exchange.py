"""One fragment's exchanges, on a node's leading rank. All but the link's work is done on its own device."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, Container

import torch
from torch import Tensor

from ec2ddp_sync.compression import BLOCK, decode, encode
from ec2ddp_sync.fragments import Fragment
from ec2ddp_sync.link import Link, hops
from ec2ddp_sync.outer import OuterOptimizer
from ec2ddp_sync.settings import Settings


class Exchange:
    """`send`, keep training, then `blend`. It must be made while all nodes have the same values."""

    def __init__(self, fragment: Fragment, link: Link, settings: Settings) -> None:
        self._fragment, self._link, self._compress = fragment, link, settings.compress
        self._is_published = settings.blend == "published"
        self._outer = None if settings.outer == "none" else OuterOptimizer(fragment, settings)
        self._count = 0
        # Compressed messages are differences from what both ends know, so what one leaves out, the next
        # one carries. Gossip has a pair of these for each hop, and two-step one that all nodes share.
        copies = 0 if self._compress == "none" else 2 * hops(link.nodes) if link.is_gossip else 1
        self._padding = -fragment.length % (BLOCK * link.nodes) if copies else 0
        common = fragment.read()
        self._known = self._padded(common).repeat(copies, 1)
        # The way from what was sent to the partners' mean. With the published blend, that mean itself.
        self._arrived = common if self._is_published else None
        self._in_flight: tuple[Tensor, Future[list[Tensor]]] | None = None

    def step(self) -> Tensor:
        """Take the outer step, if there is one. Returns the values."""
        values = self._fragment.read()
        if self._outer:
            self._fragment.write(values := self._outer.step(values))
        return values

    def pack(self, values: Tensor) -> Tensor:
        if self._compress == "none":
            return values.clone()
        rows = 1 if self._link.is_gossip else self._link.nodes
        return encode((self._padded(values) - self._known_now()[0]).view(rows, -1), self._compress)

    def send(self, values: Tensor) -> None:
        message = self.pack(values)
        self._in_flight = message, self._link.start(self._count, message.cpu())

    def wait(self) -> None:
        if self._in_flight:
            sent, transfer = self._in_flight
            answer = [tensor.to(sent.device) for tensor in transfer.result()]
            self._arrived = (
                self._plain(sent, *answer) if self._compress == "none" else self._unpack(sent, *answer)
            )
            self._in_flight, self._count = None, self._count + 1

    def blend(self, alpha: float) -> None:
        self.wait()
        if self._arrived is None:
            return
        values, arrived, self._arrived = self._fragment.read(), self._arrived[: self._fragment.length], None
        self._fragment.write(
            values.lerp_(arrived, alpha) if self._is_published else values.add_(arrived, alpha=alpha)
        )
        if self._outer:
            self._outer.anchor.add_(arrived, alpha=alpha)

    def agree_from(self, before: Tensor) -> None:
        """All nodes have left their values `before` for their mean, which outdates an exchange under way."""
        common = self._fragment.read()
        self._known.copy_(self._padded(common))
        self._arrived = common if self._is_published else None
        if self._outer:
            self._outer.anchor += common - before

    def forget_progress(self, parameter_ids: Container[int]) -> None:
        anchors = self._fragment.views(self._outer.anchor) if self._outer else []
        for anchor, piece in zip(anchors, self._fragment.pieces):
            if id(piece.parameter) in parameter_ids:
                anchor.copy_(piece.tensor)

    def state_dict(self) -> dict[str, Any]:
        self.wait()
        tensors = {"known": self._known, "arrived": self._arrived}
        if self._outer:
            tensors.update(anchor=self._outer.anchor, momentum=self._outer.momentum)
        copies = {name: one.to("cpu", copy=True) for name, one in tensors.items() if one is not None}
        return {"count": self._count, **copies}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._arrived = state["arrived"].to(self._known, copy=True) if "arrived" in state else None
        if len(self._known):
            self._known.copy_(state["known"])
        if self._outer:
            self._outer.anchor.copy_(state["anchor"])
            self._outer.momentum.copy_(state["momentum"])

    def _padded(self, values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, self._padding))

    def _known_now(self) -> Tensor:
        """What is known of this node, and under gossip then of its peer in this exchange."""
        first = 2 * (self._count % hops(self._link.nodes)) if self._link.is_gossip else 0
        return self._known[first : first + 2]

    def _plain(self, sent: Tensor, answer: Tensor) -> Tensor:
        mean = answer.add_(sent).div_(2) if self._link.is_gossip else answer
        return mean if self._is_published else mean.sub_(sent)

    def _unpack(self, sent: Tensor, answer: Tensor, exact: Tensor | None = None) -> Tensor:
        """Both ends use the rounded values, so that the ways add up to zero over the nodes."""
        known, own, theirs = self._known_now(), decode(sent, self._compress), decode(answer, self._compress)
        if exact is None:
            known += torch.cat([own, theirs])
            return (known[1] - known[0]).div_(2)
        known += theirs.view(-1)
        way, node = theirs - own, self._link.node
        way[node] += self._link.nodes * (exact - theirs[node])  # What rounding took from everyone's mean.
        return way.view(-1).to(known.dtype)
