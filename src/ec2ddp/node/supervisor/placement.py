"""Pure: where the next run finds its GPUs free."""

from __future__ import annotations

from typing import Mapping, Sequence

from ec2ddp.core.run.queue import Ticket


def place(
    ticket: Ticket, going: Mapping[str, Sequence[str] | None], others: Sequence[Ticket]
) -> tuple[list[str], list[int]] | None:
    """Choose a run's nodes and its slots on each, or None if it must wait.

    `going` has the runs on each node, in the nodes' order, and None for a node that cannot be used.
    """
    wanted, size = ticket.share or (1, 1)
    packed = {other.id: other for other in others if other.slots}

    def free_on(node: str) -> list[int]:
        runs = {*(going.get(node) or ()), *(other.id for other in others if node in other.about.node_names)}
        if going.get(node) is None or (runs and not (ticket.share and runs <= packed.keys())):
            return []
        return sorted(set(range(size)) - {slot for run in runs for slot in packed[run].slots})

    candidates = ticket.about.node_names if ticket.is_pinned else list(going)
    fitting = {node: free for node in candidates if len(free := free_on(node)) >= wanted}
    if len(fitting) < max(1, ticket.about.nodes):
        return None
    # The fullest first, which keeps whole nodes free for larger runs.
    nodes = sorted(fitting, key=lambda node: len(fitting[node]))[: ticket.about.nodes or None]
    return nodes, fitting[nodes[0]][:wanted] if wanted < size else []
