"""Pushes data from this machine to every node, and from those to nodes that are added."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ec2ddp.console import Console
from ec2ddp.core.files.listing import Listing, changed, signature, total_size
from ec2ddp.core.rpc.transfer import list_folder, make_room
from ec2ddp.errors import UsageError
from ec2ddp.model.cluster import Host
from ec2ddp.model.units import count, format_size
from ec2ddp.node.attempts import copy_between
from ec2ddp.node.runs.pushed_data import forget_downloads, note_pushed
from ec2ddp.remote.session import Session
from ec2ddp.runs.hashing import list_data
from ec2ddp.runs.spreading import ROOT, distribute
from ec2ddp.settings.job import check_destination


def push(session: Session, source: Path, destination: str | None, console: Console) -> str:
    """Copy a file or folder to every node. Returns its name there."""
    if not source.exists():
        raise UsageError(f"{source} does not exist.")
    path = Path(os.path.abspath(source))
    if not destination and Path.cwd() in path.parents:
        destination = str(path.relative_to(Path.cwd()))  # The script finds it where it does here.
    elif not destination or destination.endswith("/"):
        destination = (destination or "") + path.name
    check_destination(destination, "destination")
    destination = str(PurePosixPath(destination))
    source, (parent, name) = source.resolve(), data_place(destination)
    # The files keep their names on the way, so a renamed file travels through a link of its new name.
    alias = session.cluster.folder / "push" / os.urandom(4).hex() / name
    alias.parent.mkdir(parents=True)
    try:
        alias.symlink_to(source)
        listing = {
            f"{name}/{inner}".rstrip("/"): signature(one) for inner, one in list_data(str(alias)).items()
        }
        nodes = session.cluster.nodes

        def needs(node: Host) -> Listing:
            session.call(node, forget_downloads, destination)
            wanted = changed(listing, session.call(node, list_folder, parent, name))
            session.call(node, make_room, parent, wanted)
            return wanted

        wants = session.each(nodes, needs)
        size = max(map(total_size, wants.values()))
        console.say(
            f"Pushing {format_size(size)} of {count(len(listing), 'file')} to {count(len(nodes), 'node')}"
        )
        distribute(session, nodes[0], alias.parent, wants, parent, console)
    finally:
        alias.unlink(missing_ok=True)
        alias.parent.rmdir()
    session.each(nodes, lambda node: session.call(node, note_pushed, [destination]))
    if session.cluster.unattended:
        console.warn(
            "pushed data is lost with the last node that has it. `train --data` keeps it in the store."
        )
    return destination


def data_place(destination: str) -> tuple[str, str]:
    return os.path.split(destination if destination.startswith(("/", "~")) else f"{ROOT.data}/{destination}")


def restore_new_nodes(session: Session, console: Console, leaving: Sequence[Host] = ()) -> None:
    """Copy pushed data to nodes that lack it, if need be from those that are `leaving`."""
    cluster = session.cluster
    session.cluster = replace(cluster, hosts=(*cluster.hosts, *leaving))
    indexes = session.each_that_answers(leaving, lambda node: session.call(node, note_pushed, []))[0]
    indexes |= session.each(cluster.nodes, lambda node: session.call(node, note_pushed, []))
    pushed = {name: node for node, index in indexes.items() for name, url in index.items() if url is None}
    for destination, holder in pushed.items():
        if lacking := [node for node in cluster.nodes if destination not in indexes[node]]:
            console.say(f"Copying {destination} to {count(len(lacking), 'new node')}")
            parent, name = data_place(destination)
            listing = session.call(holder, list_folder, parent, name)
            copy_between(session.node_client(), holder.name, parent, {node.name: listing for node in lacking})
            for node in lacking:
                session.call(node, note_pushed, [destination])
    session.cluster = cluster
