"""Runs a command without paying for its imports, which are most of what a short one costs."""

import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.lab.harness.processes import completed

SERVER = Path(__file__).parent / "quick_start/fork_server.py"
# Python reads these as it starts, so a command that has other values than the server cannot be forked.
READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ")


def read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


class ForkServer:
    """`popen` starts the server where its commands are to run. They also join the namespace `network`."""

    def __init__(self, python, env, popen=subprocess.Popen, network=None):
        self._env, self._network, self._busy = read_at_start(env), network, threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        no_account = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        with theirs:
            self._process = popen(
                ["/usr/bin/env", "--default-signal", python, SERVER, str(theirs.fileno())],
                cwd="/",
                env=self._env | no_account | {"AWS_EC2_METADATA_DISABLED": "true"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # So that its streams are buffered as a command's are.
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )

    def can_run(self, env):
        return read_at_start(env) == self._env and not self._busy.locked()

    def run(self, argv, env, cwd, timeout, check):
        """As `processes.finish`, for a command with no input."""
        __tracebackhide__ = True
        argv = list(map(str, argv))
        request = {"argv": argv, "env": env, "cwd": cwd, "timeout": timeout, "network": self._network}
        with (
            self._busy,
            open(os.devnull) as stdin,
            tempfile.TemporaryFile("a+") as stdout,
            tempfile.TemporaryFile("a+") as stderr,
        ):
            self._socket.settimeout(timeout + 120)
            streams = [stream.fileno() for stream in (stdin, stdout, stderr)]
            socket.send_fds(self._socket, [json.dumps(request, default=str).encode()], streams)
            reply = self._socket.recv(64)
            assert reply, f"the fork server has ended:\n{self._process.stderr.read()}"
            stdout.seek(0), stderr.seek(0)
            return completed(argv, json.loads(reply), stdout.read(), stderr.read(), timeout, check)

    def close(self):
        self._socket.close()


@functools.cache
def _local_server(**env):
    return ForkServer(sys.executable, env)


def run_locally(args, env, cwd, timeout, check=False):
    """Run the `ec2ddp` of the tests' own environment, outside any lab."""
    __tracebackhide__ = True
    argv = [Path(sys.executable).with_name("ec2ddp"), *args]
    if hasattr(os, "pidfd_open") and (server := _local_server(**read_at_start(env))).can_run(env):
        return server.run(argv, env, cwd, timeout, check)
    argv = list(map(str, argv))
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
    done = subprocess.run(argv, env=env, cwd=cwd, timeout=timeout, **options)
    return completed(argv, done.returncode, done.stdout, done.stderr, timeout, check)
