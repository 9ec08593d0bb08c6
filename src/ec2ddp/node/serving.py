"""Answering requests on a wire, and the operations on files that any ec2ddp process offers."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Callable, Mapping, NamedTuple

from . import files
from .paths import Root
from .wire import TICK_S, NodeError, Wire, dial, listen


class Caller(NamedTuple):
    """An operation's first argument: whom it answers, and for which root."""

    wire: Wire
    root: Root


Operations = Mapping[str, Callable[..., Any]]


class StandardStreams:
    def recv(self, size: int) -> bytes:
        return os.read(0, size)

    def sendall(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(1, view) :]

    def close(self) -> None:
        pass


def explain(error: Exception) -> str:
    if isinstance(error, NodeError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    import traceback

    return f"ec2ddp has a bug, please report it.\n{traceback.format_exc()}"


def serve(
    wire: Wire, root: Root, operations: Operations, on_hang_up: Callable[[], None] | None = None
) -> None:
    """Answer until the peer hangs up. Ticks tell it that a long operation is still going."""
    busy, done = threading.Event(), threading.Event()

    def tick() -> None:
        try:
            while not done.wait(TICK_S):
                if busy.is_set():
                    wire.tick()
        except OSError:
            if on_hang_up:
                on_hang_up()

    threading.Thread(target=tick, daemon=True).start()
    with contextlib.suppress(OSError):
        while True:
            request = wire.receive_message()
            arguments = request["arguments"]
            # A request about a lost node is answered from the mirror that the door holds of it.
            mirrored = arguments.pop("mirror_of", None)
            caller = Caller(wire, root.mirror(mirrored) if mirrored else root)
            busy.set()
            try:
                answer = {"result": operations[request["operation"]](caller, **arguments)}
            except Exception as error:
                answer = {"error": explain(error)}
            busy.clear()
            wire.send(answer)
    done.set()


def resolve(caller: Caller, folder: str) -> str:
    """A request's paths are relative to the root, unless they start with / or ~."""
    return os.path.normpath(os.path.join(caller.root.path, os.path.expanduser(folder)))


def _list(caller: Caller, folder: str, name: str | None = None) -> files.Listing:
    path = resolve(caller, folder)
    return files.list_path(os.path.join(path, name)) if name else files.list_files(path)


def _make_room(caller: Caller, folder: str, listing: files.Listing) -> dict[str, int]:
    offsets = files.partial_offsets(resolve(caller, folder), listing)
    files.require_space(resolve(caller, folder), files.total_size(listing) - sum(offsets.values()))
    return offsets


def _receive(caller: Caller, folder: str, keep_age: bool) -> files.Listing:
    return files.receive_files(caller.wire, resolve(caller, folder), keep_age)


def _send(caller: Caller, folder: str, listing: files.Listing, offsets: dict[str, int]) -> None:
    files.send_files(caller.wire, resolve(caller, folder), listing, offsets)


def _remove(caller: Caller, folder: str, names: list[str]) -> None:
    files.remove_files(resolve(caller, folder), names)


def _offer(caller: Caller, address: str, token: str) -> int:
    """Let other hosts pull files from this one, for as long as the session lasts."""
    return listen(address, token, lambda wire, _: serve(wire, caller.root, {"send": _send}))


def _pull(
    caller: Caller, peer: list[Any], source: str, listing: files.Listing, folder: str
) -> files.Listing | None:
    """Copy from a host that has made an offer. None if it cannot be reached."""
    address, port, token = peer
    _make_room(caller, folder, listing)
    try:
        wire = dial(address, port, {"token": token}, 3)
    except OSError:
        return None
    with contextlib.closing(wire):
        return files.download(wire, source, listing, resolve(caller, folder))


FILE_OPERATIONS: Operations = {
    "list": _list,
    "make_room": _make_room,
    "receive": _receive,
    "send": _send,
    "remove": _remove,
    "offer": _offer,
    "pull": _pull,
}
