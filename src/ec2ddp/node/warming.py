"""A detached process that reads PyTorch from a new disk, which AWS fetches from S3 block by block."""

from __future__ import annotations

import contextlib
import os

from . import environment
from .wire import NodeError


def main() -> None:
    with contextlib.suppress(NodeError):
        found = environment.find(None, None, None)
        if found["torch"]:
            os.execve(found["python"], [found["python"], "-c", "import torch"], found["env"])
