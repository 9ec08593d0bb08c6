"""Finding capacity: every type in every region, the cheapest first, and again for as long as `--wait` says.

A try that fails removes itself before the next begins, and the origin file always names the region of the
try that is under way. So after a kill at most one region holds anything, and `down` knows which.
"""

import functools
import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ec2ddp.clusters.providers.ec2 import catalog, meter, network, preview, proposal, teardown
from ec2ddp.clusters.providers.ec2.aws import Aws, explained
from ec2ddp.clusters.providers.ec2.change import Ec2Change
from ec2ddp.clusters.providers.ec2.instances import OverQuotaError
from ec2ddp.clusters.providers.ec2.inventory import Inventory, take_inventory
from ec2ddp.clusters.providers.ec2.limits import awaiting_nodes, describe_wait
from ec2ddp.clusters.providers.ec2.market import Option, RegionQuery
from ec2ddp.clusters.providers.ec2.proposal import Proposal
from ec2ddp.clusters.providers.ec2.record import Label
from ec2ddp.clusters.providers.protocol import Change, OnDoor
from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.errors import Ec2ddpError, NoCapacityError
from ec2ddp.model.cluster import Cluster
from ec2ddp.model.cost import Choice
from ec2ddp.model.units import format_duration, format_time, format_usd, parse_duration
from ec2ddp.settings.cluster import MAX_TAGS, ClusterSpec, DetachedSpec

FIRST_PAUSE_S, MAX_PAUSE_S = 5, 120
# How long after a Capacity Block's start its nodes are still waited for.
BLOCK_LATE_S = 3600
_NOTHING = Inventory([], [], [])


class _Candidate(NamedTuple):
    aws: Aws
    proposal: Proposal
    option: Option

    @property
    def choice(self) -> Choice:
        return Choice(self.aws.region, self.option.instance_type.name, meter.full_rate(self.option.record))

    @property
    def title(self) -> str:
        return f"{self.option.instance_type.name} in {self.aws.region}"

    @property
    def ceiling_usd(self) -> float | None:
        return meter.full_rate(self.option.record, worst_case=True)


class _Survey(NamedTuple):
    # In the order in which they are tried.
    candidates: list[_Candidate]
    dropped: list[Choice]
    # What the first region holds.
    inventory: Inventory


@dataclass(frozen=True)
class _NoRepeatsConsole(Console):
    """A console that leaves out warnings that it has given, and what earlier rounds have said."""

    inner: Console = field(default_factory=Console)
    said: set[str] = field(default_factory=set)
    stale: set[str] = field(default_factory=set)

    def say(self, message: str) -> None:
        self.said.add(message)
        if message not in self.stale:
            self.inner.say(message)

    def warn(self, message: str) -> None:
        if message not in self.stale:
            self.stale.add(message)
            self.inner.warn(message)


def locate(places: Sequence[Aws], label: Label) -> Aws:
    """Return the region that holds something of the cluster, or else the first that answers."""
    answers = parallel.attempt_each(explained()(lambda aws: take_inventory(aws, label)), places)
    found = [(aws, one) for aws, one in zip(places, answers, strict=True) if isinstance(one, Inventory)]
    found.sort(key=lambda pair: (not pair[1].alive, not (pair[1].key_pairs or pair[1].groups)))
    return found[0][0] if found else places[0]


class Search:
    """One search for capacity. The first of `places` is where the cluster is, if it is anywhere."""

    def __init__(self, places: Sequence[Aws], label: Label, spec: ClusterSpec, console: Console) -> None:
        self._places, self._label, self._spec = places, label, spec
        self._console = _NoRepeatsConsole(inner=console)
        self._can_hand_over = isinstance(spec, DetachedSpec) and not places[1:] and len(spec.tags) < MAX_TAGS
        self._has_tried = False
        self._types = catalog.types_with(places, spec.gpus) if spec.gpus else []

    def change(self, inventory: Inventory, admit: Callable[[], Cluster | None]) -> Change:
        survey = self._survey(inventory)
        aws, p = self._tries(survey.candidates)[0]
        choices = [*(candidate.choice for candidate in survey.candidates), *survey.dropped]
        is_tabled = bool(self._types or self._places[1:]) and not inventory.alive
        kind = p.options[0].instance_type.name
        choosing = [f"{c.dropped}, so the nodes are {kind}." for c in survey.dropped]
        summary = preview.summary(aws, self._label, p, [] if is_tabled else choosing, not is_tabled)
        if is_tabled:
            summary += ["Tried in this order:", *preview.table(choices)]
        if is_tabled and survey.candidates[1:]:
            dearest = max(survey.candidates, key=lambda one: one.ceiling_usd or math.inf)
            summary.append(
                f"Dearest: unknown, because {dearest.title} has no full price. --price gives one"
                if dearest.ceiling_usd is None
                else f"Dearest: {format_usd(dearest.ceiling_usd)}/h at most, for {dearest.title}"
            )
        if waiting := self._waiting_on_bastion(survey):
            summary += describe_wait(waiting.options[0].record)
        elif self._spec.wait and p.changes_hosts:
            limit = f" here, since a bastion waits only with one region and under {MAX_TAGS} tags"
            where = limit if isinstance(self._spec, DetachedSpec) else ""
            summary.append(
                f"Waits up to {self._spec.wait} for capacity{where}. The limits count from the launch"
            )
        return Change(
            summary,
            functools.partial(self._apply, survey, admit),
            had_record=bool(inventory.key_pairs),
            had_hosts=bool(inventory.alive),
            question="Go ahead?" if p.changes_anything else None,
            removed=[instance.host for instance in p.to_remove],
            requests=functools.partial(preview.requests, self._label, p),
            choices=choices,
        )

    def _survey(self, inventory: Inventory) -> _Survey:
        places = self._places[:1] if inventory.is_established else self._places
        cidr = functools.cache(lambda: parallel.background(network.caller_cidr, self._label.name))
        asked = {
            aws: RegionQuery(self._label.name, self._types, lambda: cidr().result(), {}) for aws in places
        }

        @explained()
        def look(aws: Aws) -> Proposal:
            there = inventory if aws is places[0] else _NOTHING
            return proposal.propose(aws, self._spec, there, asked[aws], self._console)

        answers = dict(zip(places, parallel.attempt_each(look, places), strict=True))
        candidates = [
            _Candidate(a, p, o) for a, p in answers.items() if isinstance(p, Proposal) for o in p.options
        ]
        dropped = []
        for aws, answer in answers.items():
            reasons = asked[aws].dropped
            if isinstance(answer, Ec2ddpError):
                names = self._types or self._spec.instance_type or [*reasons] or ["any"]
                reasons = dict.fromkeys(names, str(answer).partition("\n")[0]) | reasons
            dropped += [Choice(aws.region, name, None, why) for name, why in reasons.items()]
        if not candidates and isinstance(first := answers[places[0]], Ec2ddpError):
            if len(set(map(str, answers.values()))) == 1:
                raise first
            remedy = "Nothing was created. Give one --region to see its remedy."
            raise Ec2ddpError(
                "\n".join(["No region can take this cluster:", *preview.table(dropped), remedy])
            )
        return _Survey(sorted(candidates, key=self._order), dropped, inventory)

    def _order(self, candidate: _Candidate) -> tuple[bool, int, float]:
        # A command that was killed may have launched where it left its record, so that comes first.
        is_unfinished = bool(candidate.proposal.inventory.key_pairs)
        named, choice = self._spec.instance_type, candidate.choice
        preference = named.index(choice.instance_type) if choice.instance_type in named else 0
        return not is_unfinished, preference, choice.hourly_usd or math.inf

    @staticmethod
    def _tries(candidates: Sequence[_Candidate]) -> list[tuple[Aws, Proposal]]:
        """Join neighbouring candidates of one region into one try, to share a key pair and groups."""
        runs = [list(run) for _, run in itertools.groupby(candidates, lambda one: one.aws)]
        return [(run[0].aws, replace(run[0].proposal, options=[one.option for one in run])) for run in runs]

    def _apply(self, survey: _Survey, admit: Callable[[], Cluster | None], on_door: OnDoor) -> Cluster:
        confirmed, began, pause_s = survey.candidates, time.monotonic(), FIRST_PAUSE_S
        wait_s = parse_duration(self._spec.wait, "wait") if self._spec.wait else 0
        for number in itertools.count(1):
            try:
                survey = survey if number == 1 else self._survey_again(confirmed)
                return self._round(survey, admit, on_door)
            except NoCapacityError as error:
                if waiting := self._waiting_on_bastion(survey):
                    self._console.say(f"{str(error).splitlines()[0].rstrip(':.')}. The bastion will wait")
                    return Ec2Change(self._places[0], self._label, waiting, (), self._console).apply(
                        on_door, admit
                    )
                if (left_s := began + wait_s - time.monotonic()) <= 0:
                    raise NoCapacityError(f"{error}\n{self._remedy(survey)}") from None
                problem = str(error).splitlines()[0].rstrip(":.")
            pause = min(left_s, pause_s * random.uniform(0.8, 1.2))
            self._console.stale.update(self._console.said)
            self._console.inner.say(
                f"Try {number}: {problem}. Trying again in {format_duration(pause)}, "
                f"with {format_duration(left_s)} left"
            )
            time.sleep(pause)
            pause_s = min(MAX_PAUSE_S, 2 * pause_s)
        raise AssertionError

    def _waiting_on_bastion(self, survey: _Survey) -> Proposal | None:
        """Return the proposal for a bastion alone, if that is to wait for nodes which cannot be had now."""
        (_, p), spec = self._tries(survey.candidates)[0], self._spec
        starts = catalog.block_start(p.reservation)
        if not (self._can_hand_over and (spec.wait or starts)) or survey.inventory.alive:
            return None
        until = time.time() + parse_duration(spec.wait, "wait") if spec.wait else (starts or 0) + BLOCK_LATE_S
        # A try that has failed leaves nothing, unless the cluster has had hosts before.
        p = (
            p
            if p.inventory.is_established
            else replace(p, inventory=_NOTHING if self._has_tried else p.inventory)
        )
        option = replace(p.options[0], record=awaiting_nodes(p.options[0].record, int(until)))
        return replace(p, options=[option], missing_ranks=[])

    def _survey_again(self, confirmed: Sequence[_Candidate]) -> _Survey:
        """Survey the regions again, leaving out what is dearer than the user has agreed to."""
        try:
            with explained():
                survey = self._survey(take_inventory(self._places[0], self._label))
        except Ec2ddpError as error:  # Over hours, a laptop's network comes and goes.
            raise NoCapacityError(str(error)) from None
        most = max(one.ceiling_usd or 0 for one in confirmed)
        unpriced = {one.title for one in confirmed if one.ceiling_usd is None}
        agreed = [c for c in survey.candidates if (c.ceiling_usd or math.inf) <= most or c.title in unpriced]
        if not agreed and all(one.ceiling_usd is None for one in survey.candidates):
            raise NoCapacityError("No price can be looked up just now, so none can be held to your answer.")
        if not agreed:
            raise NoCapacityError(f"Prices have risen above the {format_usd(most)}/h that you agreed to.")
        return survey._replace(candidates=agreed)

    def _round(self, survey: _Survey, admit: Callable[[], Cluster | None], on_door: OnDoor) -> Cluster:
        home, left, tries = self._places[0], survey.inventory, self._tries(survey.candidates)
        if tries[0][0] is not home and (left.key_pairs or left.groups):
            with explained():
                teardown.remove(home, self._label, self._console)
        if starts := catalog.block_start(tries[0][1].reservation):
            raise NoCapacityError(f"The Capacity Block starts at {format_time(starts)}.")
        refusals: list[Ec2ddpError] = []
        markets, self._has_tried = tries[0][1].options[0].record.markets, True
        # Spot in any region comes before on-demand in the first.
        passes = [(market,) for market in markets] if tries[1:] else [markets]
        for allowed, (aws, p) in itertools.product(passes, tries):
            if not p.inventory.is_established:
                p = replace(p, inventory=_NOTHING) if refusals else p
                p = replace(p, options=proposal.within_limits(p.options, self._spec, p.inventory, {}))
            try:
                return Ec2Change(aws, self._label, p, allowed, self._console).apply(on_door, admit)
            except (NoCapacityError, OverQuotaError) as error:
                refusals.append(error)
        lines = dict.fromkeys(line for error in refusals for line in str(error).splitlines())
        can_pass = any(isinstance(error, NoCapacityError) for error in refusals)
        raise (NoCapacityError if can_pass else OverQuotaError)("\n".join(lines))

    def _remedy(self, survey: _Survey) -> str:
        later = (
            f"Gave up after {self._spec.wait}. Try later" if self._spec.wait else "Try later or add --wait 6h"
        )
        elsewhere = ", or list more types with --gpus or --instance-type, or more regions with --region"
        return f"{later}{'' if survey.inventory.alive else elsewhere}."
