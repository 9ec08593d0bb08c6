"""What a job may tell ec2ddp. Outside ec2ddp, it does nothing."""

import sys

__all__ = ["step"]


def step() -> None:
    """Count one step of a job that has no PyTorch optimizer, or that replays it in a CUDA graph.

    Call it on every rank, where no checkpoint is half written. It may wait while ec2ddp notes the files.
    """
    loaded = sys.modules.get("ec2ddp_probe.rank")
    if loaded:
        loaded.probe.own_step()
