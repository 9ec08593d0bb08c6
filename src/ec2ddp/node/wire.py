"""Requests and replies over any socket-like stream: an SSH channel, a pipe or a TCP connection.

A frame is a kind, a length and a payload. A request is one JSON frame, perhaps followed by data
frames. Its answer is any number of data frames and then one JSON frame.
"""

from __future__ import annotations

import json
import socket
import struct
import threading
from typing import Any, Callable, Protocol

CHUNK_BYTES = 256 * 1024
MAX_FRAME_BYTES = 256 * 1024 * 1024
TICK_S = 5
# A busy peer ticks, so this much silence means that it is gone.
SILENCE_S = 30

GREETING = b"ec2ddp agent ready\n"

_HEADER = struct.Struct(">cI")
_JSON, _DATA, _TICK = b"J", b"D", b"T"


class NodeError(Exception):
    """A failure that is meant for the user to read."""


class HungUp(ConnectionError):
    """The stream has ended, broken or gone silent."""


class Stream(Protocol):
    def recv(self, size: int, /) -> bytes: ...
    def sendall(self, data: bytes, /) -> None: ...
    def close(self) -> None: ...


class Wire:
    def __init__(self, stream: Stream, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self.stream = stream
        self.max_frame_bytes = max_frame_bytes
        self._received = bytearray()
        self._sending = threading.Lock()

    def send(self, message: dict[str, Any]) -> None:
        self._send_frame(_JSON, json.dumps(message, separators=(",", ":")).encode())

    def send_data(self, data: bytes) -> None:
        self._send_frame(_DATA, data)

    def tick(self) -> None:
        self._send_frame(_TICK, b"")

    def receive(self) -> dict[str, Any] | bytes:
        while True:
            kind, size = _HEADER.unpack(self.take(_HEADER.size))
            if kind not in (_JSON, _DATA, _TICK) or size > self.max_frame_bytes:
                raise HungUp("the peer does not speak ec2ddp's protocol")
            payload = self.take(size)
            if kind == _DATA:
                return payload
            if kind == _JSON:
                message: dict[str, Any] = json.loads(payload)
                return message

    def receive_message(self) -> dict[str, Any]:
        """The next JSON frame. Data before it is dropped."""
        while True:
            frame = self.receive()
            if isinstance(frame, dict):
                return frame

    def reply(self, on_data: Callable[[bytes], object] | None = None) -> Any:
        while True:
            frame = self.receive()
            if isinstance(frame, dict):
                if "error" in frame:
                    raise NodeError(frame["error"])
                return frame.get("result")
            if on_data:
                on_data(frame)

    def request(self, operation: str, **arguments: Any) -> None:
        self.send({"operation": operation, "arguments": arguments})

    def call(self, operation: str, **arguments: Any) -> Any:
        self.request(operation, **arguments)
        return self.reply()

    def read_line(self, limit: int = 1 << 20) -> bytes:
        """Plain text, for what comes before the first frame."""
        while b"\n" not in self._received and len(self._received) < limit:
            self._fill()
        return self.take(self._received.find(b"\n") + 1 or limit)

    def skip_to_greeting(self) -> None:
        """A login may print anything before the agent starts."""
        while self.read_line() != GREETING:
            pass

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


def dial(address: str, port: int, hello: dict[str, Any], timeout_s: float) -> Wire:
    """Connect to another node's listener. `hello` holds the token that it asks for."""
    connection = socket.create_connection((address, port), timeout_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(SILENCE_S)
    wire = Wire(connection)
    wire.send(hello)
    return wire


def listen(address: str, token: str, handle: Callable[[Wire, dict[str, Any]], None]) -> int:
    """Serve peers that know the token, each in a thread, for as long as this process lives."""
    import hmac

    server = socket.create_server((address, 0), backlog=1024)

    def greet(connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(SILENCE_S)
            wire = Wire(connection, max_frame_bytes=4096)
            hello = wire.receive_message()
            if hmac.compare_digest(str(hello.get("token")).encode(), token.encode()):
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
