"""What the commands and Python programs share. docs/python-api.md says which of it is stable.

Each module loads on first use, as in `api.runs.find_runs`, so that a command pays only for what it needs.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["account", "clusters", "costs", "live", "reports", "runs", "schedulers"]

if TYPE_CHECKING:
    from ec2ddp.api import account, clusters, costs, live, reports, runs, schedulers
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")
