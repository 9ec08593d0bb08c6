"""From a training script to multi-node PyTorch on EC2, and back to a zero bill.

The names in `__all__` are the stable API. They load on first use, so that the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ec2ddp.api import LiveCluster, connect, down, run, up
    from ec2ddp.batch.resources import Resources
    from ec2ddp.batch.submission import Submission, submit, submitted
    from ec2ddp.cluster import Cluster, Host
    from ec2ddp.console import Console
    from ec2ddp.errors import Ec2ddpError, UsageError
    from ec2ddp.estimates import estimate
    from ec2ddp.job import Job
    from ec2ddp.listing import ls
    from ec2ddp.report.comparing import compare
    from ec2ddp.runs import RunInfo
    from ec2ddp.spec import ClusterSpec, Target

__version__ = "0.1.0"
__all__ = [
    "Cluster",
    "ClusterSpec",
    "Console",
    "Ec2ddpError",
    "Host",
    "Job",
    "LiveCluster",
    "Resources",
    "RunInfo",
    "Submission",
    "Target",
    "UsageError",
    "compare",
    "connect",
    "down",
    "estimate",
    "ls",
    "run",
    "submit",
    "submitted",
    "up",
]


_HOMES = {
    **dict.fromkeys(("LiveCluster", "connect", "down", "run", "up"), "api"),
    **dict.fromkeys(("Cluster", "Host"), "cluster"),
    **dict.fromkeys(("Ec2ddpError", "UsageError"), "errors"),
    **dict.fromkeys(("ClusterSpec", "Target"), "spec"),
    **dict.fromkeys(("Submission", "submit", "submitted"), "batch.submission"),
    "compare": "report.comparing",
    "Console": "console",
    "estimate": "estimates",
    "Job": "job",
    "ls": "listing",
    "Resources": "batch.resources",
    "RunInfo": "runs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ec2ddp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ec2ddp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    """For a notebook's completion."""
    return [*__all__, "__version__"]
