"""How a node reaches the store."""

from __future__ import annotations

import contextlib
import random
import subprocess
import sys
import time

from ec2ddp.core import entry
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc import openssh
from ec2ddp.core.rpc.client import kept_open
from ec2ddp.core.rpc.wire import GREETING, SILENCE_S, Hello, HungUp, Wire, dial
from ec2ddp.core.run.roster import Endpoint, StoreAt
from ec2ddp.core.store.folder import SSH_STREAMS, RemoteFolder
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import NodeError

# A door that many nodes call at once drops some of them.
LOGIN_TRIES = 3


def open_store(at: StoreAt | Endpoint, root: Root) -> Store:
    if isinstance(at, Endpoint):
        return RemoteFolder(lambda: contextlib.closing(dial(at.address, at.port, Hello(at.token), SILENCE_S)))
    if at.url:
        from ec2ddp.core.store.bucket import Bucket

        sys.path += {f"{root.path}/{at.library}"} - set(sys.path)
        return Bucket(at)
    return RemoteFolder(kept_open(lambda: _log_in(str(at.host), root)), SSH_STREAMS)


def _log_in(host: str, root: Root) -> Wire:
    # Every host of an EC2 cluster has the same home folder, with this package in it.
    agent = ["python3", *entry.command("agent.main", root.path)[1:]]
    for tries_left in reversed(range(LOGIN_TRIES)):
        ssh, stream = entry.spawn(openssh.command(host, agent), stderr=subprocess.DEVNULL)
        entry.helpers.add(ssh.pid)
        stream.settimeout(SILENCE_S)
        wire = Wire(stream)
        with contextlib.suppress(HungUp):
            while wire.read_line() != GREETING:  # A login may print anything before the agent starts.
                pass
            return wire
        stream.close()
        ssh.kill()
        ssh.wait()
        time.sleep(tries_left and random.uniform(0.2, 1))
    raise NodeError(f"{host} does not answer on SSH.")
