"""The one training loop of resnet.py and cassava.py, whatever the method of synchronisation."""

from __future__ import annotations

import copy
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ContextManager, Iterable, Iterator, Mapping, Protocol

import ec2ddp_job
import torch
from torch import Tensor, nn

from trainkit import metrics, snapshot
from trainkit.errors import TrainingError
from trainkit.options import Recipe
from trainkit.replicas import syncing
from trainkit.sync import Sync, averaged, make_sync
from trainkit.world import World, summed, together

MODEL_PATH = Path("model.pt")
MODEL_FORMAT = 1
RANDOM_NUMBERS = 5  # per sample, for its augmentation


@dataclass(frozen=True)
class Request:
    """Which samples to load. With `random` (a row in [0, 1) for each), augment them."""

    indices: Tensor
    random: Tensor | None = None


class Images(Protocol):
    def __len__(self) -> int: ...

    def batches(self, requests: Iterable[Request]) -> Iterator[tuple[Tensor, Tensor]]:
        """Normalised images and their labels on the device, one batch per request."""


def training_requests(world: World, recipe: Recipe, samples: int, steps: range) -> Iterator[Request]:
    """This rank's passes. Order and augmentation follow from seed and step, so a resume needs no replay."""
    shape = (-1, world.size, recipe.accumulation, recipe.batch_size)
    per_epoch = samples // math.prod(shape[1:])
    used = per_epoch * math.prod(shape[1:])
    for step in steps:
        epoch, position = divmod(step, per_epoch)
        if position == 0 or step == steps.start:
            generator = torch.Generator().manual_seed(recipe.seed * 1_000_003 + epoch)
            order = torch.randperm(samples, generator=generator)[:used].view(shape)
            random = torch.rand(used, RANDOM_NUMBERS, generator=generator).view(*order.shape, -1)
        for indices, numbers in zip(order[position, world.rank], random[position, world.rank]):
            yield Request(indices, numbers if recipe.augment else None)


def predictions(
    world: World, model: nn.Module, images: Images, batch_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Scores and labels of this rank's share. Shares are not padded, so each image counts once."""
    share = torch.arange(len(images))[world.rank :: world.size]
    requests = (Request(share[start : start + batch_size]) for start in range(0, len(share), batch_size))
    for inputs, labels in images.batches(requests):
        with torch.no_grad():
            scores = model(inputs.contiguous(memory_format=torch.channels_last))
        yield scores, labels


def evaluate(world: World, model: nn.Module, images: Images, batch_size: int) -> dict[str, float]:
    def score() -> list[float]:
        totals = [0.0, 0.0, 0.0]
        for scores, labels in predictions(world, model, images, batch_size):
            totals[0] += len(labels)
            totals[1] += int((scores.argmax(1) == labels).sum())
            totals[2] += nn.functional.cross_entropy(scores, labels, reduction="sum").item()
        return totals

    seen, correct, loss = summed(world, *together(world, score))
    return {"accuracy": correct / seen, "val_loss": loss / seen, "val_samples": int(seen)}


def learning_rate(recipe: Recipe, step: int, last_step: int) -> float:
    """For `step`, counted from 1."""
    warm_up = min(1.0, step / recipe.warmup_steps) if recipe.warmup_steps else 1.0
    return recipe.lr * warm_up * (1 + math.cos(math.pi * (step - 1) / last_step)) / 2


def choose_precision(wanted: str, device: torch.device, hook: str) -> str:
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if wanted == "auto":  # tensor cores came with generation 7, and learnt bf16 with 8
        return "bf16" if generation >= 8 else "fp16" if generation == 7 and hook != "powersgd" else "fp32"
    if wanted == "fp16" and hook == "powersgd":
        raise TrainingError(
            "PowerSGD would remember fp16's overflows for good. Use --precision bf16 or fp32."
        )
    if wanted == "fp16" and device.type == "cpu":
        raise TrainingError("--precision fp16 needs a GPU. Use bf16 or fp32.")
    if wanted == "bf16" and 0 < generation < 8:
        raise TrainingError("This GPU has no bf16. Use --precision fp16 or auto.")
    return wanted


class Learner:
    """One rank's model, optimizer and links to the other ranks."""

    def __init__(self, world: World, model: nn.Module, example: Tensor, recipe: Recipe) -> None:
        self.world, self.model, self.recipe = world, model, recipe
        self.precision = together(
            world, lambda: choose_precision(recipe.precision, world.device, recipe.sync.hook)
        )
        self.optimizer = torch.optim.SGD(
            model.parameters(),
            recipe.lr,
            recipe.momentum,
            weight_decay=recipe.weight_decay,
            nesterov=recipe.momentum > 0,
        )
        scaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler  # moved in 2.3
        self.scaler = scaler(enabled=self.precision == "fp16")
        self.sync: Sync = make_sync(world, model, example, recipe.sync)
        self.parameters_agree = recipe.sync.method == "ddp" or len(world.nodes) == 1

    def autocast(self) -> ContextManager[Any]:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        if self.precision == "fp32":
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.world.device.type, dtype)

    def step(self, step: int, rate: float, batches: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.zero_grad(set_to_none=True)
        passes = self.recipe.accumulation
        total = torch.zeros((), device=self.world.device)
        for number, (inputs, labels) in zip(range(1, passes + 1), batches):
            with syncing(self.sync.replica, now=number == passes):
                with self.autocast():
                    scores = self.sync.replica(inputs.contiguous(memory_format=torch.channels_last))
                    loss = nn.functional.cross_entropy(scores, labels) / passes
                self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.sync.after_step(step)
        return total

    def save(self, settings: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        """Replicas that agree are stored once, so that a snapshot moves no more bytes than it must."""
        own = {"sync": self.sync.state_dict(), "scaler": self.scaler.state_dict()}
        replica = {"replica": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        if self.world.rank == 0 or (self.world.leads_node and not self.parameters_agree):
            own.update(_on_cpu(replica))
        snapshot.save(self.world, {**settings, **_of_sync(self.sync.chosen())}, progress, own)

    def resume(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        saved = snapshot.load(self.world, settings, ["step", "seconds"], self.replica_keeper)
        if saved:
            self.model.load_state_dict(saved["own"]["replica"])
            self.optimizer.load_state_dict(saved["own"]["optimizer"])
            if saved["own"]["scaler"]:  # Empty unless the snapshot was written in fp16.
                self.scaler.load_state_dict(saved["own"]["scaler"])
            self.sync.load_state_dict(saved["own"]["sync"])
        return saved

    def replica_keeper(self, rank: int) -> int:
        return 0 if self.parameters_agree else next(node[0] for node in self.world.nodes if rank in node)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, Tensor) else value


def _of_sync(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {f"sync {name}": value for name, value in settings.items()}


def _fixed_settings(world: World, recipe: Recipe, samples: int) -> dict[str, Any]:
    """What must not change between a run and its resumption. Its length and reporting may."""
    names = (
        "batch_size",
        "accumulation",
        "lr",
        "momentum",
        "weight_decay",
        "warmup_steps",
        "seed",
        "augment",
    )
    return {
        "training images": samples,
        "processes per node": [len(ranks) for ranks in world.nodes],
        **{name: getattr(recipe, name) for name in names},
        **_of_sync(recipe.sync.given()),
    }


def _report(world: World, row: Mapping[str, float], last_step: int) -> None:
    if world.rank != 0:
        return
    metrics.append(**row)
    line = f"epoch {row['epoch']:.2f}  step {row['step']}/{last_step}"
    if "loss" in row:
        line += f"  loss {row['loss']:.4f}  {row['samples_per_second']:.1f} samples/s"
    if "accuracy" in row:
        line += f"  accuracy {row['accuracy']:.2%}  disagreement {row['disagreement']:.2g}"
    world.say(line)


def fit(
    world: World, model: nn.Module, train: Images, test: Images, recipe: Recipe, about: Mapping[str, str]
) -> nn.Module:
    """Train, resuming if there is a snapshot. Saves and returns the nodes' averaged model."""
    global_batch = world.size * recipe.accumulation * recipe.batch_size
    per_epoch = len(train) // global_batch
    if per_epoch == 0:
        raise TrainingError(
            f"One step takes {global_batch} images, and there are only {len(train)}. Lower --batch-size."
        )
    last_step = min(recipe.epochs * per_epoch, recipe.max_steps or 2**62)
    settings = {**about, **_fixed_settings(world, recipe, len(train))}

    torch.backends.cudnn.benchmark = True  # every batch has the same shape
    model.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    mean_model = copy.deepcopy(model).eval()
    example = next(train.batches([Request(torch.zeros(2, dtype=torch.long))]))[0]
    learner = Learner(world, model, example.contiguous(memory_format=torch.channels_last), recipe)
    world.say(
        f"{about['model']} ({learner.sync.length:,} parameters) on {about['data']}: {last_step} steps of "
        f"{global_batch} images, {len(world.nodes)} node(s), sync {recipe.sync.method}, {learner.precision}"
    )
    saved = learner.resume(settings)
    if last_step < (needed := learner.sync.steps_until_mixed()):
        world.say(
            f"warning: the run ends after {last_step} steps, but the nodes need {needed} to exchange "
            "the whole model once. Lower --period."
        )
    done, seconds = (saved["step"], saved["seconds"]) if saved else (0, 0.0)
    if saved:
        world.say(f"Resuming from {snapshot.PATH} after step {done}")

    def assess() -> dict[str, float]:
        state, disagreement = averaged(world, model, learner.parameters_agree)
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise TrainingError(
                "Training diverged: the weights are not finite. Lower --lr, or add --warmup-steps."
            )
        mean_model.load_state_dict(state)
        return {**evaluate(world, mean_model, test, max(recipe.batch_size, 64)), "disagreement": disagreement}

    ec2ddp_job.set_steps(last_step, done)
    batches = train.batches(training_requests(world, recipe, len(train), range(done, last_step)))
    losses: list[Tensor] = []  # left on the device until a report, so that steps need not wait for it
    clock = time.perf_counter()  # runs during training only, not while evaluating or saving
    for step in range(done + 1, last_step + 1):
        rate = learning_rate(recipe, step, last_step)
        losses.append(learner.step(step, rate, batches))
        evaluating = step % (recipe.eval_every or per_epoch) == 0 or step == last_step
        saving = ec2ddp_job.should_save() or step % (recipe.save_every or per_epoch) == 0 or step == last_step
        if not (evaluating or saving or step % recipe.log_every == 0):
            continue
        if evaluating or saving:
            learner.sync.drain()  # on the clock: a pause must not hide the cost of a transfer
        loss = torch.stack(losses).mean().item()
        elapsed = time.perf_counter() - clock
        seconds += elapsed
        row = {"step": step, "epoch": step / per_epoch, "loss": loss, "lr": rate, "seconds": seconds}
        row["samples_per_second"] = len(losses) * global_batch / elapsed
        row["bytes_sent"] = round(learner.sync.bytes_sent)
        _report(world, {**row, **(assess() if evaluating else {})}, last_step)
        if saving:
            learner.save(settings, {"step": step, "seconds": seconds})
        losses, clock = [], time.perf_counter()

    if done >= last_step:
        world.say("Nothing left to train: raise --epochs to go on, or remove the snapshot to start afresh.")
        _report(world, {"step": done, "epoch": done / per_epoch, "seconds": seconds, **assess()}, done)
    weights = {name: tensor.cpu().contiguous() for name, tensor in mean_model.state_dict().items()}
    content = {"format": MODEL_FORMAT, "about": dict(about), "model": weights}
    together(world, lambda: snapshot.write_atomically(MODEL_PATH, content) if world.rank == 0 else None)
    world.say(f"Saved {MODEL_PATH}")
    return mean_model
