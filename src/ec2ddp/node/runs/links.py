"""A runner's connections: to the other nodes of its run, and to the store."""

from __future__ import annotations

import contextlib

from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.wire import Hello, Purpose, Wire, dial
from ec2ddp.core.run.outcomes import no_connection
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import NodeError

CONNECT_WAIT_S = 6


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
        """With no store apart from the nodes, that is the head's disk, and for the head the next node's."""
        from ec2ddp.core.store.folder import RemoteFolder

        if self._plan.keeps_saves_in_store:
            return self.cluster_store()
        if len(self._plan.peers) == 1 or self._plan.shares_work:
            return None
        return RemoteFolder(
            lambda: contextlib.closing(self.connect(0 if self._plan.node_rank else 1, "files"))
        )
