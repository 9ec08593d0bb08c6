"""The calling end of an agent: starting one on a host, with its code, and talking to it."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import json
import socket
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import ContextManager, Iterator, Protocol, Sequence

from ec2ddp.core import entry
from ec2ddp.core.entry import job_modules
from ec2ddp.core.rpc.wire import GREETING, SILENCE_S, HungUp, Stream, Wire
from ec2ddp.errors import Ec2ddpError, HostError, NodeError, UnreachableError

START_WAIT_S = 120
_WANTED = b"ec2ddp agent wanted\n"

# What a shell exits with when it finds no such command. The program below does so too.
_NO_PYTHON = 127
# Unpacks the hosts' code on first use, under its version, and starts the agent.
_BOOTSTRAP = """import json, os, sys
if sys.version_info < (3, 8): sys.stderr.write("python3 is older than 3.8"); sys.exit(127)
folder = os.path.expanduser(sys.argv[1]) + "/agent/" + sys.argv[2]
if not os.path.isdir(folder):
    print("\\nec2ddp agent wanted", flush=True)
    import base64, zlib
    draft = folder + "." + os.urandom(4).hex()
    for name, text in json.loads(zlib.decompress(base64.b64decode(sys.stdin.readline()))).items():
        os.makedirs(os.path.dirname(draft + "/ec2ddp/" + name), exist_ok=True)
        with open(draft + "/ec2ddp/" + name, "w", encoding="utf-8") as file: file.write(text)
    try: os.rename(draft, folder)
    except OSError: pass
sys.path.insert(0, folder)
from ec2ddp.node.agent.main import main
main()"""


class AgentStream(Stream, Protocol):
    def settimeout(self, seconds: float, /) -> None: ...
    def last_words(self) -> tuple[int | None, str]:
        """The exit status, if the command has ended, and the end of its stderr."""


@functools.lru_cache(maxsize=None)
def _package() -> tuple[str, bytes]:
    top = Path(__file__).parents[2]
    paths = [top / "errors.py", *sorted(top.glob("core/**/*.py")), *sorted(top.glob("node/**/*.py"))]
    sources = {str(path.relative_to(top)): path.read_text(encoding="utf-8") for path in paths}
    sources.update({f"trainers/{name}": text for name, text in job_modules().items()})
    packed = json.dumps({"__init__.py": "", **sources}).encode()
    return hashlib.sha256(packed).hexdigest()[:12], packed


@functools.lru_cache(maxsize=None)
def _package_as_line() -> bytes:
    """The hosts' code, compressed, since it crosses the uplink for each new host."""
    return base64.b64encode(zlib.compress(_package()[1])) + b"\n"


def code_folder(root: str) -> str:
    """Where an agent unpacks the package."""
    return f"{root}/agent/{_package()[0]}"


def agent_command(python: str, root: str) -> list[str]:
    # On one line, since tcsh takes no line break within quotes.
    return [python, "-I", "-S", "-c", f"exec({json.dumps(_BOOTSTRAP)})", root, _package()[0]]


class Agent:
    """A connection to a host's agent, for one caller at a time."""

    def __init__(self, host: str, stream: AgentStream) -> None:
        self.host = host
        self.wire = Wire(stream)
        stream.settimeout(START_WAIT_S)
        try:
            while (line := self.wire.read_line()) != GREETING:
                if line == _WANTED:
                    stream.sendall(_package_as_line())
        except OSError as error:
            status, said = stream.last_words()
            stream.close()
            if status == _NO_PYTHON:
                raise HostError(
                    host, f"{said}. ec2ddp needs Python 3.8 or later there, as python3."
                ) from None
            raise UnreachableError(host, said or f"{error}.") from None
        stream.settimeout(SILENCE_S)

    def talking(self) -> ContextManager[Wire]:
        return talking(self.host, self.wire)

    def close(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            self.wire.close()


@contextlib.contextmanager
def talking(host: str, wire: Wire) -> Iterator[Wire]:
    """Lend a wire, and add the host's name to errors on it."""
    try:
        yield wire
    except NodeError as error:
        raise HostError(host, str(error)) from None
    except HungUp as error:
        raise UnreachableError(host, f"{error}. Try again; a run is not affected.") from None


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

    def last_words(self) -> tuple[int | None, str]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._errors.seek(0)
        return self._process.returncode, self._errors.read()[-2000:].decode(errors="replace").strip()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        # The agent takes this as a hang-up, and ssh passes one on.
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
