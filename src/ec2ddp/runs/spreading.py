"""Getting files onto many hosts: across the laptop's uplink once, and then from host to host."""

from collections.abc import Mapping
from pathlib import Path

from ec2ddp.console import Console, Progress
from ec2ddp.core.files.listing import Listing, total_size
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc import transfer
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import Host
from ec2ddp.remote.session import Session

# Below this, in all, sending to each node beats passing it on between them.
SPREAD_FROM_BYTES = 1_000_000
# Paths in requests are relative to the host's root.
ROOT = Root(".")


def distribute(
    session: Session,
    head: Host,
    folder: Path,
    wants: Mapping[Host, Listing],
    to: str,
    console: Console,
    as_listed: bool = False,
) -> None:
    wants = {node: listing for node, listing in wants.items() if listing}
    spreads = session.transport.through_door and sum(map(total_size, wants.values())) > SPREAD_FROM_BYTES

    def send(nodes: list[Host]) -> None:
        progress = Progress(console, "Uploading", sum(total_size(wants[node]) for node in nodes))

        def upload(node: Host) -> None:
            with session.agent(node).talking() as wire:
                arrived = transfer.upload(wire, str(folder), wants[node], to, progress.advance, as_listed)
            if missing := wants[node].keys() - arrived.keys():
                raise Ec2ddpError(f"{min(missing)} changed or vanished while it was being sent. Try again.")

        session.each(nodes, upload)

    if not spreads:
        return send(list(wants))
    send([head] if head in wants else [])
    others = {node.name: listing for node, listing in wants.items() if node != head}
    progress = Progress(console, "Copying between nodes", sum(map(total_size, others.values())))
    source = session.call(head, transfer.offer, head.address)
    left_out = transfer.spread(session.node_client(), source, to, others, progress.advance)
    # Where the nodes cannot reach each other the files still get there, and the run says what is wrong.
    return send([node for node in wants if node.name in left_out])
