"""The ways to keep replicas together, behind one interface for the training loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from trainkit.mixing import Exchange
from trainkit.replicas import replicate
from trainkit.world import World

METHODS = ("ddp", "two-step", "gossip", "post-local", "none")
DEFAULT_ALPHA = {"two-step": 0.35, "gossip": 0.5}
POWERSGD_MEMORY = ("error_dict", "p_memory_dict", "q_memory_dict")


@dataclass(frozen=True)
class SyncSettings:
    method: str = "ddp"
    hook: str = "none"
    period: int = 40
    alpha: float = 1.0
    blend: str = "mean"
    delay: int = 40  # steps from sending to blending, at most a period; 0 blocks
    powersgd_rank: int = 2
    powersgd_start: int = 100


def ring_bytes(payload: float, members: int) -> float:
    """What each member of a ring all-reduce sends."""
    return 2 * (members - 1) / members * payload


def pieces(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` with the shapes and memory order of `like`, so that copying is a plain memcpy."""
    chunks = flat.split([tensor.numel() for tensor in like])  # type: ignore[no-untyped-call]
    return [chunk.as_strided(tensor.shape, tensor.stride()) for chunk, tensor in zip(chunks, like)]


def node_group(world: World) -> Any:
    """The ranks of this node, or None if it has one. Every rank must create every group."""
    groups = [dist.new_group(ranks, world.timeout) if len(ranks) > 1 else None for ranks in world.nodes]
    return groups[world.node]


class Sync:
    """Gradients are all-reduced within each node; nothing passes between nodes. Subclasses add that."""

    def __init__(self, world: World, model: nn.Module, example: Tensor, settings: SyncSettings) -> None:
        self.world, self.model, self.settings = world, model, settings
        self.parameters = list(model.parameters())
        self.length = sum(parameter.numel() for parameter in self.parameters)
        self.bytes_sent = 0.0  # payload that has left this node for training's sake
        self.replica = self.wrap(example)  # what the loop calls

    def wrap(self, example: Tensor) -> nn.Module:
        self.group = node_group(self.world)
        return self.model if self.group is None else replicate(self.model, example, self.group)

    def after_step(self, step: int) -> None:
        """Called after optimizer step `step` (from 1), while the gradients are still there."""

    def drain(self) -> None:
        """Let transfers in flight finish, without changing when they take effect."""

    def state_dict(self) -> dict[str, Any]:
        return {"bytes_sent": self.bytes_sent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bytes_sent = state["bytes_sent"]


class AllReduce(Sync):
    """DistributedDataParallel over all ranks, perhaps with compressed gradients."""

    def wrap(self, example: Tensor) -> nn.Module:
        replica = replicate(self.model, example)
        if self.settings.hook == "fp16":
            replica.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return replica

    def gradient_bytes(self, step: int) -> float:
        return self.length * (2 if self.settings.hook == "fp16" else 4)

    def after_step(self, step: int) -> None:
        if len(self.world.nodes) > 1:
            self.bytes_sent += ring_bytes(self.gradient_bytes(step), self.world.size)


def _powersgd(state, bucket):  # type: ignore[no-untyped-def]  # DDP rejects postponed annotations
    future = powerSGD_hook.powerSGD_hook(state, bucket)
    if dist.get_backend() == "gloo":
        # The hook starts all-reduces from callbacks, which Gloo's threads would run in a
        # different order on each rank if two buckets were under way at once.
        future.wait()
    return future


class PowerSGD(AllReduce):
    def wrap(self, example: Tensor) -> nn.Module:
        self.hook = powerSGD_hook.PowerSGDState(
            None, self.settings.powersgd_rank, start_powerSGD_iter=self.settings.powersgd_start
        )
        self.numbers_counted = 0
        replica = replicate(self.model, example)
        replica.register_comm_hook(self.hook, _powersgd)
        return replica

    def gradient_bytes(self, step: int) -> float:
        before, self.numbers_counted = self.numbers_counted, self.hook.total_numel_after_compression
        return 4 * (self.numbers_counted - before if step > self.settings.powersgd_start else self.length)

    def state_dict(self) -> dict[str, Any]:
        memory = {
            name: {bucket: tensor.cpu() for bucket, tensor in getattr(self.hook, name).items()}
            for name in POWERSGD_MEMORY
        }
        return {**super().state_dict(), **memory, "iter": self.hook.iter}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.hook.iter = state["iter"]
        for name in POWERSGD_MEMORY:
            setattr(self.hook, name, {bucket: t.to(self.world.device) for bucket, t in state[name].items()})


class PostLocal(Sync):
    """PyTorch's own post-local SGD without a warm-up: a blocking average every period. For comparison."""

    def after_step(self, step: int) -> None:
        if step % self.settings.period:
            return
        storage = [parameter.data for parameter in self.parameters]
        averager = PeriodicModelAverager(self.settings.period)
        averager.step = step
        averager.average_parameters(iter(self.parameters))
        for parameter, original in zip(self.parameters, storage):
            parameter.data = original.copy_(parameter.data)  # the averager drops the memory format
        self.bytes_sent += ring_bytes(4 * self.length, self.world.size)


class Mixing(Sync):
    """Two-step and gossip: start an exchange every period, and blend it in `delay` steps later."""

    def __init__(self, world: World, model: nn.Module, example: Tensor, settings: SyncSettings) -> None:
        super().__init__(world, model, example, settings)
        leaders = [ranks[0] for ranks in world.nodes]
        group = dist.new_group(leaders, world.timeout, backend="gloo")
        self.exchange: Exchange | None = None
        if world.leads_node:
            self.exchange = Exchange(
                self.length, leaders, group, settings.method == "gossip", example.is_cuda
            )
            # Nodes start alike, so the initial weights stand for an exchange that has already happened.
            self.copy_parameters(self.exchange.sent)
            self.exchange.average.copy_(self.exchange.sent)

    @torch.no_grad()
    def copy_parameters(self, flat: Tensor) -> None:
        for piece, parameter in zip(pieces(flat, self.parameters), self.parameters):
            piece.copy_(parameter)

    def send(self, step: int) -> None:
        if self.exchange:
            self.copy_parameters(self.exchange.sent)
            self.exchange.start(step // self.settings.period - 1)
        members = 2 if self.settings.method == "gossip" else len(self.world.nodes)
        self.bytes_sent += ring_bytes(4 * self.length, members)

    def arrival(self, exchange: Exchange) -> Tensor:
        """All that a blend needs from an exchange: the average, or for the mean blend, the way to it."""
        exchange.wait()
        if self.settings.blend == "mean":
            exchange.average.sub_(exchange.sent)
            exchange.sent.zero_()  # asking again then changes nothing
        return exchange.average

    @torch.no_grad()
    def blend(self) -> None:
        if self.exchange:
            arrived = self.arrival(self.exchange).to(self.world.device)
        else:
            arrived = torch.empty(self.length, device=self.world.device)
        if self.group is not None:
            dist.broadcast(arrived, self.world.node_ranks[0], group=self.group)
        for parameter, piece in zip(self.parameters, pieces(arrived, self.parameters)):
            if self.settings.blend == "mean":
                parameter.add_(piece, alpha=self.settings.alpha)  # x + alpha (average - sent)
            else:
                parameter.lerp_(piece, self.settings.alpha)  # (1 - alpha) x + alpha average

    def after_step(self, step: int) -> None:
        period, delay = self.settings.period, self.settings.delay
        if delay and (step - delay) % period == 0:
            self.blend()
        if step % period == 0:
            self.send(step)
            if not delay:
                self.blend()

    def drain(self) -> None:
        if self.exchange:
            self.exchange.wait()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "arrived": self.arrival(self.exchange) if self.exchange else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.exchange:
            self.exchange.average.copy_(state["arrived"])
            self.exchange.sent.zero_()


def make_sync(world: World, model: nn.Module, example: Tensor, settings: SyncSettings) -> Sync:
    kind: type[Sync] = Sync
    if world.size > 1:
        for tensor in model.state_dict().values():  # only DDP over all ranks would do this by itself
            first = tensor.cpu().contiguous()
            dist.broadcast(first, 0, group=world.control)
            tensor.copy_(first)
        if settings.method == "ddp":
            kind = PowerSGD if settings.hook == "powersgd" else AllReduce
        elif len(world.nodes) > 1 and settings.method != "none":
            kind = PostLocal if settings.method == "post-local" else Mixing
    return kind(world, model, example, settings)


def averaged(world: World, model: nn.Module, parameters_agree: bool) -> tuple[dict[str, Tensor], float]:
    """The mean of the nodes' models, BatchNorm statistics included, and the nodes' disagreement.

    Disagreement is the root-mean-square distance of a node's parameters from the mean, over the mean's
    length. The model itself is left alone, so evaluating never changes the course of training.
    """
    state = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    if world.size == 1:
        return state, 0.0
    parameters = [] if parameters_agree else [state[name] for name, _ in model.named_parameters()]
    tensors = parameters + [
        state[name] for name, buffer in model.named_buffers() if buffer.is_floating_point()
    ]
    if not tensors:
        return state, 0.0
    own = torch.cat([tensor.reshape(-1) for tensor in tensors])
    share = 1 / (len(world.nodes) * len(world.node_ranks))  # each node counts once, whatever its size
    mean = own * share
    dist.all_reduce(mean, group=world.control)
    for tensor, chunk in zip(tensors, mean.split([t.numel() for t in tensors])):  # type: ignore[no-untyped-call]
        tensor.copy_(chunk.view(tensor.shape))
    if parameters_agree:
        return state, 0.0
    length = sum(tensor.numel() for tensor in parameters)
    spread = (own[:length] - mean[:length]).square().sum() * share
    dist.all_reduce(spread, group=world.control)
    return state, float((spread / mean[:length].square().sum()).sqrt())
