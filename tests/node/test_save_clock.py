"""When a checkpoint is asked for by the clock."""

from dataclasses import replace

import pytest

from ec2ddp.node.saves.on_demand import Demand


@pytest.mark.parametrize(
    ("is_spot", "every_s", "pause_s", "due_s"),
    [
        (False, None, None, None),
        (False, 30, None, 30),
        (True, 0, None, None),
        (True, None, None, 120),
        (True, None, 0.01, 60),
        (True, None, 30, 1138),
    ],
)
def test_spot_nodes_save_by_what_a_save_has_cost(plan_of, monkeypatch, is_spot, every_s, pause_s, due_s):
    now = [0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    demand = Demand(replace(plan_of(save_every_s=every_s), cluster={"spot": is_spot}))
    demand.took_s = pause_s

    def is_due(at):
        now[0] = at
        return demand.is_due(1)

    assert next(filter(is_due, range(4000)), None) == due_s
