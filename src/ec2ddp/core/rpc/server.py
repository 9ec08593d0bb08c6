"""Carrying out requests. An operation is any function of this package that takes a `Caller` first.

The calling end names the function itself, so mypy checks a call's arguments and result at both ends.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import threading
from typing import Any, Callable, NamedTuple, Sequence

from ec2ddp.core.codec import declared, decode
from ec2ddp.core.paths import POOL_FOLDERS, STORE_FOLDERS, Root
from ec2ddp.core.rpc.wire import TICK_S, Reply, Wire
from ec2ddp.errors import Ec2ddpError, NodeError

# What must be undone if the caller hangs up in the middle of an operation.
at_hang_up: list[Callable[[], None]] = []


class Request(NamedTuple):
    function: str
    args: list[Any]
    kwargs: dict[str, Any]
    # One agent on a shared disk stands in for many hosts.
    root: str | None = None


class Caller(NamedTuple):
    """Whom an operation answers, and for which root."""

    wire: Wire
    root: Root
    # Set for a caller who may use the store and nothing else.
    is_confined: bool = False

    def is_in_store(self, folder: str) -> bool:
        return folder.partition("/")[0] in STORE_FOLDERS and ".." not in folder.split("/")

    def path(self, folder: str) -> str:
        """Resolve a request's path, which is relative to the root unless it starts with / or ~."""
        if self.is_confined and not self.is_in_store(folder):
            raise NodeError(f"{folder} is no part of the store.")
        top = self.root.common if folder.partition("/")[0] in POOL_FOLDERS else self.root.path
        return os.path.normpath(os.path.join(top, os.path.expanduser(folder)))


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
    if isinstance(error, Ec2ddpError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    import traceback

    return f"ec2ddp has a bug, please report it.\n{traceback.format_exc()}"


def invoke(function: Callable[..., Any], request: Request, *first: object) -> Any:
    kinds = declared(function)
    given = {**dict(zip(list(kinds)[len(first) :], request.args)), **request.kwargs}
    return function(*first, **{name: decode(kinds[name], value) for name, value in given.items()})


def name_of(operation: Callable[..., Any]) -> str:
    return f"{operation.__module__}:{operation.__name__}"


def serve(
    wire: Wire,
    root: Root,
    only: Sequence[Callable[..., Any]] = (),
    on_hang_up: Callable[[], None] = lambda: None,
    is_confined: bool = False,
) -> None:
    def carry_out(request: Request) -> Any:
        module, _, name = request.function.partition(":")
        # By name alone, since a node that calls may have another version, with other modules.
        offered = {one.__name__: one for one in only} or vars(importlib.import_module(module))
        if name not in offered:
            raise NodeError(f"{request.function} is not offered to other nodes.")
        meant = Root(request.root) if request.root and not (only or is_confined) else root
        return invoke(offered[name], request, Caller(wire, meant, is_confined))

    answer(wire, carry_out, on_hang_up)


def serve_methods(wire: Wire, owner: object) -> None:
    """Answer calls to an object's methods, as `client.stand_in` makes them."""
    answer(wire, lambda request: invoke(getattr(owner, request.function), request))


def answer(
    wire: Wire, carry_out: Callable[[Request], Any], on_hang_up: Callable[[], None] = lambda: None
) -> None:
    """Answer until the peer hangs up. Ticks tell it that a long operation is still going."""
    busy, done = threading.Event(), threading.Event()

    def tick() -> None:
        try:
            while not done.wait(TICK_S):
                if busy.is_set():
                    wire.tick()
        except OSError:
            on_hang_up()

    threading.Thread(target=tick, daemon=True).start()
    with contextlib.suppress(OSError):
        while True:
            request = wire.receive(Request)
            busy.set()
            try:
                reply = Reply(carry_out(request))
            except Exception as error:
                reply = Reply(error=explain(error))
            busy.clear()
            wire.send(reply)
    done.set()
