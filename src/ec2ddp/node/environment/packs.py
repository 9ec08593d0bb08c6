"""An environment's installed packages as a pack, so that one node builds it and the others copy it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import shutil
import subprocess
import threading
from concurrent.futures import Future
from typing import Callable, Iterator

from ec2ddp.core import parallel
from ec2ddp.core.files.copying import room_in, stamp
from ec2ddp.core.files.trees import Tree, as_data
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.job import OF_INSTALLERS
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store import pool
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import POOL, Store
from ec2ddp.errors import Ec2ddpError, NodeError
from ec2ddp.node.environment import reuse
from ec2ddp.node.environment.installers import installed
from ec2ddp.node.machine import facts, scratch
from ec2ddp.node.runs.links import Links

PIECE_BYTES = 8 << 20
BUILD_WAIT_S = 6 * 3600
# The rest of a disk's room is for saves.
MAX_SHARE_OF_ROOM = 0.25


class Packs:
    def __init__(
        self, paths: RunPaths, plan: Plan, links: Links, gpus: list[str], note: Callable[[str], None]
    ) -> None:
        assert plan.setup
        self._paths, self._plan, self._links, self._note = paths, plan, links, note
        self._prefix = paths.root.environment(plan.setup.key)
        # Packages hold their path, may be compiled for the system and the GPU, and lack what the base has.
        base = os.path.dirname(os.path.dirname(plan.setup.base_python))
        settings = sorted(pair for pair in plan.job.env.items() if pair[0].startswith(OF_INSTALLERS))
        machine = (platform.machine(), platform.libc_ver(), sorted(set(gpus)))
        system = (self._prefix, machine, sorted(installed(base).items()), settings)
        self.key = "env" + hashlib.sha256(ascii(system).encode()).hexdigest()[:29]
        # Set once this node has the pack, or will not get one.
        self.settled = threading.Event()
        self.storing: Future[None] | None = None
        self._is_stored = plan.keeps_saves_in_store and bool(
            plan.ephemeral or (plan.store and plan.store.url)
        )

    @property
    def _home(self) -> str:
        return scratch.folder_of(self._paths.root) or self._paths.root.common

    def offer(self, key: str) -> None:
        """Keep another node waiting for as long as this one may yet get its pack."""
        if key == self.key:
            self.settled.wait(BUILD_WAIT_S)

    def _sources(self) -> Iterator[tuple[Store, str]]:
        """Each node waits for one before it, so those that can serve double in each round."""
        plan, rank = self._plan, self._plan.node_rank
        peers = [rank - (1 << rank.bit_length() >> 1)] if rank else list(range(1, len(plan.peers)))[:3]
        if rank:
            with contextlib.closing(self._links.connect(peers[0], "environment")) as wire:
                wire.stream.settimeout(BUILD_WAIT_S)  # type: ignore[attr-defined]
                wire.send(self.key)
                wire.reply(object)
        yield from ((self._links.disk_of(peer), top) for peer in peers for top in ("scratch/", ""))
        if self._is_stored:
            yield self._links.cluster_store(), ""

    def unpack(self) -> bool:
        """Take the packages from a pack on this node, on another or in the store. False if there is none."""
        try:
            own = LocalFolder(self._home)
            is_here = pool.is_whole(own, self.key) and pool.pin(own, self._paths.id, self.key)
            if self._plan.about.batch or not (is_here or any(map(self._copy, self._sources()))):
                return False
            self.settled.set()
            self._note("copying the environment, which is built already")
            tree = pool.read_tree(own, pool.tree_path(self.key)) or {}
            with subprocess.Popen(
                ["tar", "-xf", "-"], cwd=os.path.dirname(self._prefix), stdin=subprocess.PIPE
            ) as tar:
                assert tar.stdin
                for name in sorted(tree):
                    with open(f"{self._home}/{POOL}/{tree[name].blob}", "rb") as piece:
                        shutil.copyfileobj(piece, tar.stdin, PIECE_BYTES)
            if tar.returncode or facts.tool(f"{self._prefix}/bin/python", "-c", "") is None:
                raise NodeError("its Python does not run here")
            if (pinned := self._plan.about.packages) and installed(self._prefix).items() - pinned.items():
                raise NodeError("it has other versions than this run began with")
        except (Ec2ddpError, OSError) as error:
            self._note(f"the environment is built anew, because it cannot be copied: {explain(error)}")
            shutil.rmtree(self._prefix, ignore_errors=True)
            return False
        self._store_later()
        return True

    def _copy(self, source: tuple[Store, str]) -> bool:
        store, top = source
        is_whole = store.read(f"{top}{pool.TREES}/{self.key}.done") is not None
        return is_whole and pool.get_tree(store, self._home, self._paths.id, self.key, top)

    def pack(self, made: list[str]) -> None:
        """Pack the environment, and what its installer has `made` in the project, for other nodes."""
        if self._plan.about.batch or self._plan.shares or not (self._is_stored or self._plan.peers[1:]):
            return None
        folder, base = os.path.split(self._prefix)
        names = [base, *filter(lambda name: os.path.exists(f"{folder}/{name}"), [f"{base}.python"])]
        with open(listed := f"{self._prefix}.packed", "wb") as file:
            file.write(os.fsencode("\0".join([*names, *(f"{base}.made/{name}" for name in made)])))
        tree: Tree = {}
        own, room = LocalFolder(self._home), room_in(self._home) * MAX_SHARE_OF_ROOM
        with contextlib.suppress(OSError, NodeError):  # The others then install it for themselves.
            pool.pin(own, self._paths.id, self.key)
            os.makedirs(f"{self._home}/{POOL}", exist_ok=True)
            with subprocess.Popen(
                ["tar", "-cf", "-", "--null", "-T", listed], cwd=folder, stdout=subprocess.PIPE
            ) as tar:
                while (
                    tar.stdout and (piece := tar.stdout.read(PIECE_BYTES)) and (room := room - len(piece)) > 0
                ):
                    tree[f"{len(tree):06}"] = content = as_data(
                        len(piece), 0, hashlib.sha256(piece).hexdigest()
                    )
                    with open(path := f"{self._home}/{POOL}/{content.blob}", "wb") as blob:
                        blob.write(piece)
                    stamp(path, content.entry)
            if not tar.returncode and room > 0:
                pool.mark_whole(own, self.key, not pool.begin_tree(own, self.key, tree))
                return self._store_later()
        own.remove(POOL, [piece.blob for piece in tree.values()])
        # A pin with no tree would hold up every sweep.
        return own.remove(f"{pool.USES}/{self._paths.id}", [self.key])

    def publish(self, record: reuse.Fingerprints) -> None:
        """Tell the store what the pack was built from, so that a later cluster can ask for it."""
        if self.storing and self._plan.setup:
            with contextlib.suppress(Ec2ddpError, OSError):
                reuse.publish(self._links.cluster_store(), self._plan.setup.digest, record)

    def _store_later(self) -> None:
        def store() -> None:
            target, tree = (
                self._links.cluster_store(),
                pool.read_tree(LocalFolder(self._home), pool.tree_path(self.key)),
            )
            if sum(piece.size for piece in (tree or {}).values()) < MAX_SHARE_OF_ROOM * target.room():
                pool.send_tree(self._home, target, self._plan.about.group, self.key)

        if self._is_stored and not self._plan.node_rank:
            self.storing = parallel.background(store)
