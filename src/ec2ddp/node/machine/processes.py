"""Finding and ending every process of a run, orphans included, and no other."""

from __future__ import annotations

import contextlib
import glob
import os
import resource
import signal
import stat
import sys
import threading
import time
from typing import Callable, Iterable, NamedTuple

from ec2ddp.core import entry

MARKER = "EC2DDP_RUN_FOLDER"
KILL_WAIT_S = 5
BETWEEN_FILES_S = 3
# Some programs try to close every descriptor that could exist.
MAX_OPEN_FILES = 1 << 20
REAP_EVERY_S = 30
_PR_SET_CHILD_SUBREAPER = 36


class _Entry(NamedTuple):
    parent: int
    dead: bool


def set_limits(limits: dict[str, list[int]]) -> None:
    """Take the resource limits that the activation has changed, and allow many open files."""
    own = {
        name: list(resource.getrlimit(getattr(resource, name))) for name in limits if hasattr(resource, name)
    }
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = [max(soft, min(hard, MAX_OPEN_FILES) if hard >= 0 else MAX_OPEN_FILES), hard]
    for name, (low, high) in {
        "RLIMIT_NOFILE": most,
        **{n: limits[n] for n in own if limits[n] != own[n]},
    }.items():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(getattr(resource, name), (low, high))


def adopt_orphans() -> None:
    """Have descendants whose parent dies become this process's children, and so stay findable."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        threading.Thread(target=_reap_orphans, daemon=True).start()


def _reap_orphans() -> None:
    """Reap the dead children that nobody has claimed by a second look."""
    unclaimed: set[int] = set()
    while True:
        time.sleep(REAP_EVERY_S)
        dead = {pid for pid, entry in _table().items() if entry.dead and entry.parent == os.getpid()}
        for pid in dead & unclaimed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        unclaimed = dead


def _table() -> dict[int, _Entry]:
    if not os.path.exists("/proc/self/stat"):
        import subprocess

        with subprocess.Popen(["ps", "-axo", "pid=,stat=,ppid="], stdout=subprocess.PIPE, text=True) as ps:
            rows = [line.split() for line in ps.communicate(timeout=10)[0].splitlines()]
        return {int(r[0]): _Entry(int(r[2]), r[1][0] == "Z" or int(r[0]) == ps.pid) for r in rows}
    table = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            table[int(name)] = _Entry(int(parent), state == b"Z")
    return table


def _is_marked(pid: int, run_folder: str) -> bool:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return os.fsencode(f"{MARKER}={run_folder}") in file.read().split(b"\0")
    except OSError:
        return False


def of_run(run_folder: str, ancestor: int | None = None) -> set[int]:
    """Processes that carry the run's marker or descend from `ancestor`, and all below them."""
    parents = {pid: entry.parent for pid, entry in _table().items() if not entry.dead}
    found = {pid for pid, parent in parents.items() if parent == ancestor or _is_marked(pid, run_folder)}
    found -= entry.helpers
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


def parents_of(pids: set[int]) -> dict[int, int]:
    return {pid: entry.parent for pid, entry in _table().items() if pid in pids}


def children_of(pids: list[int]) -> list[int]:
    return [pid for pid, entry in _table().items() if entry.parent in pids and not entry.dead] if pids else []


def await_end(pids: list[int], grace_s: float, is_writing: Callable[[], bool]) -> None:
    """Wait until these have ended, or their grace is over and they have not been writing for a moment."""
    deadline, left = time.monotonic() + grace_s, set(pids)
    while left and time.monotonic() < deadline:
        left &= {pid for pid, entry in _table().items() if not entry.dead}
        if deadline - time.monotonic() < BETWEEN_FILES_S and is_writing():
            deadline = time.monotonic() + BETWEEN_FILES_S
        time.sleep(0.05 if left else 0)


def open_for_writing(pids: Iterable[int]) -> set[str]:
    """The files that these processes hold open for writing. Empty with no /proc."""
    found = set()
    for link in (link for pid in pids for link in glob.glob(f"/proc/{pid}/fd/*")):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:
                found.add(os.readlink(link))
    return found


def cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    """The processor time that each process has used. Empty with no /proc."""
    used = {}
    for pid in pids:
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            used[pid] = sum(map(int, file.read().rpartition(b")")[2].split()[11:13])) / os.sysconf(
                "SC_CLK_TCK"
            )
    return used


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode
