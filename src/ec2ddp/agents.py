"""The laptop's end of an agent: starting `node.agent` on a host, and calling it."""

import contextlib
import functools
import hashlib
import json
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from ec2ddp.errors import Ec2ddpError, HostError, UnreachableError
from ec2ddp.node import entry
from ec2ddp.node.wire import GREETING, SILENCE_S, HungUp, NodeError, Stream, Wire

START_WAIT_S = 120
_WANTED = b"ec2ddp agent wanted\n"

# Unpacks the node package on first use, under its version, and starts the agent.
_BOOTSTRAP = """import json, os, sys
if sys.version_info < (3, 8): sys.exit("python3 is older than 3.8")
folder = os.path.expanduser(sys.argv[1]) + "/agent/" + sys.argv[2]
if not os.path.isdir(folder):
    print("\\nec2ddp agent wanted", flush=True)
    draft = folder + "." + os.urandom(4).hex()
    os.makedirs(draft + "/node")
    for name, text in json.loads(sys.stdin.readline()).items():
        with open(draft + "/node/" + name, "w", encoding="utf-8") as file: file.write(text)
    try: os.rename(draft, folder)
    except OSError: pass
sys.path.insert(0, folder)
from node.agent import main
main()"""


class AgentStream(Stream, Protocol):
    def settimeout(self, seconds: float, /) -> None: ...
    def recv_stderr(self, size: int, /) -> bytes: ...


@functools.cache
def _package() -> tuple[str, bytes]:
    sources = sorted((Path(__file__).parent / "node").glob("*.py"))
    packed = json.dumps({path.name: path.read_text(encoding="utf-8") for path in sources}).encode()
    return hashlib.sha256(packed).hexdigest()[:12], packed + b"\n"


def command(python: str, root: str) -> list[str]:
    # On one line, which any login shell can take.
    return [python, "-I", "-S", "-c", f"exec({json.dumps(_BOOTSTRAP)})", root, _package()[0]]


class ProcessStream:
    """A local process, or OpenSSH, as a stream."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process, self._socket = entry.spawn(argv, stderr=self._errors)
        except FileNotFoundError:
            raise Ec2ddpError(f"{argv[0]} is not installed on this machine. Install it.") from None
        self.recv, self.sendall = self._socket.recv, self._socket.sendall
        self.settimeout = self._socket.settimeout

    def recv_stderr(self, size: int) -> bytes:
        self._errors.seek(0)
        return self._errors.read()[-size:]

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        # The agent takes this as a hang-up, and ssh passes one on.
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)


class Agent:
    """Serves one caller at a time."""

    def __init__(self, host: str, stream: AgentStream) -> None:
        self.host = host
        self.wire = Wire(stream)
        stream.settimeout(START_WAIT_S)
        try:
            while (line := self.wire.read_line()) != GREETING:
                if line == _WANTED:
                    stream.sendall(_package()[1])
        except OSError as error:
            said = ""
            with contextlib.suppress(OSError):
                stream.settimeout(1)
                said = stream.recv_stderr(2000).decode(errors="replace").strip()
            stream.close()
            if "python3" in said:
                raise HostError(
                    host, f"{said}. ec2ddp needs Python 3.8 or later there, as python3."
                ) from None
            raise UnreachableError(host, said or f"{error}.") from None
        stream.settimeout(SILENCE_S)

    def call(self, operation: str, on_data: Callable[[bytes], object] | None = None, **arguments: Any) -> Any:
        with self.talking():
            self.wire.request(operation, **arguments)
            return self.wire.reply(on_data)

    @contextlib.contextmanager
    def talking(self) -> Iterator[Wire]:
        """For direct use of the wire. Errors come out with the host's name."""
        try:
            yield self.wire
        except NodeError as error:
            raise HostError(self.host, str(error)) from None
        except HungUp as error:
            raise UnreachableError(self.host, f"{error}. Try again; a run is not affected.") from None

    def close(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            self.wire.close()
