"""Whether NCCL uses a node's Elastic Fabric Adapters. Without its plugin, it takes sockets silently."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from typing import Mapping

from ec2ddp.core.files.documents import read_cache

DEVICES = "/sys/class/infiniband"
LOG_BYTES = 1 << 20
FALLBACK = (
    "NCCL has fallen back to sockets, so the nodes' EFA is unused. The job's PyTorch or image lacks "
    "aws-ofi-nccl, or a variable such as NCCL_NET or FI_PROVIDER turns it off. --nccl-debug shows why."
)
_PROVIDER = re.compile(r"Selected provider is (\w+)", re.IGNORECASE)
_NETWORK = re.compile(r"Using network (.+)\n")


def moved_bytes() -> dict[str, int | None]:
    """By adapter, the sum of its counters of bytes. None where the driver keeps none."""
    moved: dict[str, int | None] = {}
    for device in sorted(glob.glob(f"{DEVICES}/*")):
        # Some types list their NVLink controllers here too.
        if os.path.basename(os.path.realpath(f"{device}/device/driver")) == "efa":
            counters = glob.glob(f"{device}/ports/1/hw_counters/*_bytes")
            total = sum(read_cache(path, int) or 0 for path in counters)
            moved[os.path.basename(device)] = total if counters else None
    return moved


def logging_to(folder: str, env: Mapping[str, str]) -> dict[str, str]:
    """Variables with which NCCL writes down its choice. One who has asked for its log keeps that."""
    if env.get("NCCL_DEBUG", "").upper() not in ("", "VERSION") or "NCCL_DEBUG_FILE" in env:
        return {}
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": f"{folder}/nccl.%p.log"}


def logs(folder: str) -> list[str]:
    return glob.glob(f"{glob.escape(folder)}/nccl.*.log")


def chosen_network(path: str, start: int = 0) -> str | None:
    """The network that a log shows NCCL using, if any. The plugin can choose TCP too."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(start)
        text = file.read(LOG_BYTES).decode(errors="replace")
        if network := _NETWORK.search(text):
            provider = _PROVIDER.search(text)
            is_efa = provider and provider[1].lower() == "efa" and "libfabric" in network[1].lower()
            return "efa" if is_efa else "sockets"
    return None
