"""Pure: a run's account of its nodes' hours on spot and on-demand, and of their price."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

SPOT, ON_DEMAND = "spot", "on-demand"


class Rates(NamedTuple):
    """Hourly prices with disks and addresses: of one node on each market, and of the bastion."""

    spot: float
    on_demand: float
    bastion: float

    def shared(self, of_each_node: float, of_nodes: float) -> Rates:
        """The prices for a run that has only a share of the cluster."""
        return Rates(
            self.spot * of_each_node, self.on_demand * of_each_node, self.bastion * of_each_node * of_nodes
        )


@dataclass(frozen=True)
class MarketUse:
    # How many nodes the latest attempt has on each market, and since when.
    nodes: dict[str, int]
    since: float
    # The seconds of single nodes until then.
    earlier_s: dict[str, float] = field(default_factory=dict)
    # For the run's share of each machine.
    rates: Rates | None = None

    def hours(self, until: float) -> dict[str, float]:
        return {
            market: (self.earlier_s.get(market, 0) + self.nodes.get(market, 0) * max(0, until - self.since))
            / 3600
            for market in (SPOT, ON_DEMAND)
        }

    def then(
        self, ended: float, now: float, nodes: Sequence[tuple[str, float]], rates: Rates | None
    ) -> MarketUse:
        """The account as an attempt begins, given each node's market and the time from which it billed."""
        earlier_s = {market: 3600 * hours for market, hours in self.hours(ended).items()}
        counts: dict[str, int] = {}
        for market, billed_from in nodes:
            counts[market] = counts.get(market, 0) + 1
            earlier_s[market] = earlier_s.get(market, 0) + max(0, now - billed_from)
        return MarketUse(counts, now, earlier_s, rates)
