"""What a cluster has cost and what for, and the totals of each month."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

from ec2ddp.core.run.info import RunInfo
from ec2ddp.model.cluster import Cluster

PARTS = ("training_usd", "setup_usd", "idle_usd")


@dataclass(frozen=True)
class Bill:
    """One cluster, from the `up` that made it to its end. An amount that is not known is None."""

    name: str
    owner: str | None
    region: str | None
    instance_type: str | None
    nodes: int
    created: float
    ended: float
    spent_usd: float | None
    spent_is_bound: bool
    training_usd: float | None
    setup_usd: float | None
    idle_usd: float | None
    # False while the cluster is there, and so may cost more.
    is_final: bool
    # By run, its training and set-up so far, so that a cluster which resumes it counts only its own part.
    runs: dict[str, list[float]] = field(default_factory=dict)

    @property
    def key(self) -> tuple[float, str, str, str]:
        return self.created, str(self.region), str(self.owner), self.name

    def document(self) -> dict[str, Any]:
        return {**asdict(self), "runs": list(self.runs)}


@dataclass(frozen=True)
class Month:
    """A month's sums. They leave out unknown amounts, so the parts may add up to less than `spent_usd`."""

    month: str
    clusters: int
    spent_usd: float
    training_usd: float
    setup_usd: float
    idle_usd: float


def _run_usd(run: RunInfo) -> list[float]:
    """Splits a run's cost into the time in which its ranks ran, and the time that it took to start them."""
    waited_s = sum(seconds for kind, seconds in run.lost_s.items() if kind != "repeated")
    has_launched = run.launched_at or run.lost_s
    share = min(1, waited_s / run.duration_s) if has_launched and run.duration_s else 1
    return [(run.cost_usd or 0) * (1 - share), (run.cost_usd or 0) * share]


def bill_of(
    cluster: Cluster, runs: Sequence[RunInfo] | None, boot_usd: float, earlier: Sequence[Bill], now: float
) -> Bill:
    """Works out a cluster's bill. Without its `runs`, only the total is known."""
    created, spent = cluster.created or now, cluster.spent_usd
    own = [run for run in runs or () if run.started and (run.ended or now) >= created]
    used = {run.id: _run_usd(run) for run in own if run.cluster_id in (None, cluster.identity)}
    before: Mapping[str, list[float]] = {
        run: usd for bill in earlier if bill.created < created for run, usd in bill.runs.items()
    }
    training, setup = (
        sum(max(0, usd[part] - before.get(run, [0, 0])[part]) for run, usd in used.items()) for part in (0, 1)
    )
    parts: list[float | None] = [None] * 3
    if runs is not None and spent is not None:
        # Runs that were started beside each other have each counted the whole cluster.
        scale = min(1, spent / (training + setup + boot_usd or 1))
        parts = [training * scale, (setup + boot_usd) * scale, max(0, spent - training - setup - boot_usd)]
    ended = (
        now
        if cluster.present
        else min(now, max((run.ended or now for run in own), default=cluster.deadline or now))
    )
    shape = (cluster.name, cluster.owner, cluster.region, cluster.node_type, len(cluster.nodes))
    return Bill(
        *shape, created, ended, spent, cluster.spent_is_bound, parts[0], parts[1], parts[2], False, used
    )


def _shares(bill: Bill) -> dict[str, float]:
    """Spreads a cluster's life over months, which for AWS begin at midnight UTC."""
    shares, at = {}, bill.created
    while True:
        day = datetime.fromtimestamp(at, timezone.utc)
        first = day.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        end = min(bill.ended, (first + timedelta(32)).replace(day=1).timestamp())
        shares[f"{day:%Y-%m}"] = (end - at) / (bill.ended - bill.created) if bill.ended > bill.created else 1
        if (at := end) >= bill.ended:
            return shares


def by_month(bills: Sequence[Bill]) -> list[Month]:
    shares = [(bill, month, share) for bill in bills for month, share in _shares(bill).items()]
    months = []
    for month in sorted({month for _, month, _ in shares}):
        within = [(bill, share) for bill, its_month, share in shares if its_month == month]
        sums = (
            sum((getattr(bill, part) or 0) * share for bill, share in within)
            for part in ("spent_usd", *PARTS)
        )
        months.append(Month(month, len(within), *sums))
    return months
