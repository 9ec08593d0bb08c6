"""A lab host, as a test sees it."""

import contextlib
import os
import subprocess
from pathlib import PurePosixPath

from tests.lab.harness.disks import UBUNTU
from tests.lab.harness.machine import CAPABILITIES
from tests.lab.harness.network import HOST_INTERFACE
from tests.lab.harness.processes import NAMESPACES, finish, popen_inside
from tests.lab.harness.requirements import SYSTEM_PATH


class Host:
    """`name` is an instance id, or a plain host's host name. What needs a live host waits for its boot."""

    interface = HOST_INTERFACE

    def __init__(self, lab, name):
        self._lab, self.name = lab, name
        self.private_ip = lab._ask("fleet.private_ip", name)

    def __repr__(self):
        return f"<Host {self.name} {self.private_ip}>"

    def _ask(self, method, *arguments):
        return self._lab._ask(f"{self.name}.{method}", *arguments)

    @property
    def public_ip(self):
        """The address that the laptop dials; None while the host is off."""
        return self._ask("current_public_ip")

    def wait_booted(self, timeout=120):
        """Wait until cloud-init's first stage has run and sshd has been started."""
        self._ask("wait_booted", timeout)

    def popen(self, shell_command, user="ubuntu", env=None, **options):
        """Start a bash command in the user's home folder, not through sshd. Options are Popen's."""
        folder = self._lab._inside(f"/proc/{self._ask('wait_booted')}/ns")
        home = "/root" if user == "root" else "/home/ubuntu" if user == "ubuntu" else "/"
        identity = [f"--reuid={user}", f"--regid={user}", "--init-groups", f"--bounding-set={CAPABILITIES}"]
        basics = {"PATH": SYSTEM_PATH, "HOME": home, "USER": user, "LOGNAME": user, "LANG": "C.UTF-8"}
        return popen_inside(
            {option: folder / file for option, file in NAMESPACES.items()},
            ["bash", "--norc", "-c", shell_command],
            home,
            prefix=["/usr/bin/setpriv", *identity],
            env=basics | (env or {}),
            **options,
        )

    def run(self, shell_command, user="ubuntu", check=True, env=None, input=None, timeout=120):
        """Like `popen`, but wait and return a CompletedProcess."""
        __tracebackhide__ = True
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        return finish(self.popen(shell_command, user, env, stdin=stdin), input, timeout, check)

    def path(self, absolute):
        """A Path into the host's disk, also while it is stopped.

        /run, /dev/shm and a shared folder are not on the disk. Files made this way belong to root (see
        `write`), and an absolute symbolic link leads out to this machine.
        """
        return self._lab._inside(self._ask("disk_path")) / PurePosixPath(absolute).relative_to("/")

    def write(self, absolute, content, mode=0o644):
        """Write text or bytes to the disk. The file and any new folders belong to ubuntu."""
        path = self.path(absolute)
        created = [path, *(parent for parent in path.parents if not parent.exists())]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(mode)
        for each in created:
            os.chown(each, UBUNTU, UBUNTU)
        return path

    def start_docker(self):
        """Give the host a dockerd of its own, which ubuntu may use, and wait until it answers.

        Containers need `--network host` or `none`. After a reboot it runs again, but has no images.
        """
        self._ask("start_docker")

    def reboot(self):
        """Shut down and boot again, with the same addresses. Returns once booted."""
        self._ask("reboot")
        self.wait_booted()

    def vanish(self):
        """Terminate the host without a FIN or RST to any peer."""
        self._ask("destroy", True)
        self._lab._ask("account.lose", self.name)

    def spot_notice(self, seconds=120):
        """Publish the interruption notice in the host's metadata. Follow it with `vanish`."""
        self._ask("spot_notice", seconds)

    def recommend_rebalance(self):
        """Publish a rebalance recommendation in the host's metadata."""
        self._ask("recommend_rebalance")

    def shape(self, mbit, burst_kb=256):
        """Limit what the host sends until its next boot; None lifts the limit. A burst passes at once."""
        self.wait_booted()
        self._ask("shape", mbit, burst_kb)

    def bytes_sent(self):
        """Bytes sent on the host's interface since it booted."""
        self.wait_booted()
        return self._ask("bytes_sent")

    def ssh_logins(self):
        """How many logins sshd has accepted, over all boots."""
        with contextlib.suppress(FileNotFoundError):
            return self.path("/var/log/auth.log").read_text().count("Accepted ")
        return 0

    def nft(self, rules):
        """Load an nftables script until the next boot. The security groups are `table ip groups`.

        For example: "table ip fault { chain c { type filter hook input priority 0; tcp dport 80 drop; }; }"
        """
        self.wait_booted()
        self._ask("nft", rules)
