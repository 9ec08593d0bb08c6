"""The user's own SSH config on the way to EC2. OpenSSH reads it, and says which proxy applies."""

import re
import select
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from ec2ddp.core import entry
from ec2ddp.errors import Ec2ddpError, HostError, ProxyError

# Session Manager takes several seconds to open a tunnel.
GREETING_WAIT_S = 30
_NOT_RUNNABLE = (126, 127)


def with_own_config(first: str = "") -> str:
    """Config text in which the user's and the system's settings follow these.

    `Match final` has ssh read it all again with the host's address, so `Host 10.*` applies as an alias does.
    """
    return f'{first}\nMatch final all\nMatch all\nInclude "{Path.home()}/.ssh/config" /etc/ssh/ssh_config\n'


def proxy_for(alias: str, address: str, config: str = "") -> str | None:
    """The shell text that connects to a host's port 22, if any. A jump host is looked up in `config`."""
    if not shutil.which("ssh"):
        return None
    with tempfile.NamedTemporaryFile("w") as own:
        own.write(with_own_config())
        own.flush()
        argv = ["ssh", "-G", "-F", own.name, f"-oHostName={address}", "-p22", alias]
        try:
            asked = subprocess.run(
                argv, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=GREETING_WAIT_S
            )
        except subprocess.TimeoutExpired:
            raise Ec2ddpError(
                "ssh takes too long to read ~/.ssh/config. Check its `Match exec` lines."
            ) from None
    if asked.returncode:
        raise Ec2ddpError(f"ssh cannot read your config. Mend this, and try again:\n{asked.stderr.strip()}")
    settings = dict(line.partition(" ")[::2] for line in asked.stdout.splitlines())
    if jumps := settings.get("proxyjump"):
        earlier, _, last = jumps.rpartition(",")
        way = [*(["-J", earlier] if earlier else []), f"ssh://{last.removeprefix('ssh://')}"]
        return f"{shlex.join(['ssh', '-F', config, *way]).replace('%', '%%')} -W %h:%p"
    return settings.get("proxycommand")


class Tunnel:
    """A running proxy command. `tokens` gives what its %h, %k, %n and %r stand for."""

    def __init__(self, host: str, command: str, tokens: dict[str, str]) -> None:
        known = {**tokens, "p": "22", "%": "%"}
        text = re.sub(r"%(.)", lambda token: known.get(token[1], token[0]), command)
        with tempfile.TemporaryFile() as errors:
            self._process, self.socket = entry.spawn(["sh", "-c", f"exec {text}"], stderr=errors)
            if select.select([self.socket], [], [], GREETING_WAIT_S)[0] and self.socket.recv(
                1, socket.MSG_PEEK
            ):
                return
            self.close()
            errors.seek(0)
            said = errors.read()[-500:].decode(errors="replace").strip() or "It said nothing."
        kind = HostError if self._process.returncode in _NOT_RUNNABLE else ProxyError
        raise kind(
            host,
            f"the proxy in your SSH config did not reach {tokens['h']}: {said}\n"
            "If its connections come from another address than yours, give `up` an --ssh-cidr.",
        )

    def close(self) -> None:
        self.socket.close()
        try:
            self._process.wait(0.1)
        except subprocess.TimeoutExpired:
            self._process.terminate()
