"""What a runner is told by the agent that starts it, and what the runners of a run tell each other."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from ec2ddp.core.rpc.server import Request
from ec2ddp.core.run.info import StopReason
from ec2ddp.core.run.outcomes import Outcome
from ec2ddp.core.run.plan import Attempt
from ec2ddp.node.planning.planner import NodeFacts


class Opening(NamedTuple):
    address: str
    token: str
    # For a new run, the deployed project to copy.
    project: str | None
    # A scheduler knows a job's processes by their session, so there the runner stays in its agent's.
    is_batch: bool = False


class Ports(NamedTuple):
    runner: int
    master: int


class Start(NamedTuple):
    attempt: Attempt
    node_rank: int
    node: NodeFacts
    secrets: dict[str, str]


class StepOrder(NamedTuple):
    """From the coordinator: a step to take, or at the end the run's outcome."""

    # Answers repeat it, so that a late one is not taken for the next step's.
    number: int
    step: Request | None
    outcome: Outcome | None = None


class StepReport(NamedTuple):
    """What a node tells the coordinator."""

    event: Literal["join", "beat", "stop", "warned", "wound_down", "done", "error", "ranks_failed", "lost"]
    order: int | None = None
    result: Any = None
    error: str = ""
    quiet_s: float = 0
    why: StopReason = "user"
    # With a stop: how long the node has, and whether its replacement is ready.
    left_s: float = 0
    is_replaced: bool = False
