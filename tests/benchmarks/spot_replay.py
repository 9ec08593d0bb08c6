"""Replays traces of spot capacity through the supervisor's policy, and through the published one.

    python -m tests.benchmarks.spot_replay FOLDER_OR_TRACE...

A trace is JSON: {"metadata": {"gap_seconds": 300}, "data": [how many nodes could be had, ...]}. Those of
github.com/skypilot-org/spot-traces have that form. A night starts at each hour of a trace.
"""

import json
import math
import random
import statistics
import sys
from pathlib import Path

from ec2ddp.core.run.forecast import MEASURED_S, MEASURED_SHARE, Due
from ec2ddp.node.supervisor.market_policy import Situation, choose_move

HOUR = 3600
NODES, WORK_S, DUE_S, CHANGE_S, SPOT_SHARE = 8, 12 * HOUR, 16 * HOUR, 600, 1 / 3


class Night:
    """One run. A policy sees its nodes, work and time, and learns of spot only from `launch_spot`."""

    def __init__(self, trace, gap_s, slower):
        self._trace, self._gap_s, self._slower = trace, gap_s, slower
        self.now = self.done_s = self.booting_s = self.spot = self.on_demand = self.changes = 0
        self.cost = 0.0

    def launch_spot(self, number):
        """All or nothing. The trace counts the nodes that the run already has."""
        return self.spot + number <= self._trace[self.now // self._gap_s]

    def change(self, spot, on_demand):
        self.spot, self.on_demand, self.booting_s = spot, on_demand, CHANGE_S
        self.changes += 1

    def play(self, policy):
        """Returns whether the run was on time. `done_s` counts work at the pace that was first measured."""
        while self.done_s < WORK_S - 1e-6 and self.now < DUE_S:
            self.spot = min(self.spot, self._trace[self.now // self._gap_s])
            policy(self)
            billed_s = self._gap_s
            if self.spot + self.on_demand == NODES:
                booted_s = min(self._gap_s, self.booting_s)
                working_s = min(self._gap_s - booted_s, (WORK_S - self.done_s) * self._slower)
                self.booting_s -= booted_s
                self.done_s += working_s / self._slower
                billed_s = booted_s + working_s
            self.cost += (self.spot * SPOT_SHARE + self.on_demand) * billed_s / NODES
            if self.spot + self.on_demand < NODES:  # Survivors that wait in vain are let go.
                self.spot = self.on_demand = 0
            self.now += self._gap_s
        return self.done_s >= WORK_S - 1e-6


def ours(night):
    """Carries out the policy's moves as the supervisor does, which first has to measure the pace."""
    is_known = night.done_s >= min(MEASURED_S, MEASURED_SHARE * WORK_S)
    due = Due(WORK_S - night.done_s if night.done_s else 0, DUE_S - night.now, is_known)
    move = choose_move(Situation(NODES, night.spot, night.on_demand, [due], CHANGE_S, SPOT_SHARE))
    missing = NODES - night.spot - night.on_demand
    if night.booting_s and not missing:
        return
    if move == "pause":
        night.on_demand = 0
        ours(night)
    elif move == "return_to_spot" and night.launch_spot(night.on_demand):
        night.change(NODES, 0)
    elif move in ("wait", "fill") and night.launch_spot(missing):
        night.change(night.spot + missing, night.on_demand)
    elif move == "fill":
        night.change(night.spot, night.on_demand + missing)
    elif move == "leave_spot":
        night.change(0, NODES)


def uniform_progress(night):
    """Section 5.2 of "Can't Be Late". It is told the work beforehand, and keeps all nodes in one market."""

    def expected_s(at):
        return at * WORK_S / DUE_S

    if night.spot == NODES:
        return
    night.spot = 0
    is_last_chance = DUE_S - night.now < WORK_S - night.done_s + 2 * CHANGE_S
    if night.on_demand and (is_last_chance or night.done_s < expected_s(night.now + 2 * CHANGE_S)):
        return
    if not is_last_chance and night.launch_spot(NODES):
        night.change(NODES, 0)
    elif night.on_demand:
        night.on_demand = 0
    elif is_last_chance or night.done_s < expected_s(night.now):
        night.change(0, NODES)


def replay(trace, gap_s, policy, slower=1.0, every_s=HOUR):
    """Returns the share of nights on time, the mean cost as a share of on-demand, and the most changes."""
    length = math.ceil(DUE_S / gap_s)
    starts = range(0, len(trace) - length + 1, every_s // gap_s)
    nights = [Night(trace[start : start + length], gap_s, slower) for start in starts]
    on_time = [night.play(policy) for night in nights]
    cost = statistics.mean(night.cost for night in nights) / (WORK_S * slower + CHANGE_S)
    return statistics.mean(on_time), cost, max(night.changes for night in nights)


def made_up(seed, up_hours, down_hours, days=14):
    """A trace in which spot comes and goes at random, and is partly there for a tenth of its absences."""
    rng, trace = random.Random(seed), []
    while len(trace) < days * 288:
        left = rng.randrange(NODES) if rng.random() < 0.1 else 0
        for nodes, hours in ((2 * NODES, up_hours), (left, down_hours)):
            trace += [nodes] * math.ceil(rng.expovariate(1 / hours) * 12)
    return trace


def main():
    paths = [file for word in sys.argv[1:] for file in (sorted(Path(word).glob("*.json")) or [Path(word)])]
    documents = {path.stem: json.loads(path.read_text()) for path in paths}
    traces = {name: (one["data"], one["metadata"]["gap_seconds"]) for name, one in documents.items()}
    for up, down in ((0.5, 0.5), (2, 6), (6, 2), (12, 12)):
        traces[f"made up, {up} h up, {down} h down"] = (made_up(1, up, down), 300)
    print(
        f"{'':32}{'on time':>8}{'cost':>7}{'changes':>8} | published   cost | 10% slower: on time, published"
    )
    for name, (trace, gap_s) in traces.items():
        (on_time, cost, changes), published = (replay(trace, gap_s, one) for one in (ours, uniform_progress))
        slower = [replay(trace, gap_s, one, 1.1)[0] for one in (ours, uniform_progress)]
        print(
            f"{name:32}{on_time:8.1%}{cost:7.3f}{changes:8} |{published[0]:10.1%}{published[1]:7.3f} |"
            f"{slower[0]:20.1%}{slower[1]:11.1%}"
        )


if __name__ == "__main__":
    main()
