"""What state a run is in and what happens next, as tables."""

import itertools
import random
import typing
from dataclasses import replace

import pytest

from ec2ddp.core.run import goodput, lifecycle, outcomes
from ec2ddp.core.run.info import BatchJob, Cause, RunInfo, State
from ec2ddp.core.run.lifecycle import BatchSigns
from ec2ddp.core.run.queue import QueueView, SupervisorStatus, Ticket

RUN = RunInfo("r", "r", "c", "running", 2, 1, 0, lineage="with a checkpoint")
JOB = BatchJob("slurm", "41", None, "/jobs/r", "direct", False)
GAP = goodput.Gap(1, 2)


def run(state="running", **changes):
    return replace(RUN, state=state, **changes)


def after(outcome, **changes):
    return replace(RUN, **{**outcome._asdict(), **changes})


SCRIPT = run("failed", cause="script")
HARDWARE = after(outcomes.broken("node1", ["Xid 79"]))
LOST = after(outcomes.vanished("node1"))
CRASH = lifecycle.on_node(RUN, "node1", False, None, 9)
SPOT, DEADLINE, SHUTDOWN, WALLTIME, PREEMPTED, STOPPED = (
    after(outcomes.stopped("node1", why))
    for why in ("spot", "deadline", "shutdown", "walltime", "scheduler", "user")
)


@pytest.mark.parametrize(
    ("ended", "restarts_left", "action", "at_the_limit"),
    [
        (run("queued"), 1, "wait", "wait"),
        (RUN, 1, "wait", "wait"),
        (run("succeeded"), 1, "finish", "finish"),
        (STOPPED, 1, "finish", "finish"),
        (SCRIPT, 0, "finish", "finish"),
        (SCRIPT, 1, "restart", "give_up"),
        (replace(SCRIPT, lineage=None), 1, "restart", "restart"),
        (run("failed"), 1, "finish", "finish"),
        (run("failed", cause="network"), 1, "finish", "finish"),
        (replace(SPOT, state="failed"), 0, "finish", "finish"),
        (HARDWARE, 0, "replace_node", "replace_node"),
        (SPOT, 0, "replace_node", "replace_node"),
        (replace(SPOT, cause=None), 0, "replace_node", "replace_node"),
        (LOST, 0, "await_node", "await_node"),
        (DEADLINE, 0, "await_deadline", "await_deadline"),
        (SHUTDOWN, 0, "restart", "restart"),
        (PREEMPTED, 0, "restart", "restart"),
        (WALLTIME, 0, "restart", "give_up"),
        (CRASH, 0, "restart", "give_up"),
        (replace(CRASH, lineage=None), 0, "restart", "give_up"),
    ],
)
def test_what_happens_next(ended, restarts_left, action, at_the_limit):
    assert lifecycle.what_next(replace(ended, barren=2), restarts_left) == action
    assert lifecycle.what_next(replace(ended, barren=3), restarts_left) == at_the_limit


@pytest.mark.parametrize(
    ("ended", "node"), [(HARDWARE, "node1"), (SPOT, "node1"), (LOST, None), (CRASH, None)]
)
def test_which_node_is_not_used_again(ended, node):
    assert lifecycle.unfit_node(ended) == node


@pytest.mark.parametrize(
    ("silent_s", "is_listed", "is_gone"), [(0, False, True), (179, True, False), (181, True, True)]
)
def test_when_a_silent_node_is_replaced(silent_s, is_listed, is_gone):
    assert lifecycle.is_node_gone(silent_s, is_listed) == is_gone


@pytest.mark.parametrize("seed", range(30))
def test_a_run_is_given_up_at_its_third_own_failure_without_a_save_whatever_comes_between(seed):
    rng, own = random.Random(seed), 0
    now = goodput.after_pause(replace(RUN, attempts=0), 0)
    for _ in range(200):
        has_saved = rng.random() < 0.1
        ending = rng.choice([SCRIPT, CRASH, WALLTIME, *[SPOT, LOST, HARDWARE, SHUTDOWN, PREEMPTED] * 3])
        own = 0 if has_saved else own + (ending in (SCRIPT, CRASH, WALLTIME))
        now = replace(ending, barren=0 if has_saved else now.barren)
        assert (lifecycle.what_next(now, 1) == "give_up") == (own == 3)
        now, own = (goodput.after_pause(now, 0), 0) if own == 3 else (goodput.after_failure(now, GAP), own)


@pytest.mark.parametrize(("ending", "attempts"), [(LOST, 30), (SHUTDOWN, 30), (SPOT, 99), (PREEMPTED, 99)])
def test_a_job_that_may_be_ending_its_own_node_is_not_restarted_for_ever(ending, attempts):
    now = ending
    while now.attempts < 99 and lifecycle.what_next(now) != "give_up":
        now = goodput.after_failure(now, GAP)
    assert now.attempts == attempts
    assert lifecycle.what_next(goodput.after_pause(now, 0)) != "give_up"


@pytest.mark.parametrize(
    ("record", "has_runner", "asked", "state", "cause"),
    [
        (RUN, True, None, "running", None),
        (RUN, False, None, "interrupted", "crash"),
        (RUN, False, "spot", "interrupted", "spot"),
        (RUN, False, "user", "stopped", None),
        (run("queued", attempts=0), False, None, "interrupted", None),
        (run(batch=JOB), False, None, "interrupted", "lost"),
        (run(batch=JOB), False, "walltime", "interrupted", "walltime"),
        (SCRIPT, False, "deadline", "failed", "script"),
    ],
)
def test_a_record_whose_runner_is_gone(record, has_runner, asked, state, cause):
    found = lifecycle.on_node(record, "node0", has_runner, asked, 9)
    assert (found.state, found.cause) == (state, cause)


@pytest.mark.parametrize(
    ("state", "can_ask_nodes", "age_s", "found"),
    [
        ("succeeded", True, 999, "succeeded"),
        ("running", True, 1, "interrupted"),
        ("running", False, 299, "running"),
        ("running", False, 301, "interrupted"),
    ],
)
def test_a_copy_in_the_store(state, can_ask_nodes, age_s, found):
    assert lifecycle.in_store(run(state, ended=1000), can_ask_nodes, 1000 + age_s).state == found


# Each knows more than all before it.
REPORTS = [
    run("interrupted", nodes=0, attempts=9),
    run("interrupted"),
    LOST,
    CRASH,
    SPOT,
    run("failed"),
    run("failed", cause="network"),
    replace(LOST, started=1),
    replace(LOST, started=1, launched_at=2),
    RUN,
    run("interrupted", attempts=2),
]


def test_the_report_that_knows_most_counts_in_any_order():
    for less, more in itertools.combinations(REPORTS, 2):
        assert lifecycle.reconcile([less, more]) == lifecycle.reconcile([more, less]) == more


def test_saves_and_store_problems_count_whoever_reports_them():
    behind = replace(SCRIPT, saves=1, saved_at=5, barren=3)
    ahead = run("interrupted", saves=2, saved_at=7, barren=0, store_problem="full")
    found = lifecycle.reconcile([behind, ahead])
    assert found == replace(SCRIPT, saves=2, saved_at=7, barren=0, store_problem="full")


@pytest.mark.parametrize(
    ("is_begun", "reports", "absent", "found"),
    [
        (False, [run("interrupted")], [], None),
        (False, [run("succeeded", attempts=2)], [], ("succeeded", None)),
        (False, [run("failed", attempts=2)], [], ("interrupted", None)),
        (False, [replace(SCRIPT, attempts=2)], [], ("failed", "script")),
        (True, [run("failed")], [], ("failed", None)),
        (True, [SCRIPT], ["node1"], ("interrupted", "lost")),
        (True, [SPOT], ["node1"], ("interrupted", "spot")),
        (True, [DEADLINE], ["node1"], ("interrupted", "deadline")),
        (True, [STOPPED], ["node1"], ("stopped", None)),
        (True, [run("interrupted"), run("succeeded")], [], ("succeeded", None)),
        (True, [LOST, CRASH], [], ("interrupted", "crash")),
        (True, [], ["node0", "node1"], ("interrupted", "lost")),
        (True, [], [], ("interrupted", None)),
    ],
)
def test_a_failure_is_the_run_s_own_only_if_all_nodes_were_there(is_begun, reports, absent, found):
    judged = lifecycle.of_ticket(Ticket(run("queued"), is_begun=is_begun), reports, absent)
    assert (judged and (judged.state, judged.cause)) == found


CALM = SupervisorStatus(None, False, [], [], [])
BEGUN = Ticket(run("queued"), is_begun=True)
WAITING = Ticket(run("queued", attempts=0))


@pytest.mark.parametrize(
    ("known", "ticket", "status", "can_run", "can_replace", "state", "reason"),
    [
        (None, WAITING, CALM, True, False, "queued", ""),
        (None, WAITING, None, True, False, "queued", "at rest"),
        (RUN, BEGUN, None, True, False, "running", ""),
        (SCRIPT, BEGUN, CALM, True, False, "failed", ""),
        (SCRIPT, Ticket(SCRIPT), CALM, True, False, "queued", ""),
        (LOST, BEGUN, CALM, True, False, "queued", ""),
        (LOST, BEGUN, CALM, False, True, "queued", ""),
        (LOST, BEGUN, CALM, False, False, "interrupted", "node1 was lost"),
        (SPOT, BEGUN, CALM._replace(doomed=["i-1"]), True, False, "interrupted", "reclaiming"),
        (
            LOST,
            BEGUN,
            CALM._replace(note="no capacity", is_stuck=True),
            True,
            True,
            "interrupted",
            "; no cap",
        ),
        (LOST, replace(BEGUN, secrets=["KEY"]), CALM, True, True, "queued", "Export KEY"),
    ],
)
def test_a_run_in_the_queue(known, ticket, status, can_run, can_replace, state, reason):
    queue = QueueView([ticket], [], status)
    [found] = lifecycle.with_queue([known] if known else [], queue, can_run, can_replace)
    assert found.state == state and reason in (found.reason or "") and bool(found.reason) == bool(reason)


@pytest.mark.parametrize(
    ("known", "state"),
    [
        ([], "stopped"),
        ([LOST], "stopped"),
        ([RUN], "running"),
        ([run("succeeded")], "succeeded"),
        ([replace(LOST, attempts=2)], "interrupted"),
    ],
)
def test_a_run_that_has_left_the_queue(known, state):
    [found] = lifecycle.with_queue(known, QueueView([], [replace(STOPPED, ended=1)], None), True, False)
    assert found.state == state


@pytest.mark.parametrize(
    ("record", "signs", "in_allocation", "state", "reason"),
    [
        (None, BatchSigns("queued", "Priority"), False, "queued", "Priority"),
        (None, BatchSigns("running"), False, "running", ""),
        (RUN, BatchSigns("suspended"), False, "running", "suspended"),
        (run("succeeded"), BatchSigns("running"), False, "succeeded", ""),
        (SCRIPT, BatchSigns("running"), False, "running", ""),
        (SCRIPT, BatchSigns("running"), True, "failed", "ended early"),
        (WALLTIME, BatchSigns("queued"), False, "queued", ""),
        (RUN, BatchSigns(has_started=True), False, "running", ""),
        (RUN, BatchSigns(), False, "interrupted", "ended early"),
        (PREEMPTED, BatchSigns(is_stopped=True), False, "stopped", "scheduler ended"),
        (None, BatchSigns(is_stopped=True), False, "stopped", ""),
        (None, BatchSigns(problem="no agent"), False, "failed", "no agent"),
        (WALLTIME, BatchSigns(problem="refused"), False, "interrupted", "refused"),
        (None, BatchSigns(), False, "interrupted", "never started"),
    ],
)
def test_a_run_under_a_scheduler(record, signs, in_allocation, state, reason):
    filed = run("queued", batch=replace(JOB, in_allocation=in_allocation))
    found = lifecycle.under_scheduler(filed, record, signs)
    assert found.state == state and reason in (found.reason or "") and bool(found.reason) == bool(reason)


def test_the_architecture_page_explains_every_state_cause_and_action(request):
    page = (request.config.rootpath / "docs/architecture.md").read_text()
    words = [word for kind in (State, Cause, lifecycle.Action) for word in typing.get_args(kind)]
    assert [word for word in words if f"\n| `{word}` |" not in page] == []
