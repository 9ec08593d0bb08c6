"""The login node, which is this machine or a host reached with the user's own OpenSSH: a shell there."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Container, Sequence

from ec2ddp.core.rpc import openssh
from ec2ddp.errors import Ec2ddpError, HostError, UnreachableError
from ec2ddp.node.planning import shell

# Long enough to type a one-time code.
COMMAND_WAIT_S = 180
# Whatever start-up files print comes before this.
_START = b"\n-- ec2ddp --\n"
_SSH_FAILED = 255


def quote_path(path: str) -> str:
    """Return shell text for a path in which a leading ~ is the home folder on the cluster."""
    return f'"$HOME"/{shell.quote(path[2:])}' if path.startswith("~/") else shell.quote(path)


@functools.cache
def _ssh_options(host: str) -> dict[str, object]:
    """Return options that share one connection in this process, unless the user has a ControlMaster."""
    if not shutil.which("ssh"):
        raise Ec2ddpError("--login needs ssh on this machine. Install it.")
    if b"\ncontrolpath " in _ask_ssh(host, "-G"):
        return {"BatchMode": "no"}
    # Not under TMPDIR, which on macOS is nearly as long as a socket's path may be.
    sockets = tempfile.mkdtemp(prefix="ec2ddp-", dir="/tmp")
    atexit.register(shutil.rmtree, sockets, ignore_errors=True)
    atexit.register(_ask_ssh, host, "-S", f"{sockets}/ssh", "-O", "exit")
    return {
        "BatchMode": "no",
        "ControlPath": f"{sockets}/ssh",
        "ControlMaster": "auto",
        "ControlPersist": 300,
    }


def _ask_ssh(host: str, *flags: str) -> bytes:
    return subprocess.run(
        openssh.as_typed(host, flags, []), capture_output=True, timeout=COMMAND_WAIT_S
    ).stdout


class Login:
    """A shell on the login node. `hidden` variables are withheld, for sbatch stores its environment."""

    def __init__(self, host: str | None, hidden: Container[str] = ()) -> None:
        self.host, self.label = host, host or "this machine"
        self._env = {name: value for name, value in os.environ.items() if name not in hidden}

    @functools.cached_property
    def user(self) -> str:
        return self.run("id -un", "The user has no name there.").strip()

    def command(self, argv: Sequence[str]) -> list[str]:
        return openssh.command(self.host, argv, _ssh_options(self.host)) if self.host else list(argv)

    def run(
        self,
        script: str,
        failure: str,
        given: bytes = b"",
        on_line: Callable[[str], object] = str,
        wait_s: float = COMMAND_WAIT_S,
    ) -> str:
        """Run a bash script and return its output. If it fails, the error is `failure` and what it said."""
        # Profiles put sbatch on PATH. One may also go over to another shell, which then reads this line.
        marked = openssh.bash(f"printf %s {shell.quote(_START.decode())}\n{script}")
        argv = self.command(["bash", "-ls" if self.host else "-s"])
        # Files, not pipes: a daemon that the script leaves behind would hold a pipe open.
        with (
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as out,
            tempfile.TemporaryFile() as err,
        ):
            stdin.write(os.fsencode(f"exec {openssh.for_any_shell(marked)}\n") + given)
            stdin.seek(0)
            process = subprocess.Popen(argv, stdin=stdin, stdout=out, stderr=err, env=self._env)
            output, shown, give_up_at, is_over = bytearray(), 0, time.monotonic() + wait_s, False
            try:
                while not is_over:
                    if time.monotonic() > give_up_at:
                        raise UnreachableError(
                            self.label, f"{failure} There was no answer in {wait_s:.0f} s."
                        )
                    time.sleep(0.01)
                    is_over = process.poll() is not None
                    while chunk := os.pread(out.fileno(), 1 << 20, len(output)):
                        output += chunk
                    for line in output.partition(_START)[2].split(b"\n")[shown:-1]:
                        on_line(line.decode(errors="replace"))
                        shown += 1
            finally:
                process.kill()
                process.wait()
            err.seek(0)
            said = "\n".join(err.read().decode(errors="replace").strip().splitlines()[-10:])
        if self.host and (process.returncode == _SSH_FAILED or _START not in output):
            raise UnreachableError(self.host, f"{said or 'no answer.'}\nCheck that `ssh {self.host}` works.")
        if process.returncode:
            raise HostError(self.label, f"{failure}\n{said}".strip())
        return output.partition(_START)[2].decode(errors="replace")
