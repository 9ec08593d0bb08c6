"""What `doctor` asks of a node."""

from __future__ import annotations

import contextlib
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ec2ddp.core.rpc.server import Caller
from ec2ddp.node.machine import efa, facts, gpu_health

RENDEZVOUS_PORT = 29500
CONNECT_WAIT_S = 3
# A new disk is fetched from S3 block by block.
COLD_IMPORT_WAIT_S = 900

_listeners: list[socket.socket] = []


class Listener(NamedTuple):
    address: str
    ports: dict[str, int]


class Findings(NamedTuple):
    ports: dict[str, int]
    host_name: str
    resolves_to: str | None
    interfaces: dict[str, str]
    nccl: str | None
    gpu_processes: list[str]
    topology: str
    gpu_faults: list[str]


def clock(caller: Caller) -> float:
    return time.time()


def efa_counters(caller: Caller) -> dict[str, int | None]:
    return efa.moved_bytes()


def examine(caller: Caller, python: str, expected_gpus: int | None) -> Findings:
    """Describe the node, and listen on two ports for the other nodes to try."""
    ports = {}
    for kind, port in (("rendezvous", RENDEZVOUS_PORT), ("ephemeral", 0)):
        with contextlib.suppress(OSError):
            _listeners.append(socket.create_server(("", port), backlog=1024))
            ports[kind] = _listeners[-1].getsockname()[1]
    nccl = "import torch; print(torch.cuda.nccl.version() if torch.cuda.is_available() else '')"
    nccl = (facts.tool(python, "-c", nccl, wait_s=COLD_IMPORT_WAIT_S) or "").strip() if facts.gpus() else ""
    links = [facts.tool("nvidia-smi", *words) or "" for words in (("topo", "-m"), ("nvlink", "--status"))]
    name, busy = socket.gethostname(), facts.gpu_processes()
    return Findings(
        ports,
        name,
        facts.resolve_name(name),
        facts.interfaces(),
        nccl or None,
        busy,
        "".join(links),
        gpu_health.faults(expected_gpus),
    )


def reach(caller: Caller, peers: dict[str, Listener]) -> dict[str, dict[str, bool | None]]:
    """For each peer, whether ping and each of its ports get through. None where there is no ping."""

    def attempt(task: tuple[str, str]) -> bool | None:
        name, kind = task
        address = peers[name].address
        if kind == "ping":
            if not shutil.which("ping"):
                return None
            return facts.tool("ping", "-c", "1", "-W", str(CONNECT_WAIT_S), address) is not None
        try:
            socket.create_connection((address, peers[name].ports[kind]), CONNECT_WAIT_S).close()
        except OSError:
            return False
        return True

    tasks = [(name, kind) for name, peer in peers.items() for kind in ("ping", *peer.ports)]
    results: dict[str, dict[str, bool | None]] = {name: {} for name in peers}
    with ThreadPoolExecutor(64) as pool:
        for (name, kind), passed in zip(tasks, pool.map(attempt, tasks)):
            results[name][kind] = passed
    return results
