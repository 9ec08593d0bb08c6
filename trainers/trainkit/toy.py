"""The problem of the four simple trainers: a small network learns a fixed, noisy function."""

from __future__ import annotations

import argparse
import time

import ec2ddp_job
import torch
from torch import nn

from trainkit import flags, metrics, snapshot
from trainkit.replicas import replicate, syncing
from trainkit.world import World, summed

SAMPLES = 2048
FEATURES = 20
SETTINGS = {"model": "toy"}


def parser(description: str | None, *batch_size_aliases: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = result.add_argument
    add("total_epochs", nargs="?", type=flags.count, default=50, help="epochs in all (default 50)")
    add("save_every", nargs="?", type=flags.count, default=10, help="epochs between snapshots (default 10)")
    names = ("--batch-size", "--batch_size", *batch_size_aliases)
    add(*names, type=flags.count, default=32, help="samples per process and pass (default 32)")
    return result


def make_data(samples: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(samples, FEATURES, generator=generator)
    hidden = torch.tanh(inputs @ torch.randn(FEATURES, 4, generator=generator) / FEATURES**0.5)
    return inputs, hidden.sum(1, keepdim=True) + 0.05 * torch.randn(samples, 1, generator=generator)


def train(world: World, args: argparse.Namespace, resume: bool, accumulation: int = 1) -> None:
    """The result depends on the global batch, not on how ranks and accumulation divide it."""
    torch.set_num_threads(1)  # for tensors this small, threads only wait for each other
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 1)).to(world.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    global_batch = args.batch_size * accumulation * world.size
    inputs, targets = (tensor.to(world.device) for tensor in make_data(max(SAMPLES, global_batch)))
    steps_per_epoch = len(inputs) // global_batch

    done = step = 0
    saved = snapshot.load(world, SETTINGS, ["model", "optimizer", "epoch", "step"]) if resume else None
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done, step = saved["epoch"], saved["step"]
        world.say(f"Resuming from {snapshot.PATH} after epoch {done}")
        if done >= args.total_epochs:
            world.say(f"Nothing left to train: ask for more than {done} epochs to go on.")
    replica = replicate(model, inputs[:2]) if world.size > 1 else model

    ec2ddp_job.set_steps(step + max(0, args.total_epochs - done) * steps_per_epoch, step)
    for epoch in range(done + 1, args.total_epochs + 1):
        started = time.perf_counter()
        order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
        batches = order[: steps_per_epoch * global_batch].view(steps_per_epoch, world.size, accumulation, -1)
        total = torch.zeros((), device=world.device)
        for passes in batches[:, world.rank].to(world.device):
            optimizer.zero_grad()
            for number, batch in enumerate(passes, 1):
                with syncing(replica, now=number == accumulation):
                    loss = nn.functional.mse_loss(replica(inputs[batch]), targets[batch]) / accumulation
                    torch.autograd.backward(loss)
                total += loss.detach()
            optimizer.step()
            step += 1

        mean_loss = summed(world, total.item())[0] / (steps_per_epoch * world.size)
        speed = batches.numel() / (time.perf_counter() - started)
        world.say(f"epoch {epoch}/{args.total_epochs}  step {step}  loss {mean_loss:.6f}")
        if world.rank == 0:
            metrics.append(step=step, epoch=epoch, loss=mean_loss, samples_per_second=speed)
        if ec2ddp_job.should_save() or epoch % args.save_every == 0 or epoch == args.total_epochs:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            snapshot.save(world, SETTINGS, {**state, "epoch": epoch, "step": step})
            world.say(f"Saved {snapshot.PATH} after epoch {epoch}")
