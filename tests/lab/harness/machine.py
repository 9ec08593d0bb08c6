"""One host as the daemon holds it: a disk, and while it is on, namespaces and a process 1."""

import contextlib
import fcntl
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.lab.harness import network, web
from tests.lab.harness.disks import GUEST, image_mounts
from tests.lab.harness.kernel import NetNamespace
from tests.lab.harness.processes import wait_until
from tests.lab.harness.requirements import SYSTEM_PATH

API_PORT, METADATA_PORT = 8443, 8169
CREDENTIALS = "/latest/meta-data/iam/security-credentials/"
POWER_OFF_STATUS, REBOOT_STATUS = 10, 11
BOOTED, CONSOLE = "var/lib/lab-booted", "var/log/console.log"
# Root on a host must not be able to reboot this machine, set its clock or reach its devices.
CAPABILITIES = "-sys_boot,-sys_time,-sys_module,-sys_rawio,-mknod"
BOOT_SLOTS = Path("/run/lock/ec2ddp-lab")


def take_boot_slot():
    """Waits for one of the slots that all labs on this machine share. Closing it frees it."""
    BOOT_SLOTS.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        for number in range(2 * len(os.sched_getaffinity(0))):
            slot = open(BOOT_SLOTS / str(number), "w")  # noqa: SIM115
            try:
                fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return slot
            except BlockingIOError:
                slot.close()
        time.sleep(0.1)
    raise TimeoutError(f"other labs have held every lock in {BOOT_SLOTS} for five minutes")


class Machine:
    def __init__(self, fleet, name, hostname, address, image, prepare_disk):
        self.fleet, self.name, self.hostname, self.address = fleet, name, hostname, address
        self.image, self.prepare_disk = image, prepare_disk
        self.mounts = image_mounts(image)
        self.on_power_off = lambda: None
        self.lock = threading.RLock()
        self.disk = self.init = self.namespace = self.public_ip = self.notice = self.advice = None
        self.firewall = ""
        self.destroyed = self.with_docker = False
        self.dockerd = None
        self.token = secrets.token_urlsafe()

    def start(self, public_ip):
        with self.lock:
            if self.init or self.destroyed:
                return
            if not self.disk:
                disk = self.fleet.disks.create(self.name, self.image, self.fleet.quick_start)
                self.prepare_disk(disk)
                self.disk = disk
            self.public_ip, self.namespace = public_ip, NetNamespace()
            if self.firewall:
                self.nft(self.firewall)
            self.port = self.fleet.network.plug(self.namespace, self.address, public_ip)
            self.listeners = []
            # The API is on loopback too, so that the laptop's URL for it works here.
            for port, respond in {
                METADATA_PORT: self.answer_metadata,
                API_PORT: self.fleet.answer_api,
            }.items():
                self.listeners.append(self.namespace.call(socket.create_server, ("127.0.0.1", port)))
                web.serve(self.listeners[-1], respond)
            argv = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child"]
            argv += ["bash", GUEST / "init", self.disk, self.hostname, *sum(self.mounts, ())]
            env = {"PATH": SYSTEM_PATH, "LAB_CAPABILITIES": CAPABILITIES}
            env["LAB_SSHD"] = "yes" if self.fleet.sshd_works else "no"
            env["LAB_NVME"] = "yes" if self.fleet.nvme else ""
            self.with_docker |= self.fleet.with_docker
            env["LAB_DOCKER"] = "yes" if self.with_docker else "no"
            with open(self.disk / CONSOLE, "a") as console:
                self.init = self.namespace.call(
                    subprocess.Popen, argv, env=env, stdin=subprocess.PIPE, stdout=console, stderr=console
                )
            threading.Thread(target=self.watch, args=[self.init], daemon=True).start()
            if self.with_docker:
                self.dockerd = self.fleet.docker.start_daemon(self)

    def start_docker(self):
        self.wait_booted()
        with self.lock:
            self.with_docker = True
            dockerd = self.dockerd = self.dockerd or self.fleet.docker.start_daemon(self)
        dockerd.wait_ready()

    def start_in_turn(self, public_ip):
        """Boot only a few at once: dozens would starve the API and the command that is being tested."""
        slot = take_boot_slot()

        def release_when_booted():
            with contextlib.suppress(AssertionError):  # a boot that is stuck must not hold up the others
                wait_until(lambda: not self.init or self.booted_pid(), timeout=10)
            slot.close()

        try:
            self.start(public_ip)
        finally:
            threading.Thread(target=release_when_booted, daemon=True).start()

    def watch(self, init):
        status = init.wait()
        with self.lock:
            if self.init is not init:
                return
            self.stop()
            if status == REBOOT_STATUS:
                self.start(self.public_ip)
                return
            if status != POWER_OFF_STATUS:
                print(f"{self.name} crashed:", (self.disk / CONSOLE).read_text()[-2000:], file=sys.stderr)
        self.on_power_off()

    def stop(self, abruptly=False):
        """Shut down in good order, or else lose the cable first so that no peer is told."""
        with self.lock:
            init, self.init = self.init, None
            if not init:
                return
            if not abruptly:
                init.stdin.close()
                init.wait(60)
            self.fleet.network.unplug(self.port, self.address, self.public_ip)
            init.kill()
            init.wait()
            init.stdin.close()
            if self.dockerd:
                self.dockerd.clean_up()
                self.dockerd = None
            for listener in self.listeners:
                web.stop(listener)
            self.namespace.close()
            self.namespace = None
            (self.disk / BOOTED).unlink(missing_ok=True)

    def destroy(self, abruptly=False):
        with self.lock:
            self.destroyed = True
            self.stop(abruptly)
            if self.disk:
                self.fleet.disks.delete(self.disk)
                self.disk = None

    def reboot(self):
        with self.lock:
            self.stop()
            self.start(self.public_ip)

    def wait_booted(self, timeout=120):
        """Wait until sshd has been started, and return the pid whose namespaces are the host's."""

        return wait_until(self.booted_pid, timeout, f"{self.name} to boot")

    def booted_pid(self):
        with self.lock:
            assert not self.destroyed, f"{self.name} is terminated"
            return self.init and (self.disk / BOOTED).exists() and self.init.pid

    def disk_path(self):
        if not self.disk:
            self.wait_booted()
        return self.disk

    def readdress(self, public_ip):
        with self.lock:
            if self.init:
                self.fleet.network.translate("delete", self.address.ip, self.public_ip)
                self.fleet.network.translate("add", self.address.ip, public_ip)
            self.public_ip = public_ip

    def current_public_ip(self):
        return self.public_ip if self.init else None

    def set_firewall(self, rules):
        if rules != self.firewall:
            with self.lock:
                self.firewall = rules
                if self.namespace:
                    self.nft(rules)

    def nft(self, rules):
        self.namespace.command("nft", "-f", "-", input=rules + "\n")

    def shape(self, mbit, burst_kb):
        network.shape(self.namespace, network.HOST_INTERFACE, mbit, burst_kb)

    def bytes_sent(self):
        return network.bytes_sent(self.namespace, network.HOST_INTERFACE)

    def spot_notice(self, seconds):
        moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))
        self.notice = json.dumps({"action": "terminate", "time": moment})

    def recommend_rebalance(self):
        self.advice = json.dumps({"noticeTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())})

    def answer_metadata(self, method, path, headers, _body):
        if path == "/latest/api/token":
            lifetime = headers.get("X-aws-ec2-metadata-token-ttl-seconds", "")
            valid = method == "PUT" and lifetime.isdigit() and 0 < int(lifetime) <= 21600
            return (200, "text/plain", self.token) if valid else (400, "text/plain", "")
        if headers.get("X-aws-ec2-metadata-token") != self.token:
            return 401, "text/plain", ""
        items = {
            "/latest/meta-data/instance-id": self.name,
            "/latest/meta-data/local-ipv4": str(self.address.ip),
            "/latest/meta-data/spot/instance-action": self.notice,
            "/latest/meta-data/events/recommendations/rebalance": self.advice,
        }
        if path.startswith(CREDENTIALS):
            for role, credentials in self.fleet.credentials(self.name).items():
                items |= {CREDENTIALS: role, CREDENTIALS + role: json.dumps(credentials)}
        return (200, "text/plain", items[path]) if items.get(path) else (404, "text/plain", "")
