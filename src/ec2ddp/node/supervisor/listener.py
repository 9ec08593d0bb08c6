"""An agent that stays on a node while there is a queue, for a door that cannot log in there."""

from __future__ import annotations

import os
import socket
import sys
import time
import typing

from ec2ddp.core import entry
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller, serve
from ec2ddp.core.rpc.wire import Hello, Wire, listen
from ec2ddp.core.run.roster import Endpoint
from ec2ddp.errors import NodeError
from ec2ddp.node.supervisor.config import QueuePaths

START_WAIT_S = 30
# A post that no supervisor has called for this long ends by itself.
ABANDONED_AFTER_S = 24 * 3600


def open_listener(caller: Caller, address: str) -> Endpoint:
    paths = QueuePaths(caller.root)
    if not (locks.is_held(paths.listener_alive) and os.path.exists(paths.listener)):
        discard(paths.listener)
        entry.detach(entry.command("supervisor.listener", caller.root.path, address))
    if not (offer := wait_until(lambda: read_cache(paths.listener, Endpoint), START_WAIT_S, 0.02)):
        raise NodeError(f"it cannot listen at {address}, as the queue needs. Run `ec2ddp up` again.")
    return offer


def close_listener(caller: Caller) -> None:
    discard(QueuePaths(caller.root).listener)


def main() -> None:
    root, address, token = Root(sys.argv[1]), sys.argv[2], os.urandom(16).hex()
    paths = QueuePaths(root)
    wires: list[Wire] = []

    def attend(wire: Wire, _: Hello) -> None:
        typing.cast(socket.socket, wire.stream).settimeout(ABANDONED_AFTER_S)
        wires[:] = [wire]
        serve(wire, root)

    began = time.monotonic()
    if lock := locks.acquire(paths.listener_alive, 5):
        with lock:
            write_json(paths.listener, Endpoint(address, listen(address, token, attend), token))
            while os.path.exists(paths.listener):
                if time.monotonic() - (wires[0].heard if wires else began) > ABANDONED_AFTER_S:
                    discard(paths.listener)
                time.sleep(1)
