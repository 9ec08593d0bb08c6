"""Running the user's own command, for `exec`."""

from __future__ import annotations

import os
import signal
import subprocess

from ec2ddp.core.files.listing import CHUNK_BYTES
from ec2ddp.core.rpc.server import Caller, at_hang_up
from ec2ddp.errors import NodeError
from ec2ddp.node.machine import interpreter, processes


def execute(caller: Caller, argv: list[str], label: str, preferred: str | None) -> int:
    """Run a command in the node's PyTorch environment. It ends when the connection does."""
    try:
        env = interpreter.find(None, None, preferred).env
    except NodeError:
        env = dict(os.environ)  # A broken environment is a reason to run commands, not to refuse them.
    os.makedirs(caller.root.path, exist_ok=True)
    try:
        process = subprocess.Popen(
            argv,
            cwd=caller.root.path if preferred else os.path.expanduser("~"),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        caller.wire.send_data(f"[{label}] {argv[0]}: {error.strerror}\n".encode(errors="replace"))
        return 127
    at_hang_up.append(lambda: os.killpg(process.pid, signal.SIGTERM))
    assert process.stdout
    prefix, unfinished = f"[{label}] ".encode(), b""
    while chunk := os.read(process.stdout.fileno(), CHUNK_BYTES):
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        if len(unfinished) > CHUNK_BYTES:
            lines, unfinished = [*lines, unfinished], b""
        caller.wire.send_data(b"".join(prefix + line + b"\n" for line in lines))
    if unfinished:
        caller.wire.send_data(prefix + unfinished + b"\n")
    status = processes.shell_status(process.wait())
    at_hang_up.pop()
    return status
