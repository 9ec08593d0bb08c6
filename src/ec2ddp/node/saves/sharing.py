"""What nodes see of each other's files: all that was written before a barrier, until the first step."""

from __future__ import annotations

import re

from ec2ddp.core.files.listing import Listing
from ec2ddp.node.saves.ledger import Ledger

# The error that names a missing file is among a rank's last lines.
ERROR_LINES = 4


def share(ledger: Ledger) -> None:
    """Give each node what the others have written, but for the names that it has written itself."""
    written = ledger.each(lambda _, keeper: keeper.written())
    writers = {name: rank for rank in reversed(range(len(written))) for name in written[rank]}

    def offers(rank: int) -> list[Listing]:
        return [
            {
                name: entry
                for name, entry in listing.items()
                if writers[name] == writer and name not in written[rank]
            }
            for writer, listing in enumerate(written)
        ]

    if writers and (size := max(ledger.each(lambda rank, keeper: keeper.receive(offers(rank))))):
        ledger.note(f"shared {size} file{'s' * (size != 1)} between the nodes at a barrier")


def missing_file(ledger: Ledger, node: str, tail: str) -> str | None:
    """Say so if an error names a file or folder that another node has, and this one lacks."""
    names = [peer.name for peer in ledger.plan.peers]
    if node not in names or len(names) == 1 or ledger.plan.shares_work:
        return None
    error = "\n".join(line for line in tail.splitlines()[-ERROR_LINES:] if not line.startswith(" "))
    written = ledger.each(lambda _, keeper: keeper.written())
    found = [
        (name, names[rank])
        for rank, listing in enumerate(written)
        for name in (name.rstrip("/") for name in listing.keys() - written[names.index(node)].keys())
        if name in error and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", error)
    ]
    for name, holder in sorted(found, key=lambda pair: -len(pair[0])):
        if not ledger.keepers[names.index(node)].has(name):
            return (
                f"{name} is on {holder}, but not on {node}: nodes share files only at a barrier before the "
                "first step. Have each node write its own (on LOCAL_RANK 0), or read it on the node that "
                "wrote it and broadcast it"
            )
    return None
