"""What a node can tell about itself: GPUs, network and disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import struct
import subprocess
import sys
from typing import Any, NamedTuple, Sequence

from ec2ddp.core.rpc.server import Caller

TOOL_WAIT_S = 20
UNREAL_INTERFACES = ("lo", "docker", "virbr", "br-")
_SIOCGIFADDR = 0x8915


def capture(argv: Sequence[str], wait_s: float, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a program with no input, and keep its output as text."""
    null = subprocess.DEVNULL
    return subprocess.run(argv, stdin=null, capture_output=True, errors="replace", timeout=wait_s, **options)


def tool(*argv: str, wait_s: float = TOOL_WAIT_S, apart: bool = False) -> str | None:
    """A program's output, or None if it is missing, fails or hangs. `apart` gives it its own session."""
    try:
        done = capture(argv, wait_s, start_new_session=apart)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout


class Gpu(NamedTuple):
    name: str
    busy_percent: int
    used_mib: int
    total_mib: int


def _query(question: str) -> list[list[str]]:
    table = tool("nvidia-smi", f"--query-{question}", "--format=csv,noheader,nounits") or ""
    return [[cell.strip() for cell in row.split(",")] for row in table.splitlines() if "," in row]


def gpus() -> list[Gpu]:
    rows = _query("gpu=name,utilization.gpu,memory.used,memory.total")
    return [Gpu(name, *(int(n) if n.isdecimal() else 0 for n in numbers[-3:])) for name, *numbers in rows]


def gpu_processes() -> list[str]:
    rows = _query("compute-apps=pid,used_memory,process_name")
    return [f"pid {pid} ({','.join(name)}) holds {mib} MiB" for pid, mib, *name in rows]


def interfaces() -> dict[str, str]:
    """Each interface's IPv4 address."""
    if sys.platform != "linux":
        return {"lo0": "127.0.0.1"}
    import fcntl

    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found


def own_address(caller: Caller) -> str:
    """The address at which SSH reached this host, or else that of its first real interface."""
    addresses = interfaces()
    reached_at = [*os.environ.get("SSH_CONNECTION", "").split()[2:3], ""][0]
    real = [ip for name, ip in addresses.items() if not name.startswith(UNREAL_INTERFACES)]
    if reached_at in addresses.values() and not reached_at.startswith("127."):
        return reached_at
    return real[0] if real else "127.0.0.1"


def interface_of(address: str) -> str | None:
    return next((name for name, ip in interfaces().items() if ip == address), None)


def network_bytes(interface: str | None) -> list[int] | None:
    """The bytes that an interface has received and sent so far."""
    with contextlib.suppress(OSError), open("/proc/net/dev") as table:
        for row in table:
            name, _, counters = row.partition(":")
            if name.strip() == interface:
                return [int(counters.split()[0]), int(counters.split()[8])]
    return None


def free_bytes(folder: str) -> int:
    os.makedirs(folder, exist_ok=True)
    return shutil.disk_usage(folder).free


def resolve_name(name: str) -> str | None:
    with contextlib.suppress(OSError):
        return socket.gethostbyname(name)
    return None
