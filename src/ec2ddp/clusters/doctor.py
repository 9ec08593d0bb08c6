"""Checks every node and the links between them, and names the cause and the fix of what is wrong."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ec2ddp.clusters import all_reduce
from ec2ddp.console import Console
from ec2ddp.errors import UnreachableError
from ec2ddp.model.checks import Check as Check, judged
from ec2ddp.model.cluster import Host
from ec2ddp.model.units import count, format_size
from ec2ddp.node.agent import inspection
from ec2ddp.node.agent.inspection import Findings, Listener
from ec2ddp.node.attempts import probe_node
from ec2ddp.node.planning.planner import NodeFacts
from ec2ddp.remote.session import Session

MAX_SKEW_S = 5
LOW_DISK_BYTES = 2_000_000_000
# Past this many nodes each tries the head and its neighbour, and not every other.
ALL_PAIRS_UP_TO = 16


@dataclass(frozen=True)
class Report:
    checks: list[Check]
    # What `nvidia-smi topo -m` and `nvidia-smi nvlink --status` print, by node.
    topology: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)


@dataclass(frozen=True)
class _Examined:
    host: Host
    node: NodeFacts
    skew_s: float
    facts: Findings
    # How many GPUs its instance type has.
    expected: int | None

    @property
    def name(self) -> str:
        return self.host.name


def examine(
    session: Session,
    python: str | None,
    activate: str | None,
    workload: tuple[float, float] | None,
    console: Console,
) -> Report:
    console.say(f"Checking {count(len(session.cluster.nodes), 'node')}")

    expected = session.cluster.gpus

    def look(host: Host) -> _Examined:
        node = probe_node(session.node_client(), host.name, python, activate)
        asked = time.time()
        skew_s = session.call(host, inspection.clock) - (asked + time.time()) / 2
        return _Examined(
            host, node, skew_s, session.call(host, inspection.examine, node.python, expected), expected
        )

    found, errors = session.each_that_answers(session.cluster.nodes, look)
    checks = [
        Check("ssh" if isinstance(error, UnreachableError) else "node", "failed", str(error))
        for error in errors.values()
    ]
    nodes = list(found.values())
    if nodes:
        for judge in (_software, _gpus, _interfaces, _host_names, _disks, _clocks):
            checks += judge(nodes)
        checks += _links(session, nodes)
    for host in found:
        session.drop(host)  # Closes the ports that were opened for the test.
    if Report(checks).ok:
        console.say("Running an all-reduce")
        checks += all_reduce.check(session, python, activate, workload)
    else:
        checks.append(Check("all-reduce", "skipped", "it would fail or hang on the faults above"))
    return Report(checks, {n.name: n.facts.topology for n in nodes if n.facts.topology})


def _differences(values: Mapping[str, object]) -> list[str]:
    by_value: dict[object, list[str]] = {}
    for name, value in values.items():
        by_value.setdefault(value, []).append(name)
    return (
        [f"{value} on {', '.join(names)}" for value, names in by_value.items()] if len(by_value) > 1 else []
    )


def _software(nodes: Sequence[_Examined]) -> Iterator[Check]:
    lacking = [f"{n.name}: {n.node.python} has no PyTorch" for n in nodes if not n.node.torch]
    faults = lacking or _differences({n.name: n.node.torch for n in nodes})
    fix = "Install one PyTorch version everywhere, or choose an environment with --python or --activate."
    yield judged("torch", faults, "failed", f"{nodes[0].node.torch} in {nodes[0].node.python}", fix)
    faults = _differences({n.name: n.facts.nccl or "none" for n in nodes})
    yield judged("nccl", faults, "failed", nodes[0].facts.nccl or "not in use, so Gloo it is", fix)


def _gpus(nodes: Sequence[_Examined]) -> Iterator[Check]:
    first = nodes[0].node.gpus
    faults = _differences({n.name: count(len(n.node.gpus), "GPU") for n in nodes})
    fix = "Reboot or replace the node that has lost a GPU, or choose with --nproc-per-node."
    yield judged("gpus", faults, "failed", f"{len(first)} x {first[0]} on each" if first else "none", fix)
    broken = [f"{n.name}: {fault}" for n in nodes for fault in n.facts.gpu_faults]
    fix = "Reboot the node, or terminate it and let `ec2ddp up` replace it."
    yield judged(
        "gpu health", broken, "failed" if nodes[0].expected else "warning", "no fault is reported", fix
    )
    bare = [
        f"{n.name} has a GPU by its type, but no nvidia-smi"
        for n in nodes
        if n.expected and not n.node.has_driver
    ]
    unused = [f"{n.name}: PyTorch cannot use its GPU" for n in nodes if n.node.gpus and not n.facts.nccl]
    fix = (
        "Jobs would train on the CPU. Choose an image with NVIDIA's driver, and a PyTorch built for its CUDA."
    )
    yield judged(
        "cuda", unused or bare, "failed" if unused else "warning", "usable" if first else "no GPU", fix
    )
    busy = [f"{n.name}: {process}" for n in nodes for process in n.facts.gpu_processes]
    yield judged("gpu processes", busy, "warning", "none", "End them with `ec2ddp stop RUN`, or with kill.")


def _interfaces(nodes: Sequence[_Examined]) -> Iterator[Check]:
    faults = [
        f"{n.name}: no interface has the address {n.host.address}; it has {n.facts.interfaces}"
        for n in nodes
        if not n.node.interface
    ]
    names = ", ".join(sorted({str(n.node.interface) for n in nodes}))
    fix = "Its address has changed. Run `ec2ddp up` again."
    yield judged("interface", faults, "failed", f"{names}, which NCCL and Gloo are told to use", fix)


def _host_names(nodes: Sequence[_Examined]) -> Iterator[Check]:
    faults = []
    for n in nodes:
        name, address = n.facts.host_name, n.facts.resolves_to
        if not address:
            faults.append(f"{n.name}: its name {name} does not resolve")
        elif address.startswith("127.") and not n.host.address.startswith("127."):
            faults.append(f"{n.name}: its name {name} resolves to loopback ({address})")
    fix = "ec2ddp works around it. For launches by hand, give the name the node's address in /etc/hosts."
    yield judged("host name", faults, "warning", "each resolves", fix)


def _disks(nodes: Sequence[_Examined]) -> Iterator[Check]:
    low = [
        f"{n.name} has {format_size(n.node.free_bytes)} free"
        for n in nodes
        if n.node.free_bytes < LOW_DISK_BYTES
    ]
    least = format_size(min(n.node.free_bytes for n in nodes))
    fix = f"Fetch old runs and delete them from {nodes[0].node.root}/runs, or use a larger --disk."
    yield judged("disk", low, "warning", f"at least {least} free", fix)


def _clocks(nodes: Sequence[_Examined]) -> Iterator[Check]:
    skewed = [
        f"{n.name} is {abs(n.skew_s):.0f} s {'ahead of' if n.skew_s > 0 else 'behind'} this machine"
        for n in nodes
        if abs(n.skew_s) > MAX_SKEW_S
    ]
    fix = "Turn on time synchronisation there: `sudo timedatectl set-ntp true`."
    yield judged("clock", skewed, "warning", f"within {MAX_SKEW_S} s of this machine", fix)


def _links(session: Session, nodes: Sequence[_Examined]) -> Iterator[Check]:
    listening = {n.name: Listener(n.host.address, n.facts.ports) for n in nodes}
    names = list(listening)

    def try_peers(host: Host) -> dict[str, dict[str, bool | None]]:
        following = names[(names.index(host.name) + 1) % len(names)]
        chosen = set(names if len(names) <= ALL_PAIRS_UP_TO else [names[0], following]) - {host.name}
        return session.call(host, inspection.reach, {name: listening[name] for name in sorted(chosen)})

    reached = session.each([n.host for n in nodes], try_peers)
    fix = "Allow all traffic between the nodes, in the firewall or the security group."
    fix += " `ec2ddp up` restores the group's rule." if session.cluster.is_metered else ""
    # ec2ddp itself needs random ports alone. The other two matter to tools that are run by hand.
    for kind, title, status in (
        ("ping", "ping", "warning"),
        ("rendezvous", "rendezvous port", "warning"),
        ("ephemeral", "ephemeral ports", "failed"),
    ):
        tried = {
            f"{host.name} cannot reach {peer}": results[kind]
            for host, by_peer in reached.items()
            for peer, results in by_peer.items()
            if results.get(kind) is not None
        }
        blocked = [link for link, passed in tried.items() if not passed]
        fine = f"open on {count(len(tried), 'link')}"
        yield (
            judged(title, blocked, status, fine, fix) if tried else Check(title, "skipped", "nothing to try")
        )
