"""What `doctor` and `status --watch` ask of a node."""

from __future__ import annotations

import contextlib
import glob
import json
import math
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import facts
from .serving import Caller

RENDEZVOUS_PORT = 29500
CONNECT_WAIT_S = 3
METRICS_TAIL_BYTES = 256 * 1024

_listeners: list[socket.socket] = []


def identify(caller: Caller) -> dict[str, Any]:
    return {"address": facts.own_address(), "time": time.time()}


def examine(caller: Caller, python: str) -> dict[str, Any]:
    """Also listens on the usual rendezvous port and a random one, for the other nodes to try."""
    ports = {}
    for kind, port in (("rendezvous", RENDEZVOUS_PORT), ("ephemeral", 0)):
        with contextlib.suppress(OSError):
            _listeners.append(socket.create_server(("", port), backlog=1024))
            ports[kind] = _listeners[-1].getsockname()[1]
    nccl = "import torch; print(torch.cuda.nccl.version() if torch.cuda.is_available() else '')"
    has_gpus = bool(facts.gpus())
    return {
        "ports": ports,
        "host_name": facts.host_name(),
        "interfaces": facts.interfaces(),
        "nccl": ((facts.tool(python, "-c", nccl) or "").strip() or None) if has_gpus else None,
        "gpu_processes": facts.gpu_processes(),
        "topology": facts.tool("nvidia-smi", "topo", "-m"),
        "nvlink": facts.tool("nvidia-smi", "nvlink", "--status"),
    }


def reach(caller: Caller, peers: dict[str, dict[str, Any]]) -> dict[str, dict[str, bool | None]]:
    """For each peer, whether ping and each of its ports get through. None where there is no ping."""

    def attempt(task: tuple[str, str]) -> bool | None:
        name, kind = task
        address = peers[name]["address"]
        if kind == "ping":
            if not shutil.which("ping"):
                return None
            return facts.tool("ping", "-c", "1", "-W", str(CONNECT_WAIT_S), address) is not None
        try:
            socket.create_connection((address, peers[name]["ports"][kind]), CONNECT_WAIT_S).close()
        except OSError:
            return False
        return True

    tasks = [(name, kind) for name, peer in peers.items() for kind in ("ping", *peer["ports"])]
    results: dict[str, dict[str, bool | None]] = {name: {} for name in peers}
    with ThreadPoolExecutor(64) as pool:
        for (name, kind), passed in zip(tasks, pool.map(attempt, tasks)):
            results[name][kind] = passed
    return results


def sample(caller: Caller, address: str, run: str | None) -> dict[str, Any]:
    quiet_s, losses = None, []
    if run:
        paths = caller.root.run(run)
        with contextlib.suppress(OSError):
            if os.path.getsize(paths.log):
                quiet_s = time.time() - os.path.getmtime(paths.log)
        losses = _losses(paths.work)
    return {
        "gpus": facts.gpus(),
        "network_bytes": facts.network_bytes(facts.interface_of(address)),
        "clock_s": time.monotonic(),
        "quiet_s": quiet_s,
        "losses": losses,
    }


def _losses(work: str) -> list[float]:
    """The most recent ones in metrics.jsonl, in the working folder or one below it."""
    losses = []
    for path in [
        *glob.glob(f"{glob.escape(work)}/metrics.jsonl"),
        *glob.glob(f"{glob.escape(work)}/*/metrics.jsonl"),
    ][:1]:
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - METRICS_TAIL_BYTES))
            for line in file:
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    losses.append(float(json.loads(line)["loss"]))
    return list(filter(math.isfinite, losses))
