"""From a training script to multi-node PyTorch on EC2, and back to a zero bill.

The names in `__all__` are the stable API. They load on first use, so that the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ec2ddp.api.account import init_account as init_account, remove_account as remove_account
    from ec2ddp.api.clusters import (
        choices as choices,
        connect as connect,
        down as down,
        ls as ls,
        run as run,
        run_detached as run_detached,
        up as up,
    )
    from ec2ddp.api.costs import cost_history as cost_history, estimate as estimate, rank_gpus as rank_gpus
    from ec2ddp.api.live import LiveCluster as LiveCluster
    from ec2ddp.api.reports import (
        compare as compare,
        fetch_metrics as fetch_metrics,
        tensorboard as tensorboard,
    )
    from ec2ddp.api.runs import cluster_for as cluster_for, open_runs as open_runs
    from ec2ddp.api.schedulers import Submission as Submission, submit as submit, submitted as submitted
    from ec2ddp.console import Console as Console
    from ec2ddp.core.run.info import RunInfo as RunInfo
    from ec2ddp.errors import Ec2ddpError as Ec2ddpError, UsageError as UsageError
    from ec2ddp.model.cluster import Cluster as Cluster, Host as Host
    from ec2ddp.settings.cluster import ClusterSpec as ClusterSpec, Target as Target
    from ec2ddp.settings.job import Job as Job
    from ec2ddp.settings.resources import Resources as Resources

__version__ = "0.2.0"

_OFFERED = {
    "api.account": "init_account remove_account",
    "api.clusters": "LiveCluster choices connect down ls run run_detached up",
    "api.costs": "cost_history estimate rank_gpus",
    "api.reports": "compare fetch_metrics tensorboard",
    "api.runs": "cluster_for open_runs",
    "api.schedulers": "Submission submit submitted",
    "console": "Console",
    "errors": "Ec2ddpError UsageError",
    "model.cluster": "Cluster Host",
    "core.run.info": "RunInfo",
    "settings.cluster": "ClusterSpec Target",
    "settings.job": "Job",
    "settings.resources": "Resources",
}
_HOMES = {name: home for home, names in _OFFERED.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ec2ddp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ec2ddp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    """List the names that are not loaded yet too, for a notebook's completion."""
    return [*__all__, "__version__"]
