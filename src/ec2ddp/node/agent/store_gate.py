"""All that the nodes' key opens on a bastion that has a role: the store, and no shell."""

from __future__ import annotations

import sys

from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import StandardStreams, serve
from ec2ddp.core.rpc.wire import GREETING, Wire
from ec2ddp.core.store.folder import READING, WRITING


def main() -> None:
    streams = StandardStreams()
    streams.sendall(b"\n" + GREETING)
    serve(Wire(streams), Root(sys.argv[1]), [*READING, *WRITING], is_confined=True)
