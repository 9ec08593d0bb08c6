"""Copying files from and to another host: the operations there, and the functions that call them here."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import re
from typing import Callable

from ec2ddp.core.files.copying import inside, remove_files, require_space
from ec2ddp.core.files.listing import Listing, list_files, list_path, total_size
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.client import NodeClient, begin_call, call
from ec2ddp.core.rpc.server import Caller, serve
from ec2ddp.core.rpc.streaming import OnBytes, Sources, partial_offsets, receive_files, send_files
from ec2ddp.core.rpc.wire import Hello, Wire, dial, listen
from ec2ddp.core.run.roster import Endpoint


def list_folder(caller: Caller, folder: str, name: str | None = None) -> Listing:
    path = caller.path(folder)
    return list_path(inside(path, name)) if name else list_files(path)


def make_room(caller: Caller, folder: str, listing: Listing) -> dict[str, int]:
    offsets = partial_offsets(caller.path(folder), listing)
    require_space(caller.path(folder), total_size(listing) - sum(offsets.values()))
    return offsets


def receive(caller: Caller, folder: str) -> Listing:
    return receive_files(caller.wire, caller.path(folder), inert=caller.is_in_store(folder))


def send(caller: Caller, folder: str, listing: Listing, offsets: dict[str, int]) -> None:
    send_files(caller.wire, caller.path(folder), listing, offsets, are_blobs=_holds_blobs(folder))


def _holds_blobs(folder: str) -> bool:
    return bool(re.fullmatch("pool|saves/[^/]+/blobs", folder))


def remove(caller: Caller, folder: str, names: list[str]) -> None:
    remove_files(caller.path(folder), names)


def offer(caller: Caller, address: str) -> Endpoint:
    """Let other hosts pull files from this one, for as long as the session lasts."""
    return serving(caller.root, address, (send,))


@functools.lru_cache(maxsize=None)
def serving(root: Root, address: str, only: tuple[Callable[..., object], ...]) -> Endpoint:
    token = os.urandom(16).hex()
    return Endpoint(address, listen(address, token, lambda wire, _: serve(wire, root, only)), token)


def pull(caller: Caller, peer: Endpoint, source: str, listing: Listing, folder: str) -> bool:
    """Copy from a host that has made an offer. False if it cannot be reached, or lacks some."""
    make_room(caller, folder, listing)
    try:
        wire = dial(peer.address, peer.port, Hello(peer.token), 3)
    except OSError:
        return False
    with contextlib.closing(wire):
        return len(download(wire, source, listing, caller.path(folder))) == len(listing)


def spread(
    client: NodeClient,
    source: Endpoint,
    folder: str,
    wants: dict[str, Listing],
    on_bytes: OnBytes = lambda _: None,
) -> list[str]:
    """Copy a folder's files to nodes, each of which then serves the next. Returns the nodes left out."""
    holders: queue.Queue[Endpoint | None] = queue.Queue()
    holders.put(source)

    def copy_to(node: str) -> bool:
        holder, is_whole = holders.get(), False
        try:
            is_whole = holder is not None and client.call(node, pull, holder, folder, wants[node], folder)
        finally:
            holders.put(holder if is_whole else None)
        if is_whole:
            holders.put(client.call(node, offer, client.roster.member(node).address))
            on_bytes(total_size(wants[node]))
        return is_whole

    return [node for node, is_whole in client.each(filter(wants.get, wants), copy_to).items() if not is_whole]


def download(wire: Wire, source: str, listing: Listing, to: str, on_bytes: OnBytes | None = None) -> Listing:
    def attempt(wanted: Listing) -> Listing:
        sending = begin_call(wire, send, source, wanted, partial_offsets(to, wanted))
        arrived = receive_files(wire, to, on_bytes)
        sending.result()
        return arrived

    return _twice(attempt, listing)


def upload(
    wire: Wire,
    source: Sources,
    listing: Listing,
    to: str,
    on_bytes: OnBytes | None = None,
    as_listed: bool = False,
) -> Listing:
    def attempt(wanted: Listing) -> Listing:
        offsets = call(wire, make_room, to, wanted)
        receiving = begin_call(wire, receive, to)
        send_files(wire, source, wanted, offsets, on_bytes, as_listed, _holds_blobs(to))
        return receiving.result()

    return _twice(attempt, listing)


def _twice(attempt: Callable[[Listing], Listing], listing: Listing) -> Listing:
    """Transfer files, and try once more those whose checksum fails."""
    arrived: Listing = {}
    for _ in range(2):
        if missing := {name: entry for name, entry in listing.items() if name not in arrived}:
            arrived.update(attempt(missing))
    return arrived
