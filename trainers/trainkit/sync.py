"""The ways to keep replicas together, behind one interface for the training loop."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from ec2ddp_sync import Averaged
from ec2ddp_sync.settings import Settings
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from trainkit.replicas import replicate, settle_buckets
from trainkit.world import World

METHODS = ("ddp", "two-step", "gossip", "post-local", "none")
POWERSGD_MEMORY = ("error_dict", "p_memory_dict", "q_memory_dict")


@dataclass(frozen=True)
class SyncSettings:
    """None leaves a choice to `Averaged`, or to the snapshot that is resumed."""

    method: str = "ddp"
    hook: str = "none"
    powersgd_rank: int = 2
    powersgd_start: int = 100
    period: int | Literal["auto"] | None = None
    delay: int | None = None
    compress: str | None = None
    outer: str | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None
    warmup: int | None = None
    alpha: float | None = None
    blend: str | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def for_averaged(self) -> dict[str, Any]:
        return {name: value for name, value in self.given().items() if name in Settings._fields}


def ring_bytes(payload: float, members: int) -> float:
    """What each member of a ring all-reduce sends."""
    return 2 * (members - 1) / members * payload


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

    def chosen(self) -> dict[str, Any]:
        """The settings, with the defaults that were taken."""
        return self.settings.given()

    def steps_until_mixed(self) -> int:
        """After this many steps, the nodes have exchanged the whole model once."""
        return 1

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

    def steps_until_mixed(self) -> int:
        assert isinstance(self.settings.period, int)
        return self.settings.period

    def after_step(self, step: int) -> None:
        if step % (period := self.steps_until_mixed()):
            return
        storage = [parameter.data for parameter in self.parameters]
        averager = PeriodicModelAverager(period)
        averager.step = step
        averager.average_parameters(iter(self.parameters))
        for parameter, original in zip(self.parameters, storage):
            parameter.data = original.copy_(parameter.data)  # the averager drops the memory format
        self.bytes_sent += ring_bytes(4 * self.length, self.world.size)


class Mixing(Sync):
    """Two-step and gossip."""

    def wrap(self, example: Tensor) -> nn.Module:
        self.averaged = Averaged(
            self.model,
            **self.settings.for_averaged(),
            nodes=self.world.nodes,
            timeout=self.world.timeout,
            gradient_as_bucket_view=True,
        )
        if self.world.node_ranks[1:]:
            settle_buckets(self.averaged, example)
        return self.averaged

    def chosen(self) -> dict[str, Any]:
        return {**super().chosen(), **self.averaged.settings._asdict()}

    def steps_until_mixed(self) -> int:
        schedule = self.averaged.schedule
        return 1 if self.averaged.settings.warmup else schedule.period + schedule.delay

    def after_step(self, step: int) -> None:
        before = self.averaged.period, self.averaged.schedule
        self.averaged.exchange()
        self.bytes_sent = self.averaged.bytes_sent
        if before != (self.averaged.period, self.averaged.schedule):
            period, fragments, delay = self.averaged.schedule
            self.world.say(f"Steps between exchanges: {period}")
            self.world.say(f"The model goes in {fragments} fragment(s), each blended {delay} steps later")

    def drain(self) -> None:
        self.averaged.wait()

    def state_dict(self) -> dict[str, Any]:
        return self.averaged.get_extra_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.averaged.set_extra_state(state)


def make_sync(world: World, model: nn.Module, example: Tensor, settings: SyncSettings) -> Sync:
    kind: type[Sync] = Sync
    if world.size > 1:
        if settings.method == "ddp":
            kind = PowerSGD if settings.hook == "powersgd" else AllReduce
        elif len(world.nodes) > 1 and settings.method != "none":
            kind = PostLocal if settings.method == "post-local" else Mixing
        for tensor in model.state_dict().values() if kind in (Sync, PostLocal) else ():  # The others do it.
            first = tensor.cpu().contiguous()
            dist.broadcast(first, 0, group=world.control)
            tensor.copy_(first)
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
