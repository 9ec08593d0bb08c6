"""What a job may tell ec2ddp. Outside ec2ddp, it does nothing."""

import sys

__all__ = ["set_steps", "should_save", "step"]


def step() -> None:
    """Count one step of a job that has no PyTorch optimizer, or that replays it in a CUDA graph.

    Call it on every rank, where no checkpoint is half written. It may wait while ec2ddp notes the files.
    """
    loaded = sys.modules.get("ec2ddp_probe.rank")
    if loaded:
        loaded.probe.own_step()


def should_save() -> bool:
    """Whether to write a checkpoint now, as after a spot notice. It is true on all ranks in the same step.

    Call it on every rank, after each step. In a job with no optimizer, the call counts as the step.
    """
    loaded = sys.modules.get("ec2ddp_probe.rank")
    return bool(loaded and loaded.probe.safely(loaded.probe.should_save))


def set_steps(total: int, done: int = 0) -> None:
    """Say how many steps the job takes in all, and how many its checkpoint had, in place of `--steps`."""
    loaded = sys.modules.get("ec2ddp_probe.rank")
    if loaded:
        loaded.probe.framework = lambda: (done, total)
