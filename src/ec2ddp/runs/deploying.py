"""Bringing the hosts' copies of a project up to date."""

import contextlib
import functools
import hashlib
import os
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO

from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.files import locks
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.files.listing import Listing, checksum, signature, total_size
from ec2ddp.core.files.trees import differing, key_of
from ec2ddp.core.store.pool import dump_tree, parse_tree
from ec2ddp.errors import Ec2ddpError, UnreachableError
from ec2ddp.model.cluster import BASTION, Cluster, Host
from ec2ddp.model.units import count, format_size
from ec2ddp.node.runs import code_cache
from ec2ddp.remote.session import Session
from ec2ddp.runs.project import Project
from ec2ddp.runs.spreading import ROOT, SPREAD_FROM_BYTES, distribute

# From either size on, a run would wait noticeably for its copy of the code.
NEXT_COPY_FROM_FILES = 1000
NEXT_COPY_FROM_BYTES = 100_000_000
DEPLOY_LOCK_WAIT_S = 3600
RETRY_S = 0.2


def project_key(folder: Path) -> str:
    origin = os.fsencode(f"{socket.gethostname()}:{folder}")
    return hashlib.sha256(origin).hexdigest()[:12]


def deploy_lock(session: Session, project: Project, console: Console) -> IO[str]:
    path = session.cluster.folder / f"deploy-{project_key(project.folder)}.lock"
    waiting = functools.partial(console.say, "Waiting for another command that is deploying this project")
    if not (lock := locks.acquire(str(path), DEPLOY_LOCK_WAIT_S, waiting)):
        raise Ec2ddpError("Another ec2ddp command has been deploying this project for an hour. End it.")
    return lock


def deploy(
    session: Session, nodes: Sequence[Host], project: Project, console: Console, label: str = ""
) -> None:
    """Bring each host's copy of the project up to date, by way of the first. No run's copy is touched."""
    key, tree, version = project_key(project.folder), project.tree.files, project.tree.key
    versions = session.each(nodes, lambda node: session.call(node, code_cache.code_version, key))
    stale = [node for node in nodes if versions[node] != version]
    if not stale:
        return
    # What was sent last is remembered, which spares the nodes from listing their trees.
    memory, last = session.cluster.folder / f"deployed-{key}.json", {}
    with contextlib.suppress(OSError, Ec2ddpError):
        last = parse_tree(memory.read_text(), str(memory))
    last_version = key_of(last)

    def begin(node: Host) -> Listing:
        old = last if versions[node] == last_version else session.call(node, code_cache.list_deployed, key)
        coming = {name: tree[name] for name in differing(tree, old)}
        session.call(node, code_cache.begin_deploy, key, list(old.keys() - tree.keys()), coming)
        return {name: file.entry for name, file in coming.items()}

    wants = session.each(stale, begin)
    most, node_count = max(wants.values(), key=len), sum(host.name != BASTION for host in stale)
    receivers = label or (count(node_count, "node") if node_count else "the bastion")
    console.say(
        f"Deploying {count(len(most), 'file')} ({format_size(total_size(most))}) of "
        f"{len(project.files):,} ({format_size(project.size)}) to {receivers}"
    )
    distribute(session, nodes[0], project.folder, wants, ROOT.code(key), console, as_listed=True)
    for name in {name for listing in wants.values() for name in listing if tree[name].blob}:
        path, file = project.tree.path(name), tree[name]
        if signature(os.stat(path)) != file.entry and checksum(path, file.size) != file.blob:
            session.each(stale, lambda node: session.call(node, code_cache.begin_deploy, key, [name], {}))  # noqa: B023
            raise Ec2ddpError(f"{name} changed while it was being sent. Try again.")
    session.each(stale, lambda node: session.call(node, code_cache.end_deploy, key, version))
    write_text(memory, dump_tree(tree))


def deploy_from_door(session: Session, nodes: Sequence[Host], project: Project, console: Console) -> None:
    """As `deploy`, where the door already has the project, or most of it."""
    door = session.cluster.door
    deploy(session, list(dict.fromkeys([door, *nodes])), project, console)
    if door not in nodes:  # The bastion's small disk is for the store.
        session.call(door, code_cache.forget_code, project_key(project.folder))


def prepare_next_run(session: Session, nodes: Sequence[Host], project: Project) -> None:
    """Have the nodes make the next run's copy of a large project now, while nobody waits for it."""
    is_large = len(project.files) >= NEXT_COPY_FROM_FILES or project.size >= NEXT_COPY_FROM_BYTES
    # Local nodes are folders that `down` deletes, which it could not while a copy is under way.
    if is_large and not session.transport.one_machine:
        session.each_that_answers(
            nodes, lambda node: session.call(node, code_cache.make_next_copy, project_key(project.folder))
        )


class HeadStart:
    """Uploads a project to the door while the nodes still boot. The deploy sends the rest."""

    def __init__(self, project: Project, console: Console) -> None:
        self._project, self._console = project, console
        self._too_late = threading.Event()
        self._session: Session | None = None
        self._sent: Future[bool] | None = None

    def begin(self, cluster: Cluster) -> None:
        if self._project.size > SPREAD_FROM_BYTES:
            # A connection of its own, so that logins to the nodes do not queue behind the upload.
            self._session = Session(cluster)
            self._sent = parallel.background(self._send, self._session)

    def wait(self) -> bool:
        """End the upload once the cluster is up. True if the door now has the project."""
        self._too_late.set()
        return bool(self._sent and self._sent.result())

    def close(self) -> None:
        self._too_late.set()
        if self._session:
            self._session.close()

    def _send(self, session: Session) -> bool:
        while not self._too_late.is_set():
            try:
                with session, deploy_lock(session, self._project, self._console):
                    deploy(session.open(), [session.cluster.door], self._project, self._console)
                return True
            except UnreachableError:  # It is still booting, or the connection dropped.
                self._too_late.wait(RETRY_S)
            except Ec2ddpError as error:
                self._console.say(f"The upload will wait for the nodes: {error}")
                break
        return False
