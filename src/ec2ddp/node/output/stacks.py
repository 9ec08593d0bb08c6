"""Pure: the ranks' Python stacks, grouped, and which rank the others wait for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple, Sequence

from ec2ddp.core.run.outcomes import Outcome

SHOWN_FRAMES = 12
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
# A rank waits for its peers in these: in a collective, a backward pass, or for its GPU to finish one.
_WAITING = re.compile(r"/torch/(distributed|nn/parallel|autograd|cuda)/")


class Stack(NamedTuple):
    node: str
    rank: int
    # `file:line in function`, innermost first. The project's files are relative. Empty if none came.
    frames: list[str]


@dataclass(frozen=True)
class StackGroup:
    """Ranks that stand at the same place."""

    ranks: list[int]
    nodes: list[str]
    frames: list[str]
    # The innermost frame of the project's own.
    line: str | None
    # Whether the other ranks seem to wait for these.
    is_odd: bool = False

    @property
    def who(self) -> str:
        return f"rank{'s' * (len(self.ranks) > 1)} {_few(self.ranks)} on {_few(self.nodes)}"

    @property
    def where(self) -> str:
        return f"at {self.line}" if self.line else "with no Python stack to show"

    def __str__(self) -> str:
        shown = self.frames[:SHOWN_FRAMES]
        shown += [self.line] if self.line and self.line not in shown else []
        lines = shown or ["no answer: it is suspended, stuck in a driver, or has no Python of its own"]
        title = f"{self.who}, which the others may be waiting for:" if self.is_odd else f"{self.who}:"
        return "\n    ".join([title, *lines])


def frames_of(dump: str, work: str) -> list[str]:
    """Parse what faulthandler wrote, which escapes every letter that is not ASCII."""
    prefix = work.encode("ascii", "backslashreplace").decode() + "/"
    return [
        f"{path[len(prefix) :] if path.startswith(prefix) else path}:{line} in {function}"
        for path, line, function in _FRAME.findall(dump)
    ]


def grouped(stacks: list[Stack]) -> list[StackGroup]:
    """Group like stacks, the odd first: those that do not wait in PyTorch, or else the fewest."""
    alike: dict[tuple[str, ...], list[Stack]] = {}
    for stack in sorted(stacks, key=lambda stack: stack.rank):
        # A library lies elsewhere on each node that has an environment of its own.
        alike.setdefault(tuple(frame.rpartition("-packages/")[2] for frame in stack.frames), []).append(stack)

    def usualness(members: list[Stack]) -> tuple[bool, int]:
        return any(_WAITING.search(frame) for frame in members[0].frames[:1]), len(members)

    ordered = sorted(alike.values(), key=usualness)
    has_odd = len(ordered) > 1 and usualness(ordered[0]) < usualness(ordered[1])
    return [
        StackGroup(
            [stack.rank for stack in members],
            list(dict.fromkeys(stack.node for stack in members)),
            (frames := members[0].frames),
            next((frame for frame in frames if frame[0] not in "/<"), frames[0] if frames else None),
            has_odd and members is ordered[0],
        )
        for members in ordered
    ]


def hung(stacks: list[Stack], silence_s: int) -> Outcome:
    reason = f"no rank printed, wrote or did anything for {silence_s} s (--hang-timeout)"
    groups = grouped(stacks)
    tail = "\n".join(map(str, groups[:4]))
    if not groups or not groups[0].is_odd:
        places = "; ".join(f"{group.who} stood {group.where}" for group in groups[:3])
        return Outcome("failed", reason=f"{reason}. {places}".rstrip(". "), tail=tail, cause="script")
    odd = groups[0]
    reason += f". The odd one is {odd.who}, {odd.where}"
    return Outcome("failed", 1, reason, odd.nodes[0], odd.ranks[0], tail, cause="script")


def _few(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:8])) + (f" and {len(items) - 8} more" if len(items) > 8 else "")
