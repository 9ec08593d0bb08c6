"""Typed messages and bulk data over any socket-like stream: an SSH channel, a pipe or a TCP connection.

A frame is a kind, a length and a payload. A request is one message, perhaps followed by data frames.
Its answer is any number of data frames and then one `Reply`.
"""

from __future__ import annotations

import json
import socket
import struct
import threading
import time
from typing import Any, Callable, Literal, NamedTuple, Protocol, TypeVar

from ec2ddp.core.codec import decode, encode
from ec2ddp.core.files.listing import CHUNK_BYTES
from ec2ddp.errors import NodeError

MAX_FRAME_BYTES = 256 * 1024 * 1024
TICK_S = 5
# A busy peer ticks, so this much silence means that it is gone.
SILENCE_S = 30

GREETING = b"ec2ddp agent ready\n"

_HEADER = struct.Struct(">cI")
_JSON, _DATA, _TICK = b"J", b"D", b"T"

Message = TypeVar("Message")
Purpose = Literal[
    "files",
    "join",
    "mpi",
    "keeper",
    "news",
    "blobs",
    "stacks",
    "lost",
    "signal",
    "environment",
    "switch",
    "variables",
]
OnData = Callable[[bytes], object]


class HungUp(ConnectionError):
    """The stream has ended, broken or gone silent."""


class Stream(Protocol):
    def recv(self, size: int, /) -> bytes: ...
    def sendall(self, data: bytes, /) -> None: ...
    def close(self) -> None: ...


class Reply(NamedTuple):
    result: Any = None
    error: str | None = None


class Hello(NamedTuple):
    """The first message to another node's listener."""

    token: str
    purpose: Purpose = "files"
    node: str = ""


class Wire:
    def __init__(self, stream: Stream, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self.stream = stream
        self.max_frame_bytes = max_frame_bytes
        self.heard = time.monotonic()
        # Which root the next calls are about, if not the other end's own.
        self.root: str | None = None
        self._received = bytearray()
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        self._send_frame(_JSON, encode(message).encode())

    def send_data(self, data: bytes) -> None:
        self._send_frame(_DATA, data)

    def tick(self) -> None:
        self._send_frame(_TICK, b"")

    def receive(self, kind: type[Message], on_data: OnData | None = None) -> Message:
        """The next message. Data before it goes to `on_data`, or is dropped."""
        while (frame := self._next_frame())[0] == _DATA:
            if on_data:
                on_data(frame[1])
        return decode(kind, json.loads(frame[1]))

    def receive_data(self) -> bytes:
        kind, payload = self._next_frame()
        if kind != _DATA:
            raise NodeError(decode(Reply, json.loads(payload)).error or "the transfer ended early.")
        return payload

    def reply(self, kind: type[Message], on_data: OnData | None = None) -> Message:
        reply = self.receive(Reply, on_data)
        if reply.error is not None:
            raise NodeError(reply.error)
        return decode(kind, reply.result)

    def _next_frame(self) -> tuple[bytes, bytes]:
        while True:
            kind, size = _HEADER.unpack(self.take(_HEADER.size))
            if kind not in (_JSON, _DATA, _TICK) or size > self.max_frame_bytes:
                raise HungUp("the peer does not speak ec2ddp's protocol")
            if kind != _TICK:
                return kind, self.take(size)

    def read_line(self, limit: int = 1 << 20) -> bytes:
        """Read plain text, which comes before the first frame."""
        while b"\n" not in self._received and len(self._received) < limit:
            self._fill()
        return self.take(self._received.find(b"\n") + 1 or limit)

    def close(self) -> None:
        self.stream.close()

    def _send_frame(self, kind: bytes, payload: bytes) -> None:
        with self._sending:
            try:
                self.stream.sendall(_HEADER.pack(kind, len(payload)) + payload)
            except Exception as error:  # An SSH library has errors of its own.
                raise HungUp(str(error) or "the connection stalled") from error

    def take(self, size: int) -> bytes:
        while len(self._received) < size:
            self._fill()
        taken = bytes(memoryview(self._received)[:size])
        del self._received[:size]
        return taken

    def _fill(self) -> None:
        try:
            data = self.stream.recv(CHUNK_BYTES)
        except Exception as error:
            raise HungUp(str(error) or "the connection went silent") from error
        if not data:
            raise HungUp("the connection was closed")
        self._received += data
        self.heard = time.monotonic()


def dial(address: str, port: int, hello: Hello, timeout_s: float) -> Wire:
    connection = socket.create_connection((address, port), timeout_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(SILENCE_S)
    wire = Wire(connection)
    wire.send(hello)
    return wire


def listen(address: str, token: str, handle: Callable[[Wire, Hello], None]) -> int:
    """Serve peers that know the token, each in a thread, for as long as this process lives."""
    import hmac

    server = socket.create_server((address, 0), backlog=1024)

    def greet(connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(SILENCE_S)
            wire = Wire(connection, max_frame_bytes=4096)
            hello = wire.receive(Hello)
            if hmac.compare_digest(ascii(hello and hello.token), ascii(token)):
                wire.max_frame_bytes = MAX_FRAME_BYTES
                handle(wire, hello)
        except (OSError, ValueError):
            pass  # A port scan, or a peer that went away.
        finally:
            connection.close()

    def accept() -> None:
        while True:
            threading.Thread(target=greet, args=(server.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    port: int = server.getsockname()[1]
    return port
