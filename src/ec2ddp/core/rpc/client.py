"""Calling an operation at the other end of a wire."""

from __future__ import annotations

import contextlib
import functools
import typing
from typing import TYPE_CHECKING, Callable, ContextManager, Generic, Iterable, Iterator, NamedTuple, TypeVar

from ec2ddp.core import parallel
from ec2ddp.core.codec import declared
from ec2ddp.core.rpc.server import Caller, Request, name_of
from ec2ddp.core.rpc.wire import OnData, Wire
from ec2ddp.core.run.roster import Roster

if TYPE_CHECKING:
    from typing import Concatenate, ParamSpec

    P = ParamSpec("P")
R = TypeVar("R")


class Pending(Generic[R]):
    def __init__(self, wire: Wire, kind: type[R]) -> None:
        self._wire, self._kind = wire, kind

    def result(self, on_data: OnData | None = None) -> R:
        return self._wire.reply(self._kind, on_data)


def begin_call(
    wire: Wire, operation: Callable[Concatenate[Caller, P], R], /, *args: P.args, **kwargs: P.kwargs
) -> Pending[R]:
    wire.send(Request(name_of(operation), list(args), kwargs, wire.root))
    return Pending(wire, declared(operation)["return"])


def call(
    wire: Wire, operation: Callable[Concatenate[Caller, P], R], /, *args: P.args, **kwargs: P.kwargs
) -> R:
    return begin_call(wire, operation, *args, **kwargs).result()


def kept_open(connect: Callable[[], Wire]) -> Callable[[], ContextManager[Wire]]:
    """Lends a connection to one caller at a time, and makes a new one after any error."""
    idle: list[Wire] = []

    @contextlib.contextmanager
    def lend() -> Iterator[Wire]:
        try:
            wire = idle.pop()
        except IndexError:
            wire = connect()
        try:
            yield wire
        except BaseException:
            wire.close()
            raise
        idle.append(wire)

    return lend


def stand_in(kind: type[R], connect: Callable[[], Wire]) -> R:
    """An object whose methods are those of a `kind` on another node. After a break it connects anew."""
    connection = kept_open(connect)

    def forward(name: str, *args: object) -> object:
        with connection() as wire:
            wire.send(Request(name, list(args), {}))
            return wire.reply(declared(getattr(kind, name))["return"])

    class StandIn:
        def __getattr__(self, name: str) -> Callable[..., object]:
            return functools.partial(forward, name)

    return typing.cast(R, StandIn())


class NodeClient(NamedTuple):
    roster: Roster
    talking: Callable[[str], ContextManager[Wire]]

    def call(
        self, node: str, operation: Callable[Concatenate[Caller, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        with self.talking(node) as wire:
            return begin_call(wire, operation, *args, **kwargs).result()

    def each(self, nodes: Iterable[str], work: Callable[[str], R]) -> dict[str, R]:
        nodes = list(nodes)
        return dict(zip(nodes, parallel.each(work, nodes)))
