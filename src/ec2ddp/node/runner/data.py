"""Brings a run's --data to one node, from a URL, another run, the store or another node, and lays it out."""

from __future__ import annotations

import itertools
import os
import shutil
from typing import Iterator

from ec2ddp.core.files.copying import inside, move_file
from ec2ddp.core.files.documents import write_json
from ec2ddp.core.files.trees import blob_listing
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.job import FROM_RUN
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store import pool
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import POOL, Store
from ec2ddp.errors import DamagedError, Ec2ddpError, NodeError
from ec2ddp.node.environment import downloads, setup, views
from ec2ddp.node.environment.installers import RunCommand
from ec2ddp.node.machine import scratch
from ec2ddp.node.output.logbook import Logbook
from ec2ddp.node.runs.links import Links
from ec2ddp.node.saves import chained, outputs


class RunData:
    def __init__(self, paths: RunPaths, plan: Plan, links: Links, logbook: Logbook) -> None:
        self._paths, self._plan, self._links, self._logbook = paths, plan, links, logbook
        # What can be had again goes on the NVMe disks, if there are any.
        self._homes = [*filter(None, [scratch.folder_of(paths.root)]), paths.root.common]
        # Under a scheduler, all nodes see the head's pool.
        self._is_guest = bool(plan.about.batch and plan.node_rank)
        self.keys: dict[str, str] = {}

    def _home_of(self, key: str) -> str | None:
        found = (h for h in self._homes if os.path.exists(f"{h}/{pool.tree_path(key)}"))
        return next((h for h in found if pool.pin(LocalFolder(h), self._paths.id, key)), None)

    def find(self, env: dict[str, str], run: RunCommand) -> dict[str, str]:
        """Learn what each destination holds, which for a URL or another run's files means getting them."""
        paths, plan, home = self._paths, self._plan, self._homes[0]
        keys = dict(plan.about.data)
        with setup.turn(paths, self._logbook):
            for destination, source in () if self._is_guest else plan.job.downloads.items():
                if destination in keys and self._home_of(keys[destination]):
                    continue
                if source.startswith(f"{pool.IN_STORE}{pool.TREES}/"):
                    key = os.path.basename(source)[: -len(".json")]
                elif "://" in source and not source.startswith(FROM_RUN):
                    key = downloads.download(source, home, paths.id, env, run, self._logbook)
                elif plan.node_rank == 0:
                    key = self._take_in(destination, source)
                else:
                    continue
                keys.setdefault(destination, key)
        return keys

    def _take_in(self, destination: str, source: str) -> str:
        """Bring another run's outputs, or data that an earlier release has stored, into the pool."""
        paths, plan = self._paths, self._plan
        folder = f"{self._homes[0]}/downloads/{paths.id}"
        shutil.rmtree(folder, ignore_errors=True)
        stores = [
            LocalFolder(paths.root.path),
            *([self._links.cluster_store()] if plan.keeps_saves_in_store else []),
        ]
        self._logbook.note(
            f"copying {destination} from {source if source.startswith(FROM_RUN) else 'the store'}"
        )
        if source.startswith(FROM_RUN):
            run_id, _, path = source[len(FROM_RUN) :].partition("/")
            chained.copy_outputs(stores, run_id, path, f"{folder}/data")
        else:
            _copy_listed(stores[-1], source[len(pool.IN_STORE) :], folder)
        try:
            return downloads.take_in(f"{folder}/data", self._homes[0], paths.id)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def get(self, keys: dict[str, str], below: int) -> None:
        """Have the nodes of ranks `below` this get the trees. Each round doubles those that can serve."""
        self.keys = keys
        if self._plan.node_rank < below and not self._is_guest:
            with setup.turn(self._paths, self._logbook):
                for destination, key in keys.items():
                    self._home_of(key) or self._copy(destination, key)

    def _sources(self) -> Iterator[tuple[Store, str]]:
        """The stores that may have a tree, the best first, each with the folder of its pool."""
        plan, rank = self._plan, self._plan.node_rank
        has_bucket, parent = plan.store and plan.store.url, rank - (1 << rank.bit_length() >> 1)
        others = [one for one in range(len(plan.peers)) if one not in (rank, parent) and not plan.about.batch]
        for peer in [
            *([] if has_bucket or not rank else [parent]),
            None,
            *([parent] if rank else []),
            *others,
        ]:
            if peer is not None:
                disk = self._links.disk_of(peer)
                yield from ((disk, "scratch/"), (disk, ""))
            elif plan.store and plan.store.host != plan.node:
                yield self._links.cluster_store(), ""

    def _copy(self, destination: str, key: str) -> str:
        home, problem = self._homes[0], "no host has it any more"
        self._logbook.note(f"copying {destination}")
        for store, top in self._sources():
            try:
                if pool.get_tree(store, home, self._paths.id, key, top):
                    return home
            except (Ec2ddpError, OSError) as error:
                problem = explain(error)
        raise NodeError(
            f"{destination} cannot be had as this run began with it: {problem.rstrip('.')}. "
            f"`ec2ddp train --from {self._paths.id}` goes on with the data as it is now."
        )

    def lay_out(self) -> list[str]:
        """Put the data in place as it was fixed, and return the folders that hold its relative paths."""
        folders = []
        for destination, key in () if self._plan.uses_head_folder else self.keys.items():
            home = self._home_of(key) or self._copy(destination, key)
            try:
                folders += self._lay_out(home, destination, key)
            except DamagedError:
                pool.mark_whole(LocalFolder(home), key, False)
                folders += self._lay_out(self._copy(destination, key), destination, key)
        write_json(self._paths.views, folders)
        return folders

    def _lay_out(self, home: str, destination: str, key: str) -> list[str]:
        tree = pool.read_tree(LocalFolder(home), pool.tree_path(key)) or {}
        if destination.startswith(("/", "~")):
            views.place(home, self._paths, destination, key, tree)
            return []
        return [views.claim(home, self._paths, self._plan, os.path.normpath(destination), key, tree)]

    def check_pool(self) -> None:
        """If the job has written to its data, have the next run look at each blob, as it may share some."""
        if outputs.written_through_links(self._paths):
            for home, key in itertools.product(self._homes, self.keys.values()):
                tree = pool.read_tree(own := LocalFolder(home), pool.tree_path(key))
                pool.mark_whole(own, key, tree is not None and not pool.begin_tree(own, key, tree))


def _copy_listed(store: Store, path: str, folder: str) -> None:
    """Write data that a release has listed, whose names begin with the destination's own, to `data`."""
    tree = pool.read_tree(store, path) or {}
    arrived = store.get(POOL, blob_listing(tree), folder)
    if not tree or len(arrived) < len(tree):
        raise NodeError("the store lacks some of the run's data. Start it anew, with --from.")
    for name, file in tree.items():
        move_file(f"{folder}/{file.blob}", inside(folder, f"data/{name.partition('/')[2]}".rstrip("/")))
