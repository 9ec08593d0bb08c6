import itertools
import random

import pytest
from ec2ddp_sync.pacing import MARGIN, Costs, first_schedule, fitted
from ec2ddp_sync.settings import Settings, with_defaults

SMALL, LARGE = 140_000, 124_000_000


@pytest.mark.parametrize(
    ("period", "length", "costs", "expected"),
    [
        ("auto", SMALL, Costs(1, 0.1, 1, 0.01), (10, 2, 3)),
        ("auto", SMALL, Costs(1, 0.1, 1, 0.6), (20, 2, 3)),
        ("auto", LARGE, Costs(0.1, 0.001, 2.3, 0.01), (30, 10, 3)),
        (30, LARGE, Costs(0.1, 0.001, 2.3, 0.5), (30, 10, 3)),
        (30, SMALL, Costs(1, 0.1, 10, 0), (30, 5, 3)),
        (30, SMALL, Costs(1, 0.1, 90, 0), (30, 10, 3)),
        (30, LARGE, Costs(1, 5, 10, 0), (30, 2, 13)),
        (30, LARGE, Costs(1, 20, 10, 0), (30, 1, 30)),
        (30, SMALL, Costs(0.0001, 0.002, 0.002, 0), (30, 2, 3)),
    ],
)
def test_the_schedule_follows_the_costs(period, length, costs, expected):
    assert fitted(Settings(period=period), length, costs) == expected


@pytest.mark.parametrize("seed", range(5))
def test_any_schedule_sends_each_fragment_once_a_period_and_one_at_a_time(seed):
    choose = random.Random(seed)
    for _ in range(200):
        length, asked = int(10 ** choose.uniform(1, 9)), choose.choice(["auto", choose.randint(1, 200)])
        costs = Costs(*(10 ** choose.uniform(-3, high) for high in (0, -1, 0, -2)))
        period, fragments, delay = schedule = fitted(Settings(period=asked), length, costs)
        turns = {step: schedule.sent_after(step) for step in range(1, 2 * period + 1)}
        steps = [step for step, number in turns.items() if number is not None]
        assert [turns[step] for step in steps] == [*range(fragments)] * 2
        assert all(later - earlier >= delay > 0 for earlier, later in itertools.pairwise(steps))
        seconds = costs.latency + costs.transfer / fragments
        if asked == "auto":
            assert MARGIN * seconds <= delay * costs.step
        else:
            assert period == asked


@pytest.mark.parametrize(
    ("given", "outer", "schedule"),
    [
        ({"period": 30}, "orthogonal", (30, 10, 3)),
        ({"period": 30, "delay": 30}, "orthogonal", (30, 1, 30)),
        ({"period": 1}, "none", (1, 1, 1)),
        ({"period": 1, "outer_momentum": 0.5}, "orthogonal", (1, 1, 1)),
        ({"alpha": 0.5}, "none", (10, 3, 3)),
        ({"blend": "published"}, "none", (40, 1, 40)),
    ],
)
def test_defaults_follow_from_what_is_given(given, outer, schedule):
    settings = with_defaults(given)
    assert (settings.outer, first_schedule(settings, LARGE)) == (outer, schedule)


def test_the_published_blend_has_the_published_settings():
    settings = with_defaults({"blend": "published"})
    assert (settings.method, settings.alpha, settings.compress) == ("two-step", 0.35, "none")
