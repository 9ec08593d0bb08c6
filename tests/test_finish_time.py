"""Finish times: how they are read, the forecast of a queue, and the choice of market."""

import datetime
import math
import random
import time
from dataclasses import replace

import pytest

from ec2ddp import Job, UsageError
from ec2ddp.core.run.forecast import Bounds, Due, dues, with_forecasts
from ec2ddp.core.run.info import RunInfo, Timing, market_summary
from ec2ddp.core.run.markets import MarketUse, Rates
from ec2ddp.core.run.queue import Ticket
from ec2ddp.model.units import parse_moment
from ec2ddp.node.supervisor.market_policy import Situation, choose_move
from tests.benchmarks import spot_replay

HOUR = 3600


def utc(text):
    return datetime.datetime.fromisoformat(f"{text}+00:00").timestamp()


@pytest.fixture
def evening(monkeypatch):
    """22:00 in New York, before a night in which the clocks go forward."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        patch.setattr(time, "time", lambda: utc("2027-03-14 03:00"))
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *(
            (text, "2027-03-14 12:00")
            for text in ("08:00", "8:00", " 8AM ", "8:00 am", "9h", "2027-03-14 08:00")
        ),
        *((text, "2027-03-14 04:30") for text in ("23:30", "11:30pm", "1h30m", "2027-03-14t04:30z")),
        ("12am", "2027-03-14 05:00"),
        ("12pm", "2027-03-14 16:00"),
        ("22:00", "2027-03-15 02:00"),
        ("2027-03-14T08:00:00+01:00", "2027-03-14 07:00"),
    ],
)
def test_a_finish_time_is_read_in_the_user_s_zone(evening, text, meant):
    assert parse_moment(text, "finish_by") == utc(meant)


@pytest.mark.parametrize(
    "text", ["8", "25:00", "13pm", "0am", "2027-03-14", "2027-02-30 08:00", "tomorrow", "0s"]
)
def test_what_is_no_time_is_refused(text):
    with pytest.raises(UsageError, match="--finish-by"):
        Job("a.py", finish_by=text)


def test_a_clock_that_could_be_a_duration_is_named_as_ambiguous_and_a_datetime_is_taken():
    with pytest.raises(UsageError, match="a time of day or a duration"):
        Job("a.py", finish_by="08:00:00")
    moment = datetime.datetime(2031, 1, 2, 8, 0, 0, 5, datetime.timezone.utc)
    assert parse_moment(Job("a.py", finish_by=moment).finish_by, "") == int(moment.timestamp())


def going(name, step=1000, total=4000, **more):
    """A run on two nodes whose steps take a second, though the latest took half of that."""
    run = RunInfo(
        name, name, "c", "running", 2, 1, 0, launched_at=1, step=step, total_steps=total, step_seconds=0.5
    )
    return replace(run, **{"timing": Timing(step, step, 60, True), **more})


def waiting(name, **more):
    return replace(RunInfo(name, name, "c", "queued", 2, 1, 0, attempts=0), **more)


def test_runs_ahead_count_and_a_sweep_s_runs_share_their_pace():
    runs = [going("a", sweep="s"), waiting("b", sweep="s", finish_by=9000), waiting("c", finish_by=20_000)]
    found = dues([Ticket(run) for run in runs], Bounds(2, 15_000), 2000)
    assert list(found.values()) == [
        Due(3000, math.inf, True),
        Due(7060, 7000, True),
        Due(7060, 13_000, False),
    ]


def test_runs_that_share_the_nodes_share_the_time_unless_they_follow_each_other():
    runs = [going("a", sweep="s", nodes=1), going("b", sweep="s", nodes=1), waiting("c", sweep="s", nodes=1)]
    tickets = [Ticket(run, share=[1, 2]) for run in runs]
    assert [due.work_s for due in dues(tickets, Bounds(2), 0).values()] == [3000, 3000, 1500 + 4060]
    assert dues([*tickets[:2], replace(tickets[2], after=["a"])], Bounds(2), 0)["c"].work_s == 3000 + 4060


def test_work_since_the_last_save_is_counted_again():
    lost = going("a", state="interrupted", saved_at=700, halted_at=1000)
    assert dues([Ticket(lost)], Bounds(), 2000)["a"].work_s == 3000 + 60 + 300


def test_a_late_run_is_told_its_time_and_dollars():
    def late(run, deadline=None):
        return with_forecasts([run], [], Bounds(2, deadline, 12), 0)[0].late

    assert late(going("a", finish_by=3001), 3001) is None
    assert (
        late(going("a", finish_by=2400))
        == "it needs about 50m more and up to $10.00, which ends 10m past its finish time"
    )
    assert "20m past the cluster's deadline. `ec2ddp extend 25m`" in late(going("a"), 1800)
    # A pace from the first few steps raises an alarm only if even twice the speed would not do.
    assert late(going("a", 20, finish_by=2400)) is None and "first estimate it needs about 1h6m" in late(
        going("a", 20, finish_by=1800)
    )


def test_the_summary_sets_the_bill_against_an_undisturbed_run_on_demand():
    rates = Rates(1, 3, 0.5)
    use = MarketUse({}, 0).then(0, 0, [("spot", 0)] * 2, rates)
    # After 3 hours both nodes go. An hour later two others are ready, which have billed for half of that.
    use = use.then(3 * HOUR, 4 * HOUR, [("on-demand", 3.5 * HOUR)] * 2, rates)
    run = going("a", market_use=use, started=1e-9, ended=5 * HOUR, lost_s={"capacity": HOUR})
    assert market_summary(run) == [
        "It had 6.00 node-hours on spot and 3.00 on-demand, for about $17.50. "
        "That saved $8.50 against on-demand alone."
    ]


@pytest.mark.parametrize(
    ("spot", "on_demand", "due", "move"),
    [
        (8, 0, Due(HOUR, 60, True), "stay"),
        (0, 0, Due(12 * HOUR, 16 * HOUR, True), "wait"),
        (6, 0, Due(12 * HOUR, 16 * HOUR, True), "fill"),
        (0, 0, Due(12 * HOUR, 14 * HOUR, True), "fill"),
        (0, 0, Due(HOUR, math.inf, True), "fill"),
        (0, 0, Due(0, 16 * HOUR, False), "fill"),
        (6, 0, Due(12 * HOUR, 13 * HOUR, True), "leave_spot"),
        (0, 8, Due(12 * HOUR, 16 * HOUR, True), "pause"),
        (0, 8, Due(12 * HOUR, 14 * HOUR, True), "return_to_spot"),
        (0, 8, Due(12 * HOUR, 13 * HOUR, True), "stay"),
        (0, 8, Due(600, math.inf, True), "stay"),
        (7, 1, Due(HOUR, math.inf, True), "stay"),
    ],
)
def test_moves(spot, on_demand, due, move):
    assert choose_move(Situation(8, spot, on_demand, [due], 600, 1 / 3)) == move


@pytest.mark.parametrize("seed", range(4))
def test_every_night_is_on_time_whatever_spot_does(seed):
    rng = random.Random(seed)
    hours = (rng.choice([0.1, 1, 5]) for _ in range(2))
    made_up = spot_replay.made_up(seed, *hours, days=3)
    for trace in (made_up, [rng.randrange(12) for _ in made_up]):
        for slower in (1, 1.1):
            assert spot_replay.replay(trace, 300, spot_replay.ours, slower, 2 * HOUR)[0] == 1


def test_a_policy_that_only_waits_for_spot_is_late_in_the_replay():
    def only_spot(night):
        if night.spot < 8 and night.launch_spot(8 - night.spot):
            night.change(8, 0)

    assert spot_replay.replay(spot_replay.made_up(0, 3, 3, days=3), 300, only_spot)[0] < 0.6


def test_no_chosen_change_makes_a_run_miss_the_cluster_s_deadline():
    now = Situation(8, 0, 8, [Due(7000, math.inf, True)], 600, 1 / 3)
    moves = [choose_move(now._replace(ends_in_s=left_s)) for left_s in (6000, 7200, 9000)]
    assert moves == ["return_to_spot", "stay", "return_to_spot"]


def test_a_run_that_waits_for_nodes_gathers_no_hours():
    use = MarketUse({}, 0).then(0, 0, [("on-demand", 0)] * 8, Rates(1, 3, 0))
    run = going("a", state="queued", market_use=use, started=1, halted_at=HOUR)
    assert (run.market_hours, run.cost_usd, run.saved_usd) == ({"spot": 0, "on-demand": 8}, 24, None)
