"""The one description of a run, on a cluster or under a scheduler."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ec2ddp.core.formatting import format_usd
from ec2ddp.core.run.markets import ON_DEMAND, SPOT, MarketUse

State = Literal["queued", "running", "succeeded", "failed", "stopped", "interrupted"]
# Why an attempt failed or was interrupted. docs/architecture.md explains each.
Cause = Literal[
    "script",
    "hardware",
    "network",
    "spot",
    "lost",
    "crash",
    "deadline",
    "shutdown",
    "walltime",
    "scheduler",
    "store",
    "market",
]
# Why a runner is asked to stop.
StopReason = Literal["user", "spot", "deadline", "shutdown", "walltime", "scheduler", "market"]


@dataclass(frozen=True)
class BatchJob:
    """How a scheduler knows a run."""

    scheduler: str
    job_id: str
    login: str | None
    folder: str
    launcher: str
    # Then the scheduler's job is the user's allocation, which outlives the run.
    in_allocation: bool
    # Which of a site's Slurm clusters has it, if not the usual one.
    slurm_cluster: str | None = None
    # Shell text that activates the job's environment, whose Python serves where the system's is too old.
    activation: str | None = None


@dataclass(frozen=True)
class Timing:
    """What has been measured of a run over all attempts."""

    # Its recent steps, and their time with the evaluations and checkpoints between them.
    steps: float
    seconds: float
    # From the start of its ranks until they were stepping.
    start_s: float
    # Whether it can be asked for a checkpoint.
    can_save: bool
    # When its latest step began.
    stepped_at: float = 0


@dataclass(frozen=True)
class RunInfo:
    """A run as it stood when it was asked about. Times are seconds since the epoch."""

    id: str
    name: str
    cluster: str
    state: State
    nodes: int
    nproc: int
    created: float
    started: float | None = None
    ended: float | None = None
    # The time between an end and a `resume`.
    paused_s: float = 0
    exit_code: int | None = None
    # Why it did not succeed, where, and the last lines of the rank that failed first.
    reason: str | None = None
    node: str | None = None
    rank: int | None = None
    tail: str | None = None
    lost: str | None = None
    args: list[str] = field(default_factory=list)
    sweep: str | None = None
    params: dict[str, str] = field(default_factory=dict)
    # With --checkpoint, a key that runs of one script, path and sweep values share.
    lineage: str | None = None
    hourly_usd: float | None = None
    # Whether the node named in `lost` went without notice, so that no more of its output will come.
    vanished: bool = False
    batch: BatchJob | None = None
    # How many saves have been committed, and when the job wrote the newest.
    saves: int = 0
    saved_at: float | None = None
    # Why some of it is not in the store.
    store_problem: str | None = None
    # Its nodes by rank, if they are not the cluster's first ones.
    hosts: list[str] = field(default_factory=list)
    cause: Cause | None = None
    attempts: int = 1
    # Attempts since the newest save: the latest, and those that ended by the job's own failure.
    barren: int = 0
    # When the ranks last started, and since when they have not been working.
    launched_at: float | None = None
    halted_at: float | None = None
    # By "detection", "capacity", "setup" and "repeated".
    lost_s: dict[str, float] = field(default_factory=dict)
    label: str | None = None
    # The project's git commit, and whether its files differed from that.
    commit: str | None = None
    dirty: bool | None = None
    # The digest of the Docker image that all of its nodes and attempts use.
    image: str | None = None
    # On nodes with EFA, what NCCL has chosen between them: "efa" or "sockets".
    network: str | None = None
    # Earlier attempts since the newest save that a lost or restarted node has ended.
    unexplained: int = 0
    # The step that it has reached, the one at which it will end if that is known, and the mean of the latest.
    step: int | None = None
    total_steps: int | None = None
    step_seconds: float | None = None
    # Steps that it took and that no save has kept.
    lost_steps: int = 0
    # Who started it, and what tells its cluster from others of that name. The releases recorded neither.
    owner: str | None = None
    cluster_id: str | None = None
    # A key that only runs of the very same code, arguments, variables, data and owner share.
    inputs: str | None = None
    # The keys of its data's trees by destination, and the versions that its setup has installed.
    data: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    # The runs that must succeed first, and those whose files it reads.
    after: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    # Whether the store holds its record, logs and last save, and the size of its saves there.
    stored: bool = False
    stored_bytes: int | None = None
    # How long a save takes until it is stored, and what work is not protected, with the remedy.
    save_seconds: float | None = None
    risk: str | None = None
    # The nodes that have a spot notice.
    leaving: list[str] = field(default_factory=list)
    finish_by: float | None = None
    timing: Timing | None = None
    # The time between its last two checkpoints.
    save_gap_s: float | None = None
    # On a cluster that may use both markets.
    market_use: MarketUse | None = None
    # Whether a failure leaves up a cluster that would have ended with it.
    keep: bool = False
    # In a listing: when it will end if nothing holds it up, the most that this costs, and why it is too late.
    expected_end: float | None = None
    needed_usd: float | None = None
    late: str | None = None

    @property
    def group(self) -> str:
        """The id under which it shares its inputs with the other runs of its sweep."""
        return self.sweep or self.id

    @property
    def names(self) -> tuple[str, str | None, str | None]:
        """All that it can be asked for by."""
        return self.id, self.sweep, self.label

    @property
    def node_names(self) -> list[str]:
        return self.hosts or [f"node{rank}" for rank in range(self.nodes)]

    @property
    def active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def over(self) -> bool:
        return not self.active

    @property
    def job_id(self) -> str | None:
        return self.batch.job_id if self.batch else None

    @property
    def folder(self) -> str | None:
        return self.batch.folder if self.batch else None

    @property
    def duration_s(self) -> float:
        return max(0, (self.ended or time.time()) - self.started - self.paused_s) if self.started else 0

    @property
    def market_hours(self) -> dict[str, float] | None:
        """The hours of single nodes on each market, with their boots after a change."""
        stopped = self.halted_at or (self.timing.stepped_at if self.timing else 0)
        until = self.ended or (time.time() if self.state == "running" else stopped)
        return self.market_use.hours(until) if self.market_use else None

    @property
    def cost_usd(self) -> float | None:
        if (hours := self.market_hours) and self.market_use and (rates := self.market_use.rates):
            nodes_usd = hours[SPOT] * rates.spot + hours[ON_DEMAND] * rates.on_demand
            return nodes_usd + rates.bastion * self.duration_s / 3600
        return None if self.hourly_usd is None else self.hourly_usd * self.duration_s / 3600

    @property
    def saved_usd(self) -> float | None:
        """How much less it has cost than the same work would have, undisturbed on on-demand nodes."""
        if self.state == "queued" or not (self.market_use and (rates := self.market_use.rates)):
            return None
        first_setup_s = self.lost_s.get("setup", 0) / max(1, self.attempts)
        calm_s = max(0, self.duration_s - sum(self.lost_s.values()) + first_setup_s)
        return (self.nodes * rates.on_demand + rates.bastion) * calm_s / 3600 - (self.cost_usd or 0)

    @property
    def pace_s(self) -> float | None:
        """The time to reckon with for each further step."""
        return (
            self.timing.seconds / self.timing.steps
            if self.timing and self.timing.steps
            else self.step_seconds
        )

    @property
    def goodput(self) -> float | None:
        """The share of its time in which it did work that was kept."""
        if self.lost_s and self.duration_s:
            return max(0, 1 - sum(self.lost_s.values()) / self.duration_s)
        return None

    @property
    def seconds_left(self) -> float | None:
        """How long its remaining steps will take."""
        if self.state == "running" and self.total_steps and self.pace_s:
            return max(0, self.total_steps - (self.step or 0)) * self.pace_s
        return None

    @property
    def lost_usd(self) -> dict[str, float] | None:
        if self.hourly_usd is None:
            return None
        return {kind: self.hourly_usd * seconds / 3600 for kind, seconds in self.lost_s.items()}

    def document(self) -> dict[str, Any]:
        """The run as `--json` prints it and run.json holds it."""
        document = {**vars(self), "batch": self.batch and asdict(self.batch)}
        derived = {"cost_usd": self.cost_usd, "goodput": self.goodput, "lost_usd": self.lost_usd}
        derived["seconds_left"] = self.seconds_left
        derived.update(market_hours=self.market_hours, saved_usd=self.saved_usd)
        del document["timing"], document["market_use"]
        return {**(document.pop("batch") or {}), **document, **derived}


def summary(run: RunInfo) -> str:
    if run.state == "succeeded":
        share = "" if run.goodput is None else f", with a goodput of {run.goodput:.0%}"
        markets = "".join(f" {line}" for line in market_summary(run))
        return (
            f"Run {run.id} succeeded after {run.attempts} attempt{'s' * (run.attempts != 1)}{share}.{markets}"
        )
    advice = f" `ec2ddp fetch {run.id}` gets it while its nodes last." if run.cause == "store" else ""
    return f"Run {run.id} {'failed' if run.state == 'failed' else 'was ' + run.state}: {run.reason}{advice}"


def market_summary(run: RunInfo) -> list[str]:
    if not ((hours := run.market_hours) and run.started):
        return []
    spot, on_demand = (f"{hours[market]:,.{2 if hours[market] < 10 else 1}f}" for market in (SPOT, ON_DEMAND))
    used = f"It had {spot} node-hours on spot and {on_demand} on-demand"
    if (saved := run.saved_usd) is None:
        return [f"{used}."]
    against = f"saved {format_usd(saved)} against" if saved >= 0 else f"is {format_usd(-saved)} more than"
    return [f"{used}, for about {format_usd(run.cost_usd)}. That {against} on-demand alone."]
