"""What the laptop asks of the door about the queue."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import time
from dataclasses import replace
from typing import IO, List, Literal

from ec2ddp.core import entry
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import read_cache, write_json, write_text
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.client import stand_in
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.rpc.wire import Hello, dial
from ec2ddp.core.run import variables
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.run.queue import QueueView, SupervisorStatus, Ticket
from ec2ddp.core.run.roster import Endpoint
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.errors import NodeError
from ec2ddp.node.agent.ssh_access import write_store_gate
from ec2ddp.node.machine import facts
from ec2ddp.node.runs.records import STATE
from ec2ddp.node.supervisor.config import SUPERVISOR_CONFIG, Inbox, QueuePaths, SupervisorConfig
from ec2ddp.node.supervisor.tickets import LIVE, Tickets

START_WAIT_S = 30
# The locks that this agent holds for its command.
_held: dict[str, IO[str]] = {}


def hold(caller: Caller, is_held: bool) -> None:
    """Keep the supervisor from winding the cluster up, while this command is still at work."""
    path = _hold_of(caller.root)
    with Tickets(caller.root).locked():
        if lock := _held.pop(path, None):
            discard(path)
            lock.close()
        if is_held and (lock := locks.acquire(path, 5)):
            _held[path] = lock


def take_turn(caller: Caller, wait_s: float) -> bool:
    """Take the right to change the cluster's hosts and limits, until this agent ends."""
    path = QueuePaths(caller.root).changing
    if path not in _held and (lock := locks.acquire(path, wait_s)):
        _held[path] = lock
    return path in _held


def adopt_program(caller: Caller, program: list[str]) -> None:
    """Set the command with which supervisors are started from now on."""
    write_json(QueuePaths(caller.root).program, program)
    write_json(QueuePaths(caller.root).program_reads, STATE.version)


def try_program(caller: Caller, program: list[str]) -> str | None:
    """Run a command where a supervisor would run. Returns why it has failed."""
    done = facts.capture(program, 10 * START_WAIT_S, cwd=caller.root.path)
    return (done.stderr.strip()[-600:] or f"status {done.returncode}") if done.returncode else None


def has_work(caller: Caller) -> bool:
    return bool(Tickets(caller.root))


def _start_script(root: Root) -> str:
    """The script that starts a supervisor. It names the folder of one version's code."""
    program = read_cache(QueuePaths(root).program, List[str]) or entry.command("supervisor.main")
    return f"cd {shlex.quote(root.path)} && exec {shlex.join(program)} >>queue/log 2>&1\n"


def end_if_outdated(caller: Caller) -> Literal["absent", "current", "outdated"]:
    """End a supervisor of another version, unless runs need its secrets. Returns what is left."""
    root, paths = caller.root, QueuePaths(caller.root)
    if (script := LocalFolder(root.queue).read("start")) in (None, _start_script(root)):
        return "current" if script else "absent"
    if _holds_secrets(root):
        return "outdated"
    dismiss(caller)
    if locks.is_held(paths.alive):
        write_text(paths.start, str(script))
        raise NodeError("the supervisor is busy, and could not be brought up to date. Try again.")
    return "absent"


def _holds_secrets(root: Root) -> bool:
    status = _status(root) if locks.is_held(QueuePaths(root).alive) else None
    return bool(
        status and any(one.group in status.groups for stage in LIVE for one in Tickets(root).each(stage))
    )


def require_current(caller: Caller) -> None:
    """Refuse new runs for a supervisor of an earlier version that has to stay, as it could not read them."""
    root, paths = caller.root, QueuePaths(caller.root)
    if os.path.exists(paths.program) and read_cache(paths.program_reads, int) != STATE.version:
        raise NodeError("its supervisor is of an earlier ec2ddp. `ec2ddp up` renews it, and disturbs no run.")
    if LocalFolder(root.queue).read("start") not in (None, _start_script(root)) and _holds_secrets(root):
        raise NodeError(
            "its supervisor is of an earlier ec2ddp, and holds secrets of unfinished runs. "
            "Let those finish, or stop them, before you queue another."
        )


def configure(caller: Caller, config: SupervisorConfig) -> None:
    """Tell the supervisor how things stand, and start one if there is none. The caller has a `hold`."""
    root, paths = caller.root, QueuePaths(caller.root)
    SUPERVISOR_CONFIG.write(paths.config, config)
    if not os.path.exists(paths.start):
        if os.path.exists(paths.program):  # The last supervisor may have put its own version there.
            write_store_gate(root)
        write_text(paths.start, _start_script(root))
    _inbox(root).poke()


def file_runs(caller: Caller, plans: list[Plan]) -> None:
    from ec2ddp.node.saves.stored_copy import store_waiting

    for plan in plans:
        store_waiting(LocalFolder(caller.root.path), plan)


def hand_over(
    caller: Caller, config: SupervisorConfig, new: list[Ticket], secrets: dict[str, str], is_first: bool
) -> int:
    """Queue runs, of which known ones keep their place. Returns how many others there are."""
    tickets, is_running = Tickets(caller.root), os.path.exists(QueuePaths(caller.root).start)
    if secrets and is_running:  # First, or it would pass these runs over.
        _inbox(caller.root).keep(new[0].group, secrets)
    with tickets.locked():
        number, there = tickets.last_number(), {stage: tickets.names(stage) for stage in LIVE}
        for ticket in new:
            stage = next((stage for stage in LIVE if ticket.id in there[stage]), None)
            if stage and (old := tickets.find(ticket.id, stage)):
                tickets.put(stage, _renewed(old, ticket))
            else:
                number += 1
                tickets.put("taken" if is_first else "waiting", replace(ticket, number=number))
    configure(caller, config)
    if secrets and not is_running:
        (inbox := _inbox(caller.root)).keep(new[0].group, secrets)
        inbox.poke()
    return len({*there["taken"], *there["waiting"]} - {ticket.id for ticket in new})


def _renewed(old: Ticket, new: Ticket) -> Ticket:
    """The ticket after a person's `resume`, with whatever held it back cleared."""
    about, args = replace(old.about, barren=0, unexplained=0), old.args if new.args is None else new.args
    return replace(
        old,
        about=about,
        after=new.after,
        group=new.group,
        args=args,
        stopped_by=None,
        failed_starts=0,
        gap=None,
        doomed=[],
    )


def take_back(caller: Caller, spare: list[Ticket], begun: list[str]) -> None:
    """Fill a new door's queue. The supervisor finds out on the nodes how those that have `begun` stand."""
    with (tickets := Tickets(caller.root)).locked():
        for ticket in spare:
            has_begun = ticket.id in begun
            tickets.put(
                "taken" if has_begun else "waiting", replace(ticket, after=[]) if has_begun else ticket
            )


def withdraw(caller: Caller, ids: list[str]) -> list[RunInfo]:
    """Take runs out of the queue. One that is going must still be stopped on its nodes."""
    tickets, wanted = Tickets(caller.root), set(ids)
    ended = [
        tickets.end(ticket, stage, "stopped", "it was stopped on request")
        for stage in LIVE
        for ticket in tickets.each(stage)
        if ticket.id in wanted
    ]
    if ended and os.path.exists(QueuePaths(caller.root).start):
        with contextlib.suppress(NodeError):
            _inbox(caller.root).poke()
    return [run for run in ended if run]


def read_queue(caller: Caller) -> QueueView:
    if not os.path.isdir(caller.root.queue):
        return QueueView([], [], None)
    tickets = Tickets(caller.root)
    # In the order in which a ticket moves, so that none is missed.
    live = {ticket.id: ticket for stage in LIVE for ticket in tickets.each(stage)}
    ended = [ticket.about for ticket in tickets.each("ended")]
    return QueueView(list(live.values()), ended, _status(caller.root) if live else None)


def look_up(caller: Caller, run: str) -> QueueView:
    """Find a run's ticket, and while there is one take a `hold` for the waiting command."""
    if not (ticket := Tickets(caller.root).find(run, *LIVE)):
        return QueueView([], [], None)
    if _hold_of(caller.root) not in _held:
        hold(caller, True)
    return QueueView([ticket], [], _status(caller.root))


def _hold_of(root: Root) -> str:
    return f"{QueuePaths(root).holds}/{os.getpid()}.lock"


def dismiss(caller: Caller) -> None:
    """End the supervisor. Its runs go on, and the queue stays."""
    paths = QueuePaths(caller.root)
    discard(paths.start)
    wait_until(lambda: not locks.is_held(paths.alive), START_WAIT_S)


def _status(root: Root) -> SupervisorStatus | None:
    with contextlib.suppress(NodeError, OSError):
        return _inbox(root).status() if os.path.exists(QueuePaths(root).start) else None
    return None


def _inbox(root: Root) -> Inbox:
    """Connect to the supervisor, and start it first if it has been killed."""
    paths, give_up_at, started = QueuePaths(root), time.monotonic() + START_WAIT_S, None
    while time.monotonic() < give_up_at and os.path.exists(paths.start):
        if locks.is_held(paths.alive):
            with contextlib.suppress(OSError):
                if at := read_cache(paths.address, Endpoint):
                    inbox = stand_in(Inbox, functools.partial(dial, at.address, at.port, Hello(at.token), 3))
                    inbox.status()
                    return inbox
        elif started and started.poll():
            break
        elif not started or started.returncode == 0:
            # It outlives this command, whose credentials must not reach other runs.
            started = entry.detach(
                ["sh", paths.start], {n: v for n, v in os.environ.items() if not variables.is_credential(n)}
            )
        time.sleep(0.02)
    raise NodeError(f"the supervisor does not start. {paths.log} says why.")
