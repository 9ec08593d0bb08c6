"""Connects a runner to the store and to the other nodes, and notices when one of those is gone."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
import typing

from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.wire import SILENCE_S, Hello, Purpose, Wire, dial
from ec2ddp.core.run.outcomes import no_connection
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import NodeError

CONNECT_WAIT_S = 6
PROBE_EVERY_S = 0.3
# Both ends speak once a second, so this much silence is worth a probe.
SUSPECT_AFTER_S = 1.5
FROZEN_AFTER_S = 3


class Links:
    def __init__(self, paths: RunPaths, plan: Plan) -> None:
        self._paths, self._plan = paths, plan
        self._store: Store | None = None

    def connect(self, rank: int, purpose: Purpose) -> Wire:
        plan, peer = self._plan, self._plan.peers[rank]
        try:
            return dial(peer.address, peer.port, Hello(plan.token, purpose, plan.node), CONNECT_WAIT_S)
        except OSError as error:
            raise NodeError(no_connection(plan.node, peer.name, peer.address, error)) from error

    def cluster_store(self) -> Store:
        from ec2ddp.core.store.connect import open_store

        assert self._plan.store
        self._store = self._store or open_store(self._plan.store, self._paths.root)
        return self._store

    def store_for_saves(self) -> Store | None:
        """Where saves get a second home: the store, else the head's disk, or for it node1's."""
        if self._plan.keeps_saves_in_store:
            return self.cluster_store()
        if len(self._plan.peers) == 1 or self._plan.shares_work:
            return None
        return self.disk_of(0 if self._plan.node_rank else 1)

    def disk_of(self, rank: int) -> Store:
        from ec2ddp.core.store.folder import STREAMS, RemoteFolder

        return RemoteFolder(lambda: contextlib.closing(self.connect(rank, "files")), STREAMS)


def hang_up_if_gone(wire: Wire, address: str, port: int, patience_s: float, may_freeze: bool = False) -> None:
    """Close a wire once its node takes no new connection, as even a busy node's kernel does.

    It also does so as soon as a link is back, while the old connection still waits to send again.
    With `may_freeze`, a scheduler can suspend both ends for any length of time.
    """
    connection = typing.cast(socket.socket, wire.stream)
    connection.settimeout(None if may_freeze else 2 * patience_s + SILENCE_S)

    def watch() -> None:
        reached = woke = time.monotonic()
        while True:
            last, woke = woke, time.monotonic()
            reached = woke if may_freeze and woke - last > FROZEN_AFTER_S else reached
            if (silent_s := woke - max(wire.heard, reached)) >= patience_s:
                break
            if silent_s < SUSPECT_AFTER_S:
                time.sleep(SUSPECT_AFTER_S - silent_s)
                continue
            with contextlib.suppress(OSError), socket.create_connection((address, port), PROBE_EVERY_S):
                reached = time.monotonic()
            time.sleep(max(0, woke + PROBE_EVERY_S - time.monotonic()))
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=watch, daemon=True).start()
