"""The wrapper that takes the place of DistributedDataParallel."""

from __future__ import annotations

import contextlib
import warnings
from datetime import timedelta
from statistics import median
from typing import Any, ContextManager, Literal, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ec2ddp_sync import measuring, pacing, states
from ec2ddp_sync.compression import BYTES_PER_NUMBER
from ec2ddp_sync.exchange import Exchange
from ec2ddp_sync.fragments import Fragment, Piece, cut, trained_pieces
from ec2ddp_sync.link import Link, hops
from ec2ddp_sync.nodes import Nodes
from ec2ddp_sync.pacing import Schedule
from ec2ddp_sync.settings import Settings, with_defaults

# As torch.compiler.disable, but with no slow import. Before PyTorch 2.1 there is neither.
_not_compiled: Any = getattr(torch, "_disable_dynamo", lambda function: function)


class Averaged(nn.Module):
    """All-reduces gradients within a node at every step, and averages parameters between nodes now and then.

    Every rank must make it, call `exchange` and `average`, and load a `state_dict` at the same points.
    Parameters that need no gradient are not exchanged, and the optimizer's state stays on its node.
    """

    def __init__(
        self,
        module: nn.Module,
        method: Literal["two-step", "gossip"] | None = None,
        period: int | Literal["auto"] | None = None,
        *,
        delay: int | None = None,
        compress: Literal["none", "bf16", "int8"] | None = None,
        outer: Literal["orthogonal", "nesterov", "none"] | None = None,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        warmup: int | None = None,
        alpha: float | None = None,
        blend: Literal["mean", "published"] | None = None,
        nodes: Sequence[Sequence[int]] | None = None,
        timeout: timedelta = timedelta(minutes=30),
        **ddp_options: Any,
    ) -> None:
        """An option that is left out has its default (see `Settings`).

        A loaded state brings its own options, unless it contradicts one that is given here.
        `nodes` lists each node's ranks, if LOCAL_RANK does not tell. Other options go to a node's own DDP.
        """
        super().__init__()
        options = (method, period, delay, compress, outer, outer_lr, outer_momentum, warmup, alpha, blend)
        self._given = {name: value for name, value in zip(Settings._fields, options) if value is not None}
        try:
            self.settings = with_defaults(self._given)
        except ValueError as error:
            raise ValueError(f"Averaged(): {error}.") from None
        self.module, self._nodes = module, Nodes(nodes, timeout)
        for tensor in module.state_dict().values():
            if isinstance(tensor, Tensor):
                self._nodes.take_rank_0_s(tensor)
        self._runner = [module]  # In a list, or its parameters would be listed twice.
        if self._nodes.within is not None:
            self._runner = [DistributedDataParallel(module, process_group=self._nodes.within, **ddp_options)]
        self._pieces = trained_pieces(module)
        self._length = sum(piece.parameter.numel() for piece in self._pieces)
        self.steps = self.exchanges = 0
        self.bytes_sent = 0.0
        self._first_step = self.settings.warmup
        self._is_measured = not pacing.depends_on_link(self.settings)
        self._step_times: list[float] = []
        self._resumed_at: float | None = None
        self._must_begin_anew = False
        # Each parameter's count of writes in place, from the end of one step until the next begins.
        self._versions: list[int] | None = None
        self.register_load_state_dict_post_hook(Averaged._watch_for_edits)  # type: ignore[no-untyped-call]
        self._follow(pacing.first_schedule(self.settings, self._length))

    @property
    def period(self) -> int | None:
        """None until it has been measured."""
        return self.schedule.period if self._is_measured or self.settings.period != "auto" else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._exchanges:
            self._begin_pass()
        return self._runner[0](*args, **kwargs)

    def no_sync(self) -> ContextManager[None]:
        """As DDP's: around the passes of a gradient accumulation but the last."""
        runner = self._runner[0]
        return runner.no_sync() if isinstance(runner, DistributedDataParallel) else contextlib.nullcontext()

    def exchange(self) -> None:
        """Call it after every optimizer step, even one that a GradScaler has skipped."""
        self.steps += 1
        if not self._nodes.are_several:
            return
        if self._must_begin_anew:
            self._begin_anew(self.schedule)
        elif self.steps <= self.settings.warmup:
            self._agree()
        else:
            if self.steps == 1:  # A script may have loaded weights since it made this.
                self._forget_progress(self._pieces)
            if not self._is_measured:
                self._measure()
            self._take_turn(self.steps - self._first_step)
        self._watch_for_edits()
        self._resumed_at = None if self._is_measured else self._clock()

    def wait(self) -> None:
        """Let a transfer in flight end, without changing when it takes effect."""
        for exchange in self._exchanges:
            exchange.wait()

    def average(self) -> None:
        """Give every node the mean of all nodes' parameters and running statistics. Training can go on."""
        if not self._nodes.are_several:
            return
        if self.steps and not (self.exchanges or self._must_begin_anew):
            advice = f"Shorten the period of {self.schedule.period}."
            warnings.warn(f"The nodes exchanged nothing in {self.steps} steps. {advice}", stacklevel=2)
        self._notice_edits()
        self._average()
        self._watch_for_edits()

    def get_extra_state(self) -> dict[str, Any]:
        """Part of `state_dict`: the schedule, the outer optimizer, and the exchange that is under way."""
        self._notice_edits()
        return {
            "format": states.FORMAT,
            "settings": self.settings._asdict(),
            "place": None if self._must_begin_anew else [self._nodes.rank, self._nodes.ranks],
            "schedule": list(self.schedule),
            "is_measured": self._is_measured,
            "first_step": self._first_step,
            **{name: getattr(self, name) for name in ("steps", "exchanges", "bytes_sent")},
            # torch.distributed.checkpoint takes a tuple whole, and so loads any number of fragments.
            "fragments": tuple(exchange.state_dict() for exchange in self._exchanges),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Exact if each rank loads its own. Otherwise, as from rank 0's alone, the next step averages."""
        state = states.upgraded(state, self._given)
        self.wait()
        self.steps, self.exchanges, self.bytes_sent = state["steps"], state["exchanges"], state["bytes_sent"]
        is_same_run = self._given.items() <= state["settings"].items()
        if is_same_run:
            self.settings, self._is_measured = Settings(**state["settings"]), state["is_measured"]
            self._first_step = state["first_step"]
            self._follow(Schedule(*state["schedule"]))
        is_own = is_same_run and state["place"] == [self._nodes.rank, self._nodes.ranks]
        # It waits for the next step, as the weights have yet to be loaded.
        self._must_begin_anew = self._nodes.highest(not is_own) != [0]
        if not self._must_begin_anew:
            for exchange, own in zip(self._exchanges, state["fragments"]):
                exchange.load_state_dict(own)
        self._versions = self._resumed_at = None

    def _follow(self, schedule: Schedule) -> None:
        self.schedule, self._fragments = schedule, cut(self._pieces, schedule.fragments)
        self._exchanges: list[Exchange] = []
        if self._nodes.is_leader:
            is_gossip = self.settings.method == "gossip"
            self._link = Link(self._nodes.leaders, self._nodes.between, is_gossip, self.settings.compress)
            self._exchanges = [Exchange(fragment, self._link, self.settings) for fragment in self._fragments]

    def _begin_anew(self, schedule: Schedule) -> None:
        self._average()
        self._follow(schedule)
        self._first_step, self._must_begin_anew = max(self.steps, self.settings.warmup), False
        self._count_bytes(self._length, "two-step", "none")

    def _take_turn(self, step: int) -> None:
        delay = self.schedule.delay
        if step and delay:
            self._blend(self.schedule.sent_after(step - delay), self.settings.alpha)
        number = self.schedule.sent_after(step)
        if step and number is not None and number < len(self._fragments):
            self._send(number, self._exchanges[number].step() if self._exchanges else None)
            if not delay:
                self._blend(number, self.settings.alpha)
            elif self.settings.outer != "none":
                self._tell_node(self._fragments[number])

    def _agree(self) -> None:
        rounds = hops(len(self._nodes.leaders)) if self.settings.method == "gossip" else 1
        for number, fragment in list(enumerate(self._fragments)) * rounds:
            self._send(number, fragment.read() if self._exchanges else None)
            self._blend(number, 1.0)
        self._forget_progress(self._pieces)

    def _send(self, number: int, values: Tensor | None) -> None:
        if values is not None:
            self._exchanges[number].send(values)
        self.exchanges += 1
        self._count_bytes(self._fragments[number].length, self.settings.method, self.settings.compress)

    def _blend(self, number: int | None, alpha: float) -> None:
        if number is not None and number < len(self._fragments):
            if self._exchanges:
                self._exchanges[number].blend(alpha)
            self._tell_node(self._fragments[number])

    def _tell_node(self, fragment: Fragment) -> None:
        if self._nodes.within is not None:
            fragment.write(self._nodes.from_leader(fragment.read()))

    def _count_bytes(self, numbers: int, method: str, compress: str) -> None:
        partners = 2 if method == "gossip" else len(self._nodes.leaders)
        self.bytes_sent += 2 * (partners - 1) / partners * BYTES_PER_NUMBER[compress] * numbers

    def _average(self) -> None:
        self.wait()
        statistics = [Piece(buffer, False) for buffer in self.module.buffers() if buffer.is_floating_point()]
        for number, fragment in enumerate([*self._fragments, *cut(statistics, 1)]):
            before = fragment.read()
            mean = before.to("cpu", copy=True)
            if self._nodes.is_leader:
                dist.all_reduce(mean, group=self._nodes.between)
            fragment.write(self._nodes.from_leader(mean.div_(len(self._nodes.leaders)).to(before.device)))
            if number < len(self._exchanges):
                self._exchanges[number].agree_from(before)

    def _measure(self) -> None:
        if self._resumed_at is not None:
            self._step_times.append(self._clock() - self._resumed_at)
        if self.steps - self._first_step < pacing.MEASURED_STEPS or not self._step_times:
            return
        self.wait()
        first = self._fragments[0]
        found = measuring.measure(first, self._link, self.settings) if self._exchanges else (0, 0, 0)
        self._count_bytes(measuring.TRIES * first.length, self.settings.method, self.settings.compress)
        step, latency, transfer, overhead = self._nodes.highest(median(self._step_times), *found)
        costs = pacing.Costs(step, latency, transfer * self._length, overhead * self._length)
        self._is_measured, schedule = True, pacing.fitted(self.settings, self._length, costs)
        if schedule != self.schedule:
            self._begin_anew(schedule)

    def _clock(self) -> float:
        return measuring.clock(self._pieces[0].parameter.device)

    def _watch_for_edits(self, *_: object) -> None:
        self._versions = [piece.parameter._version for piece in self._pieces] if self._exchanges else None

    @_not_compiled  # type: ignore[untyped-decorator]
    def _begin_pass(self) -> None:
        self._notice_edits()
        if self.module.training and torch.is_grad_enabled():  # All changes until `exchange` are this step's.
            self._versions = None

    def _notice_edits(self) -> None:
        """Weights that were loaded between two steps are no progress, which an outer step would multiply."""
        pairs = zip(self._pieces, self._versions or ())
        if edited := [piece for piece, version in pairs if piece.parameter._version != version]:
            self._forget_progress(edited)
            self._watch_for_edits()

    def _forget_progress(self, pieces: Sequence[Piece]) -> None:
        for exchange in self._exchanges:
            exchange.forget_progress({id(piece.parameter) for piece in pieces})
