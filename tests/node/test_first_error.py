"""The samples are made up, in the forms that PyTorch, Gloo and NCCL print."""

import random

import pytest

from ec2ddp.core.run.outcomes import Exit
from ec2ddp.node.output.first_error import TAIL_LINES, first_real_error, last_real_exception
from ec2ddp.node.output.logbook import TAIL_BYTES


def traceback(error, depth=1):
    calls = '  File "t.py", line 1, in step\n    step()\n' * depth
    return f"Traceback (most recent call last):\n{calls}{error}\n"


def uncaught(text):
    return "".join(f"[rank1]: {line}\n" if line else "\n" for line in text.splitlines())


def chained(first, second):
    return f"{first}\nDuring handling of the above exception, another exception occurred:\n\n{second}"


def logged(message, level="E", file="ProcessGroupNCCL"):
    return f"[rank1]:[{level}304 10:00:00.000000001 {file}.cpp:600] {message}\n"


def frames(function):
    frame = "frame #{}: c10::Error::Error(std::string) + 0x98 (0x7f0000001000 in /lib/libc10.so)\n"
    origin = (
        f"Exception raised from {function} at /pytorch/ProcessGroupNCCL.cpp:1 (most recent call first):\n"
    )
    return origin + "".join(map(frame.format, range(30))) + "\n"


def watchdog(error):
    said = f"[PG ID 0 Rank 1] Process group watchdog thread terminated with exception: {error}"
    return (
        f"{logged(said)}{frames('check')}terminate called after throwing an instance of "
        f"'c10::DistBackendError'\n  what():  {said}\n{frames('check')}{frames('run')}"
    )


def nccl(error, name, last):
    return (
        f"NCCL error in: /pytorch/NCCLUtils.hpp:1, {error}, NCCL version 2.21.5\n"
        f"{name}: It failed.\nLast error:\n{last}"
    )


def backend(error):
    return uncaught(traceback(f"torch.distributed.DistBackendError: {error}"))


def dump_signal(enqueued, completed):
    return logged(
        "Received a dump signal due to a collective timeout from  rank 0 and we will try our best to dump the"
        f" debug info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is"
    )


STEPS = "".join(f"step {step} loss 0.5\n" for step in range(12))
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
CUDA_ASSERT = (
    "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\nCompile with `TORCH_USE_CUDA_DSA` to enable\n"
)
ASSERTS = "".join(
    f"Loss.cu:250: forward: block: [0,0,0], thread: [{thread},0,0] Assertion `t < n_classes` failed.\n"
    for thread in range(32)
)
LATE = (
    "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, "
    "Timeout(ms)=600000) ran for 600011 milliseconds before timing out."
)
ABORTED = "NCCL communicator was aborted on rank 1. "
SYSTEM_ERROR = nccl("unhandled system error", "ncclSystemError", "")
REMOTE_ERROR = nccl("internal error", "ncclInternalError", "Net : Connection closed by remote peer n1<4000>")
PEER_GONE = traceback("RuntimeError: Connection closed by peer [10.0.0.1]:1")
STORE_GONE = (
    logged("[c10d] recvValue failed on SocketImpl(fd=3): Connection reset by peer", "W", "TCPStore")
    + frames("recvBytes")
    + logged('Failed to check the "should dump" flag on TCPStore, with error: Broken pipe', "W")
)
FROZEN = logged("ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress", "F")
IGNORED = "Exception ignored in: <function Loader.__del__ at 0x7f00>\n" + traceback("AssertionError: child")
TORCHRUN = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")

TIME_OUTS = [
    (134, True, STEPS + logged(LATE) + dump_signal(9, 8) + watchdog(LATE)),
    (134, True, traceback("OSError: no such image") + STEPS + watchdog(LATE)),
    (134, True, f"terminate called after throwing an instance of 'std::runtime_error'\n  what():  {LATE}\n"),
    (143, False, logged(LATE)),
    (1, True, traceback(f"RuntimeError: {ABORTED} Original reason for failure was: {LATE}")),
    (1, True, logged(LATE) + uncaught(traceback("ValueError: the loss is NaN"))),
    (1, True, traceback("RuntimeError: [gloo/transport] Timed out waiting 9000ms for recv operation")),
    (1, True, backend("[1] is retrieving ncclUniqueId from [0], but got error: wait timeout after 9ms")),
]
LOST_PEERS = [
    (1, True, PEER_GONE),
    (1, True, PEER_GONE + IGNORED + STEPS),
    (1, True, chained(PEER_GONE, traceback("RuntimeError: step 9 failed"))),
    (1, True, chained(traceback("StopIteration"), PEER_GONE)),
    (1, True, backend(SYSTEM_ERROR)),
    (1, True, backend(REMOTE_ERROR)),
    (1, True, traceback(f"RuntimeError: {ABORTED}")),
    (1, True, traceback("RuntimeError: NCCL Error 2: unhandled system error")),
    (134, True, watchdog(REMOTE_ERROR)),
    (3, True, "giving up: Connection closed by peer\n"),
]
BYSTANDERS = [
    (143, False, STEPS),
    (143, True, ""),
    (137, False, STORE_GONE),
    (143, False, traceback("KeyError: 'label'") + STEPS),
    (143, False, "ValueError: skipping a file\n" + IGNORED),
    (143, False, dump_signal(8, 8)),
    (134, True, dump_signal(8, 8) + logged("Terminating the process, due to collective timeout", "F")),
    (134, True, FROZEN),
]
# Each with what the user must get to see.
CULPRITS = [
    ((1, True, uncaught(traceback(OOM, 40))), OOM),
    ((1, True, traceback(OOM) + STORE_GONE * 3), OOM),
    ((143, False, traceback(OOM) + STORE_GONE + IGNORED), OOM),
    ((137, False, uncaught(traceback(OOM)) + STEPS * 5), OOM),
    ((143, False, traceback(OOM) + "n0:1:2 [0] NCCL INFO Abort START\n" * 60), OOM),
    ((134, True, traceback(OOM) + watchdog(LATE)), OOM),
    ((1, True, chained(traceback(OOM), traceback(f"RuntimeError: {ABORTED}", 30))), OOM),
    ((134, True, watchdog(CUDA_ASSERT)), "device-side assert"),
    (
        (134, True, ASSERTS + traceback(f"RuntimeError: {CUDA_ASSERT}", 20) + watchdog(CUDA_ASSERT)),
        "n_classes",
    ),
    ((143, False, ASSERTS), "n_classes"),
    ((1, True, "retrying: Connection reset by peer\n" + traceback("ValueError: bad")), "ValueError: bad"),
    ((1, True, traceback("ConnectionResetError: [Errno 104] Connection reset by peer")), "Errno 104"),
    ((143, False, traceback("data.BadShard: 7")), "BadShard"),
    (
        (1, True, traceback("torch.distributed.DistNetworkError: The server socket has failed to listen")),
        "listen",
    ),
    ((1, True, backend(nccl("invalid usage", "ncclInvalidUsage", "Duplicate GPU detected"))), "Duplicate"),
    ((1, True, backend(SYSTEM_ERROR + "Error while creating shared memory segment")), "shared memory"),
    ((137, True, STEPS + STORE_GONE), "step 11"),
    ((139, True, ""), ""),
    ((7, True, STEPS), "step 11"),
]


def exits(*endings, per_node=1):
    return [
        Exit(f"node{rank // per_node}", rank, status, on_its_own, tail[-TAIL_BYTES:])
        for rank, (status, on_its_own, tail) in enumerate(endings)
    ]


def assert_shows(outcome, words):
    assert words in outcome.tail and len(outcome.tail.splitlines()) <= TAIL_LINES
    assert "frame #" not in outcome.tail and "Exception raised from" not in outcome.tail


@pytest.mark.parametrize(
    ("innocent", "culprit"),
    [
        ((1, True, PEER_GONE), (1, True, traceback("ValueError"))),
        ((1, True, PEER_GONE), (137, True, "")),
        ((1, True, PEER_GONE), (143, False, traceback("ValueError"))),
        ((143, True, ""), (1, True, traceback("ValueError"))),
        ((143, False, traceback("KeyError")), (1, True, traceback("DataLoader timed out after 60 seconds"))),
        ((1, True, STORE_GONE), (143, False, traceback(OOM))),
    ],
)
def test_the_cause_is_blamed_even_if_it_was_heard_of_last(innocent, culprit):
    assert first_real_error(exits(innocent, culprit)).rank == 1


@pytest.mark.parametrize(("culprit", "words"), CULPRITS, ids=range(len(CULPRITS)))
def test_a_real_failure_beats_all_that_follows_from_it(culprit, words):
    outcome = first_real_error(exits(*TIME_OUTS, *LOST_PEERS, *BYSTANDERS, culprit))
    assert outcome.rank == len(TIME_OUTS + LOST_PEERS + BYSTANDERS) and "collective" not in outcome.reason
    assert_shows(outcome, words)


@pytest.mark.parametrize("waiting", TIME_OUTS, ids=range(len(TIME_OUTS)))
def test_a_time_out_points_at_the_rank_that_did_not_wait(waiting):
    for stuck in BYSTANDERS:
        outcome = first_real_error(exits(waiting, waiting, stuck, waiting, per_node=2))
        assert (outcome.node, outcome.rank) == ("node1", 2)
        assert outcome.reason.startswith(
            "ranks 0-1, 3 timed out waiting in a collective; rank 2 on node1 did not"
        )
        assert "--hang-timeout" in outcome.reason
        assert_shows(outcome, "ime")


def test_no_rank_is_blamed_if_all_waited():
    outcome = first_real_error([*exits(*TIME_OUTS), Exit("node0", None, 1, True, TORCHRUN)])
    assert outcome.reason.startswith("every rank timed out waiting in a collective. ")
    assert (outcome.exit_code, outcome.node, outcome.rank) == (134, None, None)
    assert_shows(outcome, LATE)
    outcome = first_real_error(
        exits(TIME_OUTS[0], LOST_PEERS[0], (143, False, dump_signal(9, 8)), per_node=4)
    )
    assert "ranks 1-2 on node0 had been waiting too" in outcome.reason and outcome.rank is None


def test_a_rank_that_left_early_is_not_called_stuck():
    assert "rank 1 on node1 had already exited" in first_real_error(exits(TIME_OUTS[0], (0, True, ""))).reason


def test_a_time_out_among_many_nodes_names_only_some():
    reason = first_real_error(exits(TIME_OUTS[0], *[BYSTANDERS[0]] * 127, per_node=2)).reason
    assert "ranks 14-15 on node7 and ranks on 56 more nodes did not" in reason


def test_a_script_that_spawns_its_ranks_is_judged_by_node():
    spawn = "torch.multiprocessing.spawn.Process"
    late = watchdog(LATE) + traceback(f"{spawn}ExitedException: process 0 terminated with signal SIGABRT")
    reports = [Exit("node0", None, 1, True, late), Exit("node1", None, 143, False, "")]
    assert first_real_error(reports).reason.startswith(
        "ranks on node0 timed out waiting in a collective; node1"
    )
    raised = traceback(f"{spawn}RaisedException: ") + "\n-- Process 0 terminated with the following error:\n"
    reports = [
        Exit("node0", None, 1, True, raised + PEER_GONE),
        Exit("node1", None, 1, True, raised + traceback(OOM)),
    ]
    assert first_real_error(reports).reason == "node1 exited with status 1"


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ((1, True, backend(SYSTEM_ERROR)), "unhandled system error"),
        ((134, True, watchdog(REMOTE_ERROR)), "NCCL error"),
        ((134, True, FROZEN), "got stuck"),
    ],
    ids=range(3),
)
def test_an_error_of_nccl_is_reported_if_there_is_no_other(ending, words):
    outcome = first_real_error([Exit("node1", None, 1, True, TORCHRUN), *exits(BYSTANDERS[0], ending)])
    assert (outcome.rank, outcome.exit_code) == (1, ending[0])
    assert_shows(outcome, words)
    assert words in last_real_exception(batch_log(ending[2], TORCHRUN))


def test_the_verdict_is_the_same_in_any_order_and_at_any_size():
    rng = random.Random(5)
    for _ in range(60):
        has_failure = rng.random() < 0.5
        others = TIME_OUTS + LOST_PEERS + (BYSTANDERS if has_failure else [])
        endings = [rng.choice(TIME_OUTS), *rng.choices(others, k=rng.randrange(16))]
        rank, per_node = rng.randrange(len(endings) + 1), rng.choice([1, 2, 8])
        endings.insert(rank, rng.choice(CULPRITS)[0] if has_failure else rng.choice(BYSTANDERS))
        reports = exits(*endings, per_node=per_node)
        reports += [Exit(report.node, None, 1, True, TORCHRUN) for report in reports[::per_node]]
        rng.shuffle(reports)
        outcome = first_real_error(reports)
        assert (outcome.node, outcome.rank) == (f"node{rank // per_node}", rank)
        assert ("timed out" in outcome.reason) != has_failure


def batch_log(*outputs):
    return "".join(
        f"[node{node}] {line}\n" for node, text in enumerate(outputs) for line in text.splitlines()
    )


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (uncaught(traceback(OOM)) + STORE_GONE + TORCHRUN, OOM),
        (traceback(OOM) + PEER_GONE + IGNORED + TORCHRUN, OOM),
        (watchdog(CUDA_ASSERT), "device-side assert"),
        (
            "E0304 10:00:00.1 7 api.py:1] failed (exitcode: -9) local_rank: 0 (pid: 8)\n" + TORCHRUN,
            "exitcode: -9",
        ),
    ],
    ids=range(4),
)
def test_a_batch_job_s_log_gives_the_real_error(output, words):
    for peer in [TIME_OUTS[0], TIME_OUTS[1], *LOST_PEERS[4:]]:
        assert words in last_real_exception(batch_log(output, peer[2]))
        assert words in last_real_exception(batch_log(peer[2], output))


def test_a_batch_job_s_log_gives_a_time_out_but_no_frame_and_no_lost_peer():
    assert LATE in last_real_exception(batch_log(TIME_OUTS[1][2], backend(SYSTEM_ERROR), TORCHRUN))
    assert last_real_exception(batch_log(PEER_GONE + STORE_GONE + TORCHRUN)) is None
