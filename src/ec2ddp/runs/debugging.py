"""Puts the ranks that wait in the debugger in the user's terminal, one at a time."""

import re
import threading
import time

from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.rpc.client import begin_call
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import Host
from ec2ddp.node.agent.debugger_calls import Stop, list_stops, send_transcript, type_line
from ec2ddp.node.probe.page import PROMPTING
from ec2ddp.remote.session import Session

POLL_S, RETRY_S = 0.2, 2
# After `next`, a rank has this long to stop again. It may be waiting for another, which then gets its turn.
STEP_WAIT_S = 2


class Debugger:
    """Works in the background, with connections of its own, since the command's are busy with the log."""

    def __init__(self, session: Session, run_id: str, console: Console) -> None:
        self._followed, self._run_id, self._console = session, run_id, console
        self._closing = threading.Event()
        self._offsets: dict[Stop, int] = {}
        # Those whose prompt has been shown, and not answered.
        self._prompts: dict[Stop, bytes] = {}
        self._work = parallel.background(self._serve)

    def close(self) -> None:
        self._closing.set()
        parallel.is_done_within(self._work, RETRY_S)

    def _serve(self) -> None:
        while not self._closing.is_set():
            try:
                with Session(self._followed.cluster) as self._session:
                    self._take_turns()
            except Ec2ddpError:  # The reader of the log says that the connection is lost.
                self._closing.wait(RETRY_S)

    def _stops(self) -> dict[Stop, Host]:
        session = self._session.open()
        nodes = [node for node in session.cluster.nodes if node.state == "running"]
        found = session.each(nodes, lambda node: session.call(node, list_stops, self._run_id))
        return {stop: node for node, stops in found.items() for stop in stops}

    def _take_turns(self) -> None:
        rank, left_at = None, 0.0
        while not self._closing.is_set():
            stops = self._stops()
            same = [stop for stop in stops if stop.rank == rank]
            if same or (stops and time.monotonic() - left_at > STEP_WAIT_S):
                stop = min(same or stops)
                if not same and (others := sorted({one.rank for one in stops} - {stop.rank})):
                    self._console.say(
                        f"Also stopped: rank {', '.join(map(str, others))}. `rank N` goes there."
                    )
                rank, left_at = self._talk(stops[stop], stop), time.monotonic()
            else:
                self._closing.wait(POLL_S if time.monotonic() - left_at > STEP_WAIT_S else POLL_S / 10)

    def _talk(self, node: Host, stop: Stop) -> int:
        """Stay with one stop until it is over or the user leaves it. Returns the rank to go on with."""
        self._console.output(self._prompts.get(stop, b""))
        while not self._closing.is_set():
            if stop not in self._prompts:
                if not self._show(node, stop):
                    break
            elif (line := self._console.read_line(POLL_S)) is None:
                if stop not in self._session.call(node, list_stops, self._run_id):
                    self._console.output(b"\n")
                    break
            elif asked := re.fullmatch(r"rank\s+(\d{1,9})", line.strip()):
                if any(one.rank == int(asked[1]) for one in self._stops()):
                    return int(asked[1])
                self._console.output(
                    f"*** rank {asked[1]} is not in the debugger\n".encode() + self._prompts[stop]
                )
            else:
                self._session.call(node, type_line, self._run_id, stop, line)
                del self._prompts[stop]
        return stop.rank

    def _show(self, node: Host, stop: Stop) -> bool:
        text, offset = bytearray(), self._offsets.get(stop, 0)
        with self._session.agent(node).talking() as wire:
            is_there = begin_call(wire, send_transcript, self._run_id, stop, offset).result(text.extend)
        self._offsets[stop] = offset + len(text)
        # Prompts in the middle were answered by an earlier command.
        self._console.output(bytes(text).rstrip(PROMPTING.encode()).replace(PROMPTING.encode(), b"\n"))
        if text.endswith(PROMPTING.encode()):
            self._prompts[stop] = f"(Pdb rank{stop.rank}) ".encode()
        return is_there
