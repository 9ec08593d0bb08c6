"""Which of a failed run's many errors is the cause, and which only followed from it."""

from __future__ import annotations

import enum
import itertools
import re
import signal
from typing import NamedTuple

from ec2ddp.core.run.outcomes import Exit, Outcome

TAIL_LINES = 25
NAMED_NODES = 8
# With more lines of its own than this after a traceback, a job has caught the exception and gone on.
_PARTING_LINES = 8
# The same between two errors, where a mistake would blame a rank that waited.
_LINES_BETWEEN = 2
# Trackers print a long summary at exit, which must not make a lost peer pass for old news.
_SUMMARY_LINES = 60


class _Kind(enum.IntEnum):
    """What an error says of the process that printed it. The higher, the likelier it is the cause."""

    NONE = enum.auto()
    TOLD_TO_END = enum.auto()
    LOST_PEER = enum.auto()
    # NCCL gives the same words to a fault of its own and to a peer's.
    UNCLEAR = enum.auto()
    FROZEN = enum.auto()
    TIMED_OUT = enum.auto()
    LIKELY_OWN = enum.auto()
    OWN = enum.auto()


# The first that matches counts. An error that matches none is the process's own.
_FORMS = {
    _Kind.TIMED_OUT: r"collective operation timeout|timed out in blocking wait|Timed out waiting \d+ms"
    r"|Application timeout caused|to pass monitoredBarrier|ncclUniqueId.*(Socket Timeout|wait timeout)",
    _Kind.FROZEN: r"watchdog got stuck|Heartbeat monitor timed out",
    _Kind.TOLD_TO_END: r"SignalException|is killed by signal: Terminated|ChildFailedError|KeyboardInterrupt"
    r"|^SystemExit|terminated with signal SIG(TERM|ABRT)|driver shutting down"
    r"|exited with non-zero status|noticed that process rank",
    _Kind.OWN: r"server socket has failed to listen|out of memory",
    # Python's sockets give an errno, and PyTorch's do not: this is a download that broke, say.
    _Kind.LIKELY_OWN: r"\[Errno (32|104)\]|(ConnectionReset|BrokenPipe)Error\(|peer GPU memory"
    r"|ncclUnhandledCudaError|unhandled cuda error|ncclInvalid|NCCL.*invalid (usage|argument)"
    r"|NCCL.*(shared memory|No space left|Cannot allocate memory|no socket interface)",
    _Kind.LOST_PEER: r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exit"
    r"|ncclRemoteError|communicator was aborted|ncclUniqueId from|Socket Timeout|Timed out waiting"
    r"|waiting for clients|wait timeout after|DistNetworkError|DistStoreError|Connection was likely closed"
    r"|client socket has (timed out|failed)|Rendezvous(Connection|Closed|Timeout)Error|connectFullMesh"
    r"|gloo/transport.*(Read error|Socket (unexpectedly )?closed|Connection refused)",
    _Kind.UNCLEAR: r"NCCL [eE]rror|nccl(System|Internal)Error|unhandled system error",
}

# PyTorch puts this, with a space, before each line of an uncaught exception, and without before its logs.
_RANK = re.compile(r"\[rank\d+\]:( |$)?")
_LABEL = re.compile(r"(\[[\w ]+\] )(\[rank\d+\]:)?")
_EXCEPTION = re.compile(r"(?!nccl[A-Z])[\w.]*(Error|Exception|Interrupt)(:|$)")
_ANY_EXCEPTION = re.compile(r"([\w<>]+\.)*[A-Z]\w*(:|$)|(\w+\.)+(\w*error|timeout):")
# A tail may begin in the middle of one. A dump of the threads' stacks has no comma after the number.
_TRACEBACK = re.compile(r'Traceback \(most recent call last\)|^  File ".*", line \d+(,|$)')
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
# These end no process, and a process that is ending prints many.
_ASIDE = re.compile(r"Exception ignored|Exception in thread|Error in atexit|--- Logging error")
_ASSERT = re.compile(r"block: \[[\d,]+\], thread: \[[\d,]+\] Assertion")
_NATIVE = re.compile(
    r"^\s*what\(\): |thread terminated with exception|Watchdog caught collective operation timeout"
    rf"|watchdog got stuck|Heartbeat monitor timed out|{_ASSERT.pattern}"
    # A signal leaves no words but the launcher's.
    r"|failed \(exitcode: -(4|7|8|9|11)\)|exited on signal (4|7|8|9|11) "
)
_FRAME = re.compile(
    r"frame #\d+: |Exception raised from .* at |<omitting python frames>|C\+\+ CapturedTraceback:"
    r"|#\d+ .* from \S+:\d+$|.*\(0x[0-9a-f]+ in \S+\)$"
)
# What libraries print around a failure. It is no sign that the job went on.
_CHATTER = re.compile(
    r"\s|$|\[?[IWEF]\d{3,4} |\[[IWEF] |.*NCCL (INFO|WARN)|.*torch\.distributed\.elastic|wandb: "
    r"|terminate called|nccl[A-Z]\w+:|Last error:|CUDA kernel errors|For debugging consider|Compile with `"
    r"|Search for `cuda|Fatal Python error|(Current t|T)hread 0x|Extension modules|Aborted|Terminated"
    r"|.*Traceback \(most recent call last\)"
)
# A peer's time-out makes every rank say how far it has come.
_PROGRESS = re.compile(r"ast enqueued NCCL work: (\d+), last completed NCCL work: (-?\d+)")


class _Error(NamedTuple):
    line: int
    kind: _Kind
    # "traceback", "chained" to the one before, "aside", "native" from C++, or "bare" as a print may be.
    form: str
    is_uncaught: bool = False
    # How many lines the job itself printed from here to the next error.
    output: int = 0


class _Ending(NamedTuple):
    report: Exit
    kind: _Kind
    errors: list[_Error]


def last_real_exception(log: str) -> str | None:
    """The last real error in a log, whose ranks cannot always be told apart."""
    lines, found = log.splitlines(), []
    for source in _by_source(lines):
        errors = _errors([line for _, line in source])
        waited = max((error.line for error in errors if error.kind == _Kind.TIMED_OUT), default=-1)
        found += [
            (error.kind, error.is_uncaught, error.form != "native", source[error.line][0])
            for error in errors
            if error.line >= waited or not _was_survived(error, _PARTING_LINES)
        ]
    # A lost peer explains nothing, but NCCL's account of it may be all there is of a network's fault.
    telling = [one for one in found if one[0] > _Kind.LOST_PEER or "NCCL" in lines[one[-1]]]
    return lines[max(telling)[-1]] if telling else None


def first_real_error(reports: list[Exit]) -> Outcome:
    """Find the cause among ranks' exits, given in the order heard. No clocks are compared."""
    endings = [_ending(report) for report in reports]
    cause = max(endings, key=_suspicion)
    if not _is_real(cause) and any(one.kind == _Kind.TIMED_OUT for one in _workers(endings)):
        return _timed_out(_workers(endings))
    report = cause.report
    status = report.status if report.on_its_own else 1
    reason = f"{_where([report])} {_how(status)}"
    return Outcome("failed", status or 1, reason, report.node, report.rank, _tail(cause))


def _by_source(lines: list[str]) -> list[list[tuple[int, str]]]:
    """The numbered lines of each node, or of each rank where they name one."""
    sources: dict[str, list[tuple[int, str]]] = {}
    for number, line in enumerate(lines):
        if label := _LABEL.match(line):
            sources.setdefault(label[0], []).append((number, line[label.end(1) :]))
    return list(sources.values())


def _text(line: str) -> str:
    rank = _RANK.match(line)
    return line[rank.end() if rank else 0 :][:2000]


def _kind(message: str) -> _Kind:
    return next((kind for kind, form in _FORMS.items() if re.search(form, message)), _Kind.OWN)


def _message(texts: list[str], line: int) -> str:
    """An error's text, with the particulars that NCCL gives on the lines after it."""
    following = texts[line + 1 : line + 5] if re.search("NCCL [eE]rror", texts[line]) else []
    details = itertools.takewhile(lambda text: text and not text.startswith("["), following)
    return " ".join([texts[line], *details])


def _errors(lines: list[str]) -> list[_Error]:
    texts = [_text(line) for line in lines]
    errors: list[_Error] = []
    form, is_aside = "bare", False
    for line, text in enumerate(texts):
        if _ASIDE.match(text):
            form, is_aside = "bare", True
        elif _CHAINED.match(text):
            form = "chained"
        elif form == "bare" and _TRACEBACK.search(text):
            form = "traceback"
        elif _EXCEPTION.match(text) or (form != "bare" and _ANY_EXCEPTION.match(text)):
            # Only the first of a chain is announced as an aside.
            is_aside = is_aside or (form == "chained" and bool(errors) and errors[-1].form == "aside")
            is_uncaught = lines[line].startswith("[rank")
            errors.append(
                _Error(line, _kind(_message(texts, line)), "aside" if is_aside else form, is_uncaught)
            )
            form, is_aside = "bare", False
        elif _NATIVE.search(text):
            errors.append(_Error(line, _kind(_message(texts, line)), "native"))
        elif errors and not (_FRAME.match(text) or _CHATTER.match(text)):
            errors[-1] = errors[-1]._replace(output=errors[-1].output + 1)
    return _without_asides(errors, texts)


def _without_asides(errors: list[_Error], texts: list[str]) -> list[_Error]:
    kept: list[_Error] = []
    for error in errors:
        # The first is how a generator ends, and the second only wraps the traceback that follows it.
        if error.form != "aside" and not re.match(r"StopIteration|\S*ProcessRaised", texts[error.line]):
            kept.append(error)
        elif kept:
            kept[-1] = kept[-1]._replace(output=kept[-1].output + error.output)
    return kept


def _was_survived(error: _Error, allowed_lines: int) -> bool:
    return not error.is_uncaught and error.output > allowed_lines


def _led_to(earlier: _Error, later: _Error) -> bool:
    if later.form == "chained":
        return True
    # Python went on after an exception if it could raise another.
    return not _was_survived(earlier, _LINES_BETWEEN) and (
        earlier.is_uncaught or "native" in (earlier.form, later.form)
    )


def _last_errors(lines: list[str]) -> list[_Error]:
    """The errors that a process ended with, from the one that set off the others."""
    errors = _errors(lines)
    last = errors[-1:]
    for error in reversed(errors[:-1]):
        if not _led_to(error, last[0]):
            break
        last.insert(0, error)
    # A job that prints "ValueError: skipping a file" has not failed.
    last = [one for one in last if one.form != "bare" or one.is_uncaught or one.kind < _Kind.LIKELY_OWN]
    if last and _was_survived(
        last[-1], _PARTING_LINES if last[-1].kind > _Kind.TIMED_OUT else _SUMMARY_LINES
    ):
        return []
    return last


def _ending(report: Exit) -> _Ending:
    errors = _last_errors(report.tail.splitlines())
    kinds = [error.kind for error in errors]
    if not errors:
        kind = _mentioned(report.tail)
    elif kinds[0] < _Kind.LIKELY_OWN:
        kind = _Kind.TIMED_OUT if _Kind.TIMED_OUT in kinds else kinds[0]
    elif errors[-1].form == "chained" and kinds[-1] < _Kind.LIKELY_OWN:
        # Either a failure whose clean-up failed too, or a lost peer while a harmless exception was handled.
        kind = _Kind.LIKELY_OWN
    else:
        kind = max(kinds)
    return _Ending(report, kind, errors)


def _mentioned(tail: str) -> _Kind:
    """Find a peer's loss that the job has caught, and reported in its own words."""
    texts = [_text(line) for line in tail.splitlines()]
    said = [text for text in texts if not (_FRAME.match(text) or _CHATTER.match(text))]
    kinds = [_kind(text) for text in said[-_PARTING_LINES:]]
    return max((kind for kind in kinds if kind < _Kind.LIKELY_OWN), default=_Kind.NONE)


def _died_by_itself(ending: _Ending) -> bool:
    """Whether its status alone shows a real failure."""
    report = ending.report
    # torchrun sends SIGTERM to a failed rank's siblings before the runner does.
    if not report.on_its_own or report.status in (0, 128 + signal.SIGTERM):
        return False
    if report.status == 128 + signal.SIGKILL or ending.kind >= _Kind.LIKELY_OWN:
        return True
    # The heartbeat monitor aborts a rank when another has timed out.
    was_aborted = report.status == 128 + signal.SIGABRT and "ProcessGroupNCCL" in report.tail
    return ending.kind == _Kind.NONE and not was_aborted


def _is_real(ending: _Ending) -> bool:
    # A rank that has printed its traceback may still be exiting when it is signalled.
    return _died_by_itself(ending) or (bool(ending.report.status) and ending.kind >= _Kind.LIKELY_OWN)


def _suspicion(ending: _Ending) -> tuple[int, ...]:
    report, kind = ending.report, ending.kind
    has_failed = bool(report.status) and report.on_its_own
    if not _is_real(ending):
        return (0, kind > _Kind.TOLD_TO_END, has_failed, kind, report.rank is not None)
    # Without an error to show, a rank that was warned of a lost peer may have ended over that.
    was_warned = bool(re.search(_FORMS[_Kind.LOST_PEER], report.tail))
    is_clear = kind == _Kind.OWN or (kind == _Kind.NONE and not was_warned)
    was_killed = has_failed and report.status == 128 + signal.SIGKILL
    return (1, is_clear or was_killed, _died_by_itself(ending), report.rank is not None, kind == _Kind.OWN)


def _workers(endings: list[_Ending]) -> list[_Ending]:
    """The ranks, and a launcher only where it is all that is known of its node."""
    with_ranks = {one.report.node for one in endings if one.report.rank is not None}
    return [one for one in endings if one.report.rank is not None or one.report.node not in with_ranks]


def _was_waiting(ending: _Ending) -> bool:
    """The first rank to time out ends the run, which may be before the others' time is up."""
    progress = _PROGRESS.findall(ending.report.tail)
    is_in_collective = any(int(enqueued) > int(completed) for enqueued, completed in progress)
    return is_in_collective or ending.kind in (_Kind.LOST_PEER, _Kind.UNCLEAR)


def _timed_out(workers: list[_Ending]) -> Outcome:
    late = [one for one in workers if one.kind == _Kind.TIMED_OUT]
    others = sorted(
        (one for one in workers if one.kind != _Kind.TIMED_OUT), key=lambda one: one.report.rank or 0
    )
    stuck = [one.report for one in others if not _was_waiting(one)]
    reason = f"{_who([one.report for one in late], bool(others))} timed out waiting in a collective"
    if stuck:
        have_left = all(one.on_its_own and not one.status for one in stuck)
        reason += f"; {_where(stuck)} " + ("had already exited" if have_left else "did not, and may be stuck")
    elif others:
        reason += f"; {_where([one.report for one in others])} had been waiting too"
    reason += ". Run with --hang-timeout, set below the collective's time-out, to see every rank's stack"
    status = next((one.report.status for one in late if one.report.on_its_own), 1)
    node, rank = (stuck[0].node, stuck[0].rank) if stuck else (None, None)
    return Outcome("failed", status or 1, reason, node, rank, _tail(late[0]))


def _who(reports: list[Exit], are_some: bool) -> str:
    if any(report.rank is None for report in reports):
        return f"ranks on {_where(reports) if are_some else 'every node'}"
    return _ranks(reports) if are_some else "every rank"


def _ranks(reports: list[Exit]) -> str:
    """Write ranks as in "ranks 0-2, 5"."""
    ranks = sorted(report.rank for report in reports if report.rank is not None)
    groups = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in group] for _, group in groups]
    listed = ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"ranks {listed}" if ranks[1:] else f"rank {listed}"


def _where(reports: list[Exit]) -> str:
    nodes: dict[str, list[Exit]] = {}
    for report in reports:
        nodes.setdefault(report.node, []).append(report)
    places = [node if own[0].rank is None else f"{_ranks(own)} on {node}" for node, own in nodes.items()]
    if len(places) > NAMED_NODES + 1:
        places[NAMED_NODES:] = [f"ranks on {len(places) - NAMED_NODES} more nodes"]
    return " and ".join(filter(None, [", ".join(places[:-1]), places[-1]]))


def _how(status: int) -> str:
    if status - 128 not in set(signal.Signals):
        return f"exited with status {status}"
    name = signal.Signals(status - 128).name
    return f"was killed by {name}" + (", which often means out of memory" if name == "SIGKILL" else "")


def _readable(lines: list[str]) -> list[int]:
    """The numbers of the lines that are not C++ frames, or one more GPU thread's copy of an assert."""
    texts = ["", *map(_text, lines)]
    return [
        number
        for number, (before, text) in enumerate(zip(texts, texts[1:]))
        if not _FRAME.match(text or before) and not (_ASSERT.search(text) and _ASSERT.search(before))
    ]


def _tail(ending: _Ending) -> str:
    """The last lines, unless what came after the error would push it out of them."""
    lines = ending.report.tail.splitlines()
    numbers, errors = _readable(lines), ending.errors
    if errors:
        # A traceback says where, which a GPU's assert before it does not.
        raised = [one for one in errors if one.form != "native" and one.kind >= ending.kind]
        end = sum(number <= (raised or errors[:1])[-1].line for number in numbers)
        if len(numbers) - end > TAIL_LINES // 2:
            numbers = numbers[: max(end + _PARTING_LINES, TAIL_LINES)]
    shown = numbers[-TAIL_LINES:]
    if errors and shown and errors[0].line < shown[0]:
        shown[0] = errors[0].line
    return "\n".join(lines[number][:500] for number in shown)
