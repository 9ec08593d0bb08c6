"""A node's copy of the queue, with the runs' code and data, from which a new bastion gets it back."""

from __future__ import annotations

import contextlib
import os
import sys

from ec2ddp.core import entry
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import remove_files
from ec2ddp.core.files.listing import list_files
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.plan import PLAN, Plan
from ec2ddp.core.run.queue import Ticket
from ec2ddp.core.run.roster import StoreAt
from ec2ddp.core.store import pool
from ec2ddp.core.store.connect import open_store
from ec2ddp.core.store.protocol import copy_key, read_document
from ec2ddp.errors import NodeError
from ec2ddp.node.saves.stored_copy import store_waiting
from ec2ddp.node.supervisor.tickets import TICKET

COPY_WAIT_S = 3600
# Data is taken along only if it leaves most of the disk to the runs.
MAX_SHARE_OF_ROOM = 0.5


def _folder(root: Root) -> str:
    return f"{root.path}/spare-queue"


def _tickets(root: Root) -> list[Ticket]:
    found = (
        TICKET.read_cache(f"{_folder(root)}/{name}")
        for name in list_files(_folder(root))
        if name.endswith(".json")
    )
    return sorted(filter(None, found), key=lambda ticket: ticket.number)


def keep_only(caller: Caller, ids: list[str]) -> list[str]:
    """Forget the runs that have left the queue, and return those of which there is no copy."""
    names, wanted = list_files(_folder(caller.root)), set(ids)
    remove_files(_folder(caller.root), [name for name in names if name.rpartition(".")[0] not in wanted])
    return [run_id for run_id in ids if f"{run_id}.json" not in names]


def add(caller: Caller, at: StoreAt, tickets: list[Ticket]) -> None:
    for ticket in tickets:
        TICKET.write(f"{_folder(caller.root)}/{ticket.id}.json", ticket)
    if at.host:  # A bucket outlasts the bastion by itself.
        entry.in_background("supervisor.spare_queue", caller.root.path, at.host)


def give_back(caller: Caller, at: StoreAt) -> list[Ticket]:
    """Put the queued runs in a new bastion's store, and return their tickets."""
    root, tickets = caller.root, _tickets(caller.root)
    if at.host and tickets:
        store = open_store(at, root)
        for ticket in tickets:
            if plan := PLAN.read_cache(f"{_folder(root)}/{ticket.id}.plan"):
                for key in _trees(plan):
                    pool.send_tree(root.common, store, ticket.about.group, key)
                if not os.path.exists(root.run(ticket.id).plan):
                    store_waiting(store, plan)
    return tickets


def _trees(plan: Plan) -> list[str]:
    return [*filter(None, [plan.job.code]), *plan.about.data.values()]


def main() -> None:
    root = Root(sys.argv[1])
    with locks.acquire(f"{root.path}/spare-queue.lock", COPY_WAIT_S) or contextlib.nullcontext():
        store = open_store(StoreAt(sys.argv[2]), root)
        for ticket in _tickets(root):
            path = f"{_folder(root)}/{ticket.id}.plan"
            if os.path.exists(path) or not (
                plan := read_document(store, f"{copy_key('node0', ticket.id)}/plan.json", PLAN)
            ):
                continue
            with locks.acquire(f"{root.common}/setup.lock", COPY_WAIT_S) or contextlib.nullcontext():
                for key in _trees(plan):
                    with contextlib.suppress(NodeError):
                        pool.get_tree(store, root.common, ticket.about.group, key, share=MAX_SHARE_OF_ROOM)
            PLAN.write(path, plan)
