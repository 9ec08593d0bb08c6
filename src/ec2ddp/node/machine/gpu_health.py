"""Whether a node's GPUs are all there and sound."""

from __future__ import annotations

import re
import shutil
import time
from collections import Counter
from typing import Callable

from ec2ddp.core.parallel import wait_until
from ec2ddp.node.machine import facts

# The Xids that Amazon EKS's node monitoring agent takes for faults of the node. Others, such as 13 and 31,
# are a program's own.
HARDWARE_XIDS = {
    46, 48, 54, 62, 63, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 142, 143, 151, 155, 156, 158,
}  # fmt: skip
FIRST_MINUTES_S = 300
_FABRIC_STARTING = re.compile(r"Fabric\s+State\s*: In Progress")
_XID = re.compile(r"NVRM: Xid \(([^)]*)\): (\d+)")


def has_driver() -> bool:
    return bool(shutil.which("nvidia-smi"))


def await_start(note: Callable[[str], None]) -> None:
    """In a host's first minutes, nvidia-smi may be slow, and CUDA fails until the GPUs' fabric is ready."""

    def is_starting() -> bool:
        report = facts.tool("nvidia-smi", "-q")
        is_new = time.monotonic() < FIRST_MINUTES_S  # On Linux it counts from the boot.
        if report is None:
            return is_new
        state = facts.tool("systemctl", "show", "-p", "ActiveState", "nvidia-fabricmanager") if is_new else ""
        return bool(_FABRIC_STARTING.search(report)) or "=activating" in (state or "")

    if is_starting():
        note("waiting for the GPUs to be ready")
        wait_until(lambda: not is_starting(), FIRST_MINUTES_S, 1)


def faults(expected: int | None) -> list[str]:
    """What has gone wrong since the boot. Each changes its wording if it happens again."""
    if not has_driver():
        return []
    found = len(facts.gpus())
    if not found:
        missing = ["nvidia-smi fails, hangs or finds no GPU"]
    else:
        missing = [f"nvidia-smi finds {found} of its {expected} GPUs"] if found < (expected or 0) else []
    return [*missing, *_xids(), *(_memory_errors() if found else [])]


def _xids() -> list[str]:
    # Ubuntu keeps dmesg for root, but lets the login user read the journal.
    log = facts.tool("dmesg") or facts.tool("journalctl", "--dmesg", "--quiet", "--grep", "NVRM: Xid") or ""
    seen = Counter((int(xid), device) for device, xid in _XID.findall(log) if int(xid) in HARDWARE_XIDS)
    return [
        f"Xid {xid} on {device}" + (f" ({n} times)" if n > 1 else "") for (xid, device), n in seen.items()
    ]


def _memory_errors() -> list[str]:
    query = "--query-gpu=ecc.errors.uncorrected.volatile.total"
    counts = (facts.tool("nvidia-smi", query, "--format=csv,noheader,nounits") or "").splitlines()
    return [
        f"GPU {index} has {int(text)} uncorrected ECC errors"
        for index, text in enumerate(counts)
        if text.strip().isdecimal() and int(text)
    ]
