"""How a process, and a run, can end."""

from __future__ import annotations

from typing import NamedTuple

from ec2ddp.core.run.info import Cause, State, StopReason


class Exit(NamedTuple):
    node: str
    # None for a launcher.
    rank: int | None
    status: int
    # False if the runner had signalled it by then.
    on_its_own: bool
    tail: str


class Outcome(NamedTuple):
    """How an attempt has ended. Each field is that of `RunInfo`."""

    state: State
    exit_code: int = 1
    reason: str | None = None
    node: str | None = None
    rank: int | None = None
    tail: str | None = None
    lost: str | None = None
    vanished: bool = False
    cause: Cause | None = None


class Gap(NamedTuple):
    """When a failure was noticed, when there were nodes to go on with, and if known when work ceased."""

    noticed: float
    ready: float
    broke: float | None = None


def failed(node: str | None, reason: str) -> Outcome:
    first, _, rest = reason.partition("\n")
    return Outcome("failed", reason=f"{node}: {first}" if node else first, node=node, tail=rest)


def broken(node: str, faults: list[str]) -> Outcome:
    reason = f"the hardware of {node} failed: {'; '.join(faults[:3])}"
    return Outcome("failed", reason=reason, node=node, cause="hardware")


def vanished(node: str) -> Outcome:
    return Outcome("interrupted", reason=f"{node} was lost", lost=node, vanished=True, cause="lost")


def not_stored(problem: str) -> Outcome:
    return Outcome(
        "failed", reason=f"the job has ended well, but the store could not take it. {problem}", cause="store"
    )


def stopped(node: str, why: StopReason) -> Outcome:
    if why == "user":
        return Outcome("stopped", reason="it was stopped on request")
    if why == "spot":
        return Outcome("interrupted", reason=f"AWS is reclaiming the spot node {node}", lost=node, cause=why)
    reason = {
        "deadline": "the cluster reached its deadline",
        "walltime": "its walltime was nearly over",
        "market": "it was saved to change the market of its nodes",
        "scheduler": "the scheduler ended its job, for its walltime, another job or a cancel from elsewhere",
    }.get(why, f"{node} was shut down")
    return Outcome("interrupted", reason=reason, cause=why)


def no_connection(node: str, peer: str, address: str, error: OSError) -> str:
    """Why one node's runner cannot reach another's."""
    if isinstance(error, ConnectionRefusedError):
        advice = "Its runner has ended, or a firewall rejects the connection."
    else:
        advice = (
            "If that node is up, a firewall or security group is in the way. PyTorch uses random ports, "
            "so all traffic between the nodes must be allowed."
        )
    return f"{node} cannot open a TCP connection to {peer} ({address}). {advice} `ec2ddp doctor` shows more."
