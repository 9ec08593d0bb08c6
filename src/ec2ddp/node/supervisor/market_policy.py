"""Chooses between spot and on-demand nodes. It is pure, and knows nothing of what AWS has to give.

It keeps the safety net of Wu and others, "Can't Be Late" (NSDI 2024). They spread the spare time over the
night. This spends it first, because the later a run ends, the more hours of spot it can meet.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, Sequence

from ec2ddp.core.run.forecast import Due

# For complete nodes: keep them, let the on-demand ones go, or swap those for spot if a launch succeeds.
# For missing ones: try spot alone, try spot and then on-demand, or put all nodes on on-demand.
Move = Literal["stay", "pause", "return_to_spot", "wait", "fill", "leave_spot"]

# Steps may turn out this much slower than they were measured.
SLOWER = 1.1
# Waiting leaves this share of the work's time over, with which to go back to spot later.
KEPT_SHARE = 0.05
# How long spot nodes are taken to last, and the odds that there are some in a later hour.
SPOT_LIFE_S, SPOT_ODDS = 2 * 3600, 0.5


class Situation(NamedTuple):
    nodes: int
    # How many of them are there and fit, on each market.
    spot: int
    on_demand: int
    # One for each run in the queue.
    dues: Sequence[Due]
    # What a change of nodes costs in billed time, and the spot price as a share of the on-demand price.
    change_s: float
    spot_share: float
    # Until the cluster's deadline.
    ends_in_s: float = math.inf


def choose_move(now: Situation) -> Move:
    """What to do about the nodes."""
    is_known = all(due.is_known for due in now.dues)
    work_s = min(max(due.work_s for due in now.dues) if is_known else math.inf, now.ends_in_s)
    # After this change there must be time for one more, since spot nodes can go at any moment.
    may_risk_spot = _slack_s(now) >= 2 * now.change_s
    # With half of the nodes still on spot, filling in costs less than the time that waiting would use up.
    spare_s = 0 if 2 * now.spot >= now.nodes else wait_s(now)
    if now.spot + now.on_demand < now.nodes:
        return "leave_spot" if not may_risk_spot else "wait" if spare_s > 0 else "fill"

    # Both are in seconds of one node at the on-demand price.
    saved_each_s, change_cost = now.on_demand * (1 - now.spot_share), now.nodes * now.change_s
    if saved_each_s * SPOT_ODDS * min(spare_s - now.change_s, work_s) > change_cost:
        return "pause"
    # The cluster's deadline binds a run with no finish time too, unless it is missed either way.
    is_tight = work_s < now.ends_in_s < SLOWER * work_s + 2 * now.change_s
    if may_risk_spot and not is_tight and saved_each_s * min(work_s, SPOT_LIFE_S) > change_cost:
        return "return_to_spot"
    return "stay"


def wait_s(now: Situation) -> float:
    """For how long the cluster may stand without nodes. Only measured runs with a finish time can wait."""
    if not all(due.is_known and due.left_s < math.inf for due in now.dues):
        return 0
    # One change to start again, one if those nodes are lost, and one for a late decision.
    return min(due.left_s - (SLOWER + KEPT_SHARE) * due.work_s for due in now.dues) - 3 * now.change_s


def _slack_s(now: Situation) -> float:
    return min(due.left_s - SLOWER * due.work_s for due in now.dues)
