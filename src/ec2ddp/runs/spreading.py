"""Getting files onto many hosts: across the laptop's uplink once, and then from host to host."""

import queue
from collections.abc import Mapping
from pathlib import Path

from ec2ddp.console import Console, Progress
from ec2ddp.core.files.listing import Listing, total_size
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc import transfer
from ec2ddp.core.run.roster import Endpoint
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import Host
from ec2ddp.remote.session import Session

# Below this, in all, sending to each node beats passing it on between them.
SPREAD_FROM_BYTES = 1_000_000
# Paths in requests are relative to the host's root.
ROOT = Root(".")


def distribute(
    session: Session, head: Host, folder: Path, wants: Mapping[Host, Listing], to: str, console: Console
) -> None:
    wants = {node: listing for node, listing in wants.items() if listing}
    spreads = session.transport.through_door and sum(map(total_size, wants.values())) > SPREAD_FROM_BYTES

    def send(nodes: list[Host]) -> None:
        progress = Progress(console, "Uploading", sum(total_size(wants[node]) for node in nodes))

        def upload(node: Host) -> None:
            with session.agent(node).talking() as wire:
                arrived = transfer.upload(wire, str(folder), wants[node], to, on_bytes=progress.advance)
            if missing := wants[node].keys() - arrived.keys():
                raise Ec2ddpError(f"{min(missing)} changed or vanished while it was being sent. Try again.")

        session.each(nodes, upload)

    if not spreads:
        return send(list(wants))
    send([head] if head in wants else [])
    others = {node: listing for node, listing in wants.items() if node != head}
    # Where the nodes cannot reach each other the files still get there, and the run says what is wrong.
    return send(_spread(session, head, others, to, console))


def _spread(
    session: Session, head: Host, wants: Mapping[Host, Listing], folder: str, console: Console
) -> list[Host]:
    """Each node that has the files serves the next, so the copies double. Returns the nodes left out."""
    holders: queue.Queue[Endpoint | None] = queue.Queue()
    holders.put(session.call(head, transfer.offer, head.address))
    progress = Progress(console, "Copying between nodes", sum(map(total_size, wants.values())))

    def pull(node: Host) -> bool:
        holder, whole = holders.get(), False
        try:
            whole = holder is not None and session.call(
                node, transfer.pull, holder, folder, wants[node], folder
            )
        finally:
            holders.put(holder if whole else None)
        if whole:
            holders.put(session.call(node, transfer.offer, node.address))
            progress.advance(total_size(wants[node]))
        return whole

    return [node for node, whole in session.each(wants, pull).items() if not whole]
