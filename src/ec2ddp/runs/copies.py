"""One node's part of a run, wherever it can be had: on that node, or else in the store."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.codec import decode
from ec2ddp.core.files.listing import PARTIAL, Listing, changed, checksum
from ec2ddp.core.rpc.client import begin_call
from ec2ddp.core.rpc.streaming import OnBytes
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.store.protocol import Store, copy_key
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import Host, node_name
from ec2ddp.model.runs import is_of, node_names, running_nodes
from ec2ddp.node.agent import run_calls
from ec2ddp.node.saves.blobs import get_files
from ec2ddp.node.saves.manifests import File, read_saves
from ec2ddp.node.saves.outputs import Part, list_outputs
from ec2ddp.node.saves.places import SET_ASIDE, fetched_name
from ec2ddp.node.saves.stored_copy import get_log, stored_files, stored_run
from ec2ddp.remote.session import Session
from ec2ddp.runs import format1

# In place of a folder, for files that are joined from a save's blobs.
_SAVE = ""


class Copy(Protocol):
    # Its name by its rank in the run, and the node of the cluster that carried it out.
    node: str
    host: str
    # Why some of what the node had is not here.
    gap: str | None

    @property
    def parts(self) -> list[Part]: ...

    def download(self, part: Part, listing: Listing, to: str, on_bytes: OnBytes) -> Listing: ...

    def save_log(self, path: Path) -> None: ...


class OnNode:
    gap: str | None = None

    def __init__(self, session: Session, host: Host, rank: int, run_id: str, parts: list[Part]) -> None:
        self.node, self.host, self.parts = node_name(rank), host.name, parts
        self._session, self._host, self._run_id = session, host, run_id

    def download(self, part: Part, listing: Listing, to: str, on_bytes: OnBytes) -> Listing:
        return self._session.disk_of(self._host).get(part.folder, listing, to, on_bytes)

    def save_log(self, path: Path) -> None:
        session, size = self._session, path.stat().st_size if path.exists() else 0
        # A log only grows, unless its node was replaced by one with an older copy.
        theirs = size and session.call(self._host, run_calls.log_checksum, self._run_id, size)
        offset = size if theirs and theirs == checksum(str(path)) else 0
        target = path if offset else path.with_name(f".{path.name}{PARTIAL}")
        with target.open("ab" if offset else "wb") as log, session.agent(self._host).talking() as wire:
            begin_call(wire, run_calls.read_log, self._run_id, offset, False).result(log.write)
        target.replace(path)


class InStore:
    def __init__(self, store: Store, host: str, rank: int, run_id: str) -> None:
        node, self.host = node_name(rank), host
        self.node, self._store, self._key = node, store, copy_key(node, run_id)
        self._rank, self._run_id = rank, run_id
        self.run = stored_run(store, node, run_id)
        self.gap = self.run.store_problem if self.run else None

    @functools.cached_property
    def _saved(self) -> dict[str, File]:
        """What the node wrote of the newest save, by where it is fetched to."""
        return {
            fetched_name(file.name, save.path): file
            for save in read_saves(self._store, self._run_id)[:1]
            for file in save.files
            if file.writer == self._rank
            and not file.name.endswith("/")
            and (save.count or file.role != "state")
        }

    @functools.cached_property
    def parts(self) -> list[Part]:
        parts = [Part(_SAVE, {name: file.entry for name, file in self._saved.items()}, "")]
        # Earlier releases stored outputs as plain files.
        files = stored_files(self._store, self.node, self._run_id)
        more, given = format1.stored_layout(self._store, self._key, files, self._listing)
        for folder, to in ({"work": ""} | SET_ASIDE | more).items():
            within = {n.partition("/")[2]: entry for n, entry in files.items() if n.startswith(f"{folder}/")}
            listing = {
                n: e for n, e in changed(within, given).items() if os.path.join(to, n) not in self._saved
            }
            parts.append(Part(f"{self._key}/{folder}", listing, to))
        return parts

    def _listing(self, name: str) -> Listing:
        with contextlib.suppress(ValueError):
            return decode(Listing, json.loads(self._store.read(f"{self._key}/{name}") or "{}"))
        return {}

    def download(self, part: Part, listing: Listing, to: str, on_bytes: OnBytes) -> Listing:
        if part.folder != _SAVE:
            return self._store.get(part.folder, listing, to, on_bytes)
        files = {name: self._saved[name] for name in listing}
        return {
            name: listing[name]
            for name in get_files([(self._store, None)], self._run_id, files, to, on_bytes)
        }

    def save_log(self, path: Path) -> None:
        get_log(self._store, self.node, self._run_id, str(path))


def copies_of(
    session: Session, run: RunInfo, console: Console, as_they_are: bool = False
) -> tuple[list[Copy], list[str]]:
    """Find each node's part of a run, and say what is wrong with those that cannot be had."""
    if not run.attempts:
        return [], []
    running, names = running_nodes(session.open().cluster, run), node_names(session.cluster, run)
    # What these nodes have of a run is out of date once another cluster has gone on with it.
    is_here = not session.cluster.store or is_of(run, session.cluster)
    outputs, errors = session.each_that_answers(
        running if is_here else [], lambda node: session.call(node, list_outputs, run.id, as_they_are)
    )
    if errors:
        session.refresh()  # A node that does not answer may be gone for good.
    on_nodes = {
        node.name: OnNode(session, node, names.index(node.name), run.id, parts)
        for node, parts in outputs.items()
        if parts
    }
    hosts = {node.name: node for node in session.cluster.nodes}
    silent = {n.name: e for n, e in errors.items()}
    copies: list[Copy] = []
    problems = []
    for rank, name in enumerate(names):
        state = hosts[name].state if name in hosts else "missing"
        if name in on_nodes:
            copies.append(on_nodes[name])
        elif name in silent and state == "running":
            problems.append(str(silent[name]))
        elif (store := session.store) and (stored := InStore(store, name, rank, run.id)).run:
            copies.append(stored)
            if stored.run.active and state in ("stopping", "stopped"):
                console.warn(f"{name} stopped in the middle of the run, and its disk may hold later outputs.")
        elif state not in ("running", "missing"):
            problems.append(f"{name} is {state}, and the store has no copy of it. `ec2ddp up` starts it.")
        elif run.nodes:
            console.warn(f"{name} is gone, and its outputs of {run.id} with it.")
    return copies, problems


def outputs_of(copy: Copy) -> Listing:
    """A copy's files by their paths in a fetched run."""
    return {
        os.path.join(copy.node, part.to, name): entry
        for part in copy.parts
        for name, entry in part.listing.items()
    }


def on_each_copy(copies: Sequence[Copy], work: Callable[[Copy], object]) -> list[str]:
    """Do work on nodes side by side, then on the store's copies. Returns what failed."""
    outcomes = parallel.attempt_each(work, [copy for copy in copies if isinstance(copy, OnNode)])
    for copy in copies:
        outcomes += [] if isinstance(copy, OnNode) else parallel.attempt_each(work, [copy])
    return [str(outcome) for outcome in outcomes if isinstance(outcome, Ec2ddpError)]
