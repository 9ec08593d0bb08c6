"""Powers the host off at its deadline or when the cluster is idle, and passes on a spot notice.

It travels in the user data, runs as root from every boot, and needs no credentials and no other file.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import math
import os
import pwd
import select
import socket
import subprocess
import sys
import threading
import time
from typing import Any

STATUS_FILE = "/run/ec2ddp/guard.json"
# When the guard last ran, and whether it ended by powering off. At boot it is copied to LAST_BOOT_END.
LAST_SEEN = "/var/lib/ec2ddp/last-seen"
LAST_BOOT_END = "/run/ec2ddp/last-boot-end.json"
# Deleted at power-off, so that a host whose disk has filled up can still boot.
BALLAST = "/var/lib/ec2ddp/ballast"
# When AWS takes a spot node, and when it first advised moving off it.
NOTICE_FILE, ADVICE_FILE = "/run/ec2ddp/notice.json", "/run/ec2ddp/advice.json"
NOTICE_S = 120
PORT = 29399
POLL_S = 0.25
# The longest sleep. A datagram, as after new limits, ends it at once.
NAP_S = 10
# For the run to save its work and store it.
GRACE_S = 50
# A host that is started again after its deadline gets this long for `up` to bring a new one.
RESTART_WINDOW_S = 900
# Down for longer than this, a host was stopped, not rebooted.
REBOOT_S = 120


def read(path: str) -> Any:
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        return json.load(file)
    return None


def write(path: str, value: Any) -> None:
    with contextlib.suppress(OSError):  # A full disk must not stop the guard.
        with open(f"{path}.new", "w") as file:
            json.dump(value, file)
        os.chmod(f"{path}.new", 0o644)
        os.replace(f"{path}.new", path)


def is_held(lock: str) -> bool:
    with contextlib.suppress(FileNotFoundError), open(lock) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def active_runs(root: str) -> list[str]:
    return list(filter(is_held, glob.glob(f"{glob.escape(root)}/active/*.lock")))


def revive_supervisor(root: str) -> None:
    """After a reboot or a kill. It leaves its start script behind for as long as it has work."""
    script = f"{root}/queue/start"
    if os.path.exists(script) and not is_held(f"{root}/queue/alive.lock"):
        user = pwd.getpwuid(os.lstat(script).st_uid).pw_name
        subprocess.Popen(["runuser", "-u", user, "--", "sh", script], start_new_session=True)


def stop_runs(root: str, why: str) -> bool:
    """True while there are runs."""
    locks = active_runs(root)
    for lock in locks:
        if read(path := lock[: -len("lock")] + "stop") not in ("user", "deadline"):
            write(path, why)
    return bool(locks)


def has_login() -> bool:
    for table in glob.glob("/proc/net/tcp*"):
        with open(table) as rows:
            # Local port 22, state ESTABLISHED.
            if any(row[1].endswith(":0016") and row[3] == "01" for row in map(str.split, rows)):
                return True
    return False


def gpu_is_busy() -> bool:
    """Training that was started by hand, in tmux say, is not idleness."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        argv = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        words = subprocess.check_output(argv, timeout=10).split()
        if not all(map(bytes.isdigit, words)):  # Under MIG there is no figure, and any process counts.
            argv[1] = "--query-compute-apps=pid"
            return bool(subprocess.check_output(argv, timeout=10).strip())
        return any(map(int, words))
    return False


def watch_for_spot_notice(url: str, root: str) -> None:
    from urllib.request import ProxyHandler, Request, build_opener

    fetch = build_opener(ProxyHandler({})).open

    def ask(item: str) -> Any:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
        token = fetch(Request(f"{url}/latest/api/token", None, lifetime, method="PUT"), timeout=2).read()
        request = Request(
            f"{url}/latest/meta-data/{item}", None, {"X-aws-ec2-metadata-token": token.decode()}
        )
        return json.load(fetch(request, timeout=2))

    while True:
        with contextlib.suppress(Exception):  # 404 until there is one.
            write(NOTICE_FILE, ask("spot/instance-action").get("time"))
            stop_runs(root, "spot")
        with contextlib.suppress(Exception):
            write(ADVICE_FILE, ask("events/recommendations/rebalance").get("noticeTime"))
        time.sleep(2)


class Clock:
    """The time as the guard reads it and waits for it."""

    time, monotonic = staticmethod(time.time), staticmethod(time.monotonic)

    def sleep(self, seconds: float, *until_readable: socket.socket) -> None:
        select.select(until_readable, [], [], seconds)


class Guard:
    def __init__(self, settings: dict[str, Any], clock: Clock) -> None:
        self.clock = clock
        self.root = settings["root"]
        self.limits = settings["limits"]
        self.used = self.peer_running = self.clock.monotonic()
        self.looked, self.mark = 0.0, None
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        with contextlib.suppress(OSError):
            self.socket.bind(("", PORT))

    @property
    def look_every_s(self) -> float:
        return float(min(30, (self.limits["idle_s"] or 600) / 8))

    def reload(self) -> None:
        limits = read(f"{self.root}/limits.json")
        keys = ("deadline", "idle_s")
        if isinstance(limits, dict) and all(isinstance(limits.get(k, ""), (int, type(None))) for k in keys):
            self.limits = limits
        if read(STATUS_FILE) != self.limits:
            write(STATUS_FILE, self.limits)

    def share_activity(self, every_s: float) -> None:
        """A cluster is idle as a whole: a bastion has no run of its own, yet the nodes need it."""
        now = self.clock.monotonic()
        if now - self.looked >= every_s:
            running = bool(active_runs(self.root))
            # A command may have come and gone since the last look, but its agent has left a mark.
            mark = read(f"{self.root}/visited.json")
            if running or mark != self.mark or has_login():
                self.used = now
                self.tell_peers(b"run" if running else b"login")
            self.looked, self.mark = now, mark

    def listen(self) -> None:
        now = self.clock.monotonic()
        with contextlib.suppress(OSError):
            while True:
                if self.socket.recv(16) == b"run":
                    self.peer_running = now
                self.used = now

    def tell_peers(self, word: bytes) -> None:
        for peer in self.limits.get("peers", []):
            with contextlib.suppress(OSError):
                self.socket.sendto(word, (peer, PORT))

    def watch_gpu(self) -> None:
        while True:
            if self.limits["idle_s"] and gpu_is_busy():
                self.used = self.clock.monotonic()
                self.tell_peers(b"gpu")
            self.clock.sleep(min(60, (self.limits["idle_s"] or 600) / 4))

    def wait_for_limit(self) -> str:
        last_seen, powered_off = read(LAST_SEEN) or (None, False)
        if not os.path.exists(LAST_BOOT_END):
            write(LAST_BOOT_END, last_seen)
        was_stopped = powered_off or (last_seen and self.clock.time() - last_seen > REBOOT_S)
        not_before = self.clock.time() + RESTART_WINDOW_S if was_stopped else 0
        with contextlib.suppress(OSError):
            if was_stopped:  # Only a person's `up` lets the queue of a stopped cluster go on.
                os.unlink(f"{self.root}/queue/start")
        at_boot, noted = None, 0.0
        while True:
            with contextlib.suppress(Exception):  # Nothing here may keep the deadline from being checked.
                self.listen()  # First, because an unread word would end every sleep at once.
                self.reload()
                self.share_activity(self.look_every_s)
            at_boot = at_boot or self.limits
            deadline, idle_s = self.limits["deadline"], self.limits["idle_s"]
            due = max(deadline, not_before if self.limits == at_boot else 0) if deadline else math.inf
            if self.clock.time() >= due:
                return "deadline"
            if idle_s and self.clock.monotonic() - self.used >= idle_s:
                return "idle"
            if self.clock.time() - noted >= NAP_S:
                noted = self.clock.time()
                # Up past its deadline, it was woken. However short its next stop, that is no reboot.
                write(LAST_SEEN, (noted, noted > (deadline or math.inf)))
                with contextlib.suppress(Exception):
                    revive_supervisor(self.root)
            self.clock.sleep(max(0, min(NAP_S, self.look_every_s, due - self.clock.time())), self.socket)

    def let_runs_end(self) -> None:
        """The door waits for the nodes too, because they store their runs on it."""
        started = self.peer_running = self.clock.monotonic()
        with contextlib.suppress(Exception):
            while self.clock.monotonic() - started < GRACE_S:
                self.share_activity(0.5)
                self.listen()
                if not stop_runs(self.root, "deadline") and self.clock.monotonic() - self.peer_running > 2:
                    return
                self.clock.sleep(POLL_S)


def main() -> None:
    settings = json.loads(sys.argv[1])
    guard = Guard(settings, Clock())
    with contextlib.suppress(OSError), open(BALLAST, "wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, 32_000_000)
    threading.Thread(target=guard.watch_gpu, daemon=True).start()
    if settings["spot"]:
        arguments = (settings["metadata_url"], guard.root)
        threading.Thread(target=watch_for_spot_notice, args=arguments, daemon=True).start()
    why = guard.wait_for_limit()
    with contextlib.suppress(OSError):
        print(time.strftime("%F %T"), "powering off:", why, flush=True)
    guard.let_runs_end()
    with contextlib.suppress(OSError):
        os.unlink(BALLAST)
    write(LAST_SEEN, (time.time(), True))
    for argv in (["poweroff"], ["poweroff", "-f"]):
        subprocess.call(argv)
        time.sleep(120)


if __name__ == "__main__":
    main()
