"""Finding and ending every process of a run, orphans included, and no other."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time

MARKER = "EC2DDP_RUN_FOLDER"
KILL_WAIT_S = 5
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Have descendants whose parent dies become this process's children, and so stay findable."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _parents() -> dict[int, int]:
    """The parent of each process that is not yet dead."""
    if not os.path.exists("/proc/self/stat"):
        import subprocess

        with subprocess.Popen(["ps", "-axo", "pid=,ppid=,stat="], stdout=subprocess.PIPE, text=True) as ps:
            rows = [line.split() for line in ps.communicate(timeout=10)[0].splitlines()]
        return {int(row[0]): int(row[1]) for row in rows if row[2][0] != "Z" and int(row[0]) != ps.pid}
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(name)] = int(parent)
    return parents


def _is_marked(pid: int, run_folder: str) -> bool:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return os.fsencode(f"{MARKER}={run_folder}") in file.read().split(b"\0")
    except OSError:
        return False


def of_run(run_folder: str, ancestor: int | None = None) -> set[int]:
    """Processes that carry the run's marker or descend from `ancestor`, and all below them."""
    parents = _parents()
    found = {pid for pid, parent in parents.items() if parent == ancestor or _is_marked(pid, run_folder)}
    while True:
        children = {pid for pid, parent in parents.items() if parent in found} - found
        if not children:
            return found - {os.getpid()}
        found |= children


def kill_run(run_folder: str, ancestor: int | None = None) -> set[int]:
    """SIGKILL until nothing is left. Returns what would not die, such as a process stuck in a driver."""
    deadline = time.monotonic() + KILL_WAIT_S
    while True:
        pids = of_run(run_folder, ancestor)
        if not pids or time.monotonic() > deadline:
            return pids
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def terminate_groups(pids: list[int]) -> None:
    groups = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            groups.add(os.getpgid(pid))
    for group in groups - {os.getpgrp()}:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGTERM)


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode
