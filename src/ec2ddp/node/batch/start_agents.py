"""Having the scheduler start an agent on each node of the job, and waiting for them to call."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import shutil
import socket
import subprocess
import threading
import time
import typing
from typing import Dict, Iterator, NamedTuple, Tuple

from ec2ddp.core import entry
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import write_json
from ec2ddp.core.rpc import openssh
from ec2ddp.core.rpc.bootstrap import talking
from ec2ddp.core.rpc.client import NodeClient
from ec2ddp.core.rpc.wire import Hello, Wire, listen
from ec2ddp.core.run.roster import Member, Roster
from ec2ddp.errors import NodeError
from ec2ddp.node.batch.agent import Call
from ec2ddp.node.batch.run_folder import BatchSpec, RunFolder
from ec2ddp.node.machine import facts

# A site may first have to wake a node, or to unpack an image.
START_WAIT_S = 900
END_WAIT_S = 10
# A scheduler sets these for each node.
_OF_ONE_NODE = re.compile(r"PBS_(NODENUM|TASKNUM|VNODENUM|MOMPORT)|.*_VISIBLE_DEVICES|HOSTNAME|HOST|TMPDIR")
# With these, srun would give a node's one task only a share of the node's GPUs, or refuse it.
_OF_ONE_TASK = re.compile("SLURM_(NTASKS_PER_(GPU|TRES)|(GPUS|TRES)_PER_TASK)")
_Wires = Dict[Tuple[str, str], Wire]


class JobNodes(NamedTuple):
    """Two clients of the job's nodes, so that one can be called while its log is read."""

    client: NodeClient
    readers: NodeClient


def read_nodefile(path: str) -> list[str]:
    """The hosts of PBS's node file. It gives each process a line, so they repeat."""
    try:
        with open(path, errors="replace") as file:
            return re.findall(r"[a-z0-9._-]+", file.read().lower())
    except OSError as error:
        raise NodeError(f"PBS_NODEFILE {path}: {error.strerror}. Run this on the job's first node.") from None


@contextlib.contextmanager
def start_agents(folder: RunFolder, spec: BatchSpec, job_id: str | None) -> Iterator[JobNodes]:
    token, arrivals = os.urandom(16).hex(), typing.cast("queue.Queue[tuple[Hello, Wire]]", queue.Queue())
    wires: _Wires = {}

    def greet(wire: Wire, hello: Hello) -> None:
        typing.cast(socket.socket, wire.stream).settimeout(None)  # A job may be suspended for days.
        arrivals.put((hello, wire))
        threading.Event().wait()

    addresses = _own_addresses() if job_id or _is_in_nodefile() else ["127.0.0.1"]
    port = listen(addresses[0] if len(addresses) == 1 else "", token, greet)
    is_slurm = bool(spec.about.batch and spec.about.batch.scheduler == "slurm")
    # Only srun carries the variables along.
    env = {
        name: value for name, value in os.environ.items() if not (is_slurm or _OF_ONE_NODE.fullmatch(name))
    }
    # A new name each time, because NFS remembers that a file was missing.
    write_json(path := f"{folder.path}/.call-{os.urandom(4).hex()}", Call(addresses, port, token, env))
    starters: list[subprocess.Popen[bytes]] = []
    try:
        agent = entry.command("batch.agent", path)
        own = {name: value for name, value in os.environ.items() if not _OF_ONE_TASK.fullmatch(name)}
        for argv in _by_slurm(spec, agent) if is_slurm and job_id else _by_pbs(spec, agent):
            starters.append(subprocess.Popen(argv, stdin=subprocess.DEVNULL, env=own, preexec_fn=os.setpgrp))
        _await(wires, arrivals, starters, spec.about.nodes)
        discard(path)
        roster = Roster(spec.about.cluster, _members(folder, wires))
        yield JobNodes(*(_client(roster, wires, purpose) for purpose in ("join", "files")))
    finally:
        discard(path)
        for wire in wires.values():
            with contextlib.suppress(OSError):
                typing.cast(socket.socket, wire.stream).shutdown(socket.SHUT_RDWR)
        give_up_at = time.monotonic() + (END_WAIT_S if len(wires) == 2 * spec.about.nodes else 0)
        for starter in starters:
            with contextlib.suppress(subprocess.TimeoutExpired):
                starter.wait(max(0, give_up_at - time.monotonic()))
            starter.terminate()


def _client(roster: Roster, wires: _Wires, purpose: str) -> NodeClient:
    return NodeClient(roster, lambda name: talking(name, wires[name, purpose]))


def _is_in_nodefile() -> bool:
    """Whether this host is in a PBS job. Outside any, the script keeps to loopback."""
    hosts = read_nodefile(os.environ.get("PBS_NODEFILE", os.devnull))
    return socket.gethostname().lower().partition(".")[0] in {host.partition(".")[0] for host in hosts}


def _own_addresses() -> list[str]:
    """This host's addresses. First is the one of its name, on the network that the site means."""
    real = [ip for name, ip in facts.interfaces().items() if not name.startswith(facts.UNREAL_INTERFACES)]
    named = facts.resolve_name(socket.gethostname())
    return sorted(real, key=lambda address: address != named) or ["127.0.0.1"]


def _by_slurm(spec: BatchSpec, agent: list[str]) -> list[list[str]]:
    size = spec.about.nodes
    shape = [f"--nodes={size}", f"--ntasks={size}", "--ntasks-per-node=1", "--cpu-bind=none", "--export=ALL"]
    if any(flag.startswith("--container") for flag in spec.srun_flags):
        agent = ["python3", *agent[1:]]
    flags = [re.sub(r"(?<=[=,:])~/", os.path.expanduser("~/"), flag) for flag in spec.srun_flags]
    # The runners see to it themselves that all end when one does.
    return [["srun", *shape, "--kill-on-bad-exit=0", "--wait=0", *flags, *agent]]


def _by_pbs(spec: BatchSpec, agent: list[str]) -> list[list[str]]:
    size = spec.about.nodes
    lines = read_nodefile(os.environ.get("PBS_NODEFILE", "")) if size > 1 else ["localhost"]
    if len(hosts := list(dict.fromkeys(lines))) != size:
        raise NodeError(
            f"{size} nodes were requested, but PBS_NODEFILE names {len(hosts)}: {' '.join(hosts)}"
        )
    by_pbsdsh = spec.remote_shell == "pbsdsh" or (not spec.remote_shell and shutil.which("pbsdsh"))

    def on(rank: int, host: str) -> list[str]:
        if not rank:
            return [*agent, "0"]
        if by_pbsdsh:
            return ["pbsdsh", "-n", str(lines.index(host)), "--", *agent, str(rank)]
        return openssh.command(host, [*agent, str(rank)])

    return [on(rank, host) for rank, host in enumerate(hosts)]


def _await(
    wires: _Wires,
    arrivals: queue.Queue[tuple[Hello, Wire]],
    starters: list[subprocess.Popen[bytes]],
    size: int,
) -> None:
    give_up_at = time.monotonic() + START_WAIT_S
    while len(wires) < 2 * size:
        with contextlib.suppress(queue.Empty):
            hello, wire = arrivals.get(timeout=0.1)
            wires[f"node{hello.node}", hello.purpose] = wire
            continue
        # The pbsdsh of OpenPBS ends with status 0, whatever has become of its task.
        ended = [starter for starter in starters if starter.poll() is not None]
        if ended or time.monotonic() > give_up_at:
            absent = next(f"node{rank}" for rank in range(size) if (f"node{rank}", "files") not in wires)
            absent = f"node{starters.index(ended[0])}" if ended and len(starters) > 1 else absent
            program = typing.cast("list[str]", (ended or starters)[-1].args)[0]
            raise NodeError(f"{program} started no agent on {absent}. The job's output may say why.")


def _members(folder: RunFolder, wires: _Wires) -> list[Member]:
    """The nodes with their addresses. The head's own is that at which the others reached it."""
    links = [
        typing.cast(socket.socket, wires[f"node{rank}", "join"].stream) for rank in range(len(wires) // 2)
    ]
    ends = [(link.getpeername()[0], link.getsockname()[0]) for link in links]
    own = next((here for there, here in ends if there != here), ends[0][1])
    return [
        Member(f"node{rank}", own if there == here else there, folder.node(rank).root.path)
        for rank, (there, here) in enumerate(ends)
    ]
