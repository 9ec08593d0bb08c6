"""The supervisor's forecast of its queue, and its warning of runs that cannot end in time."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Mapping

from ec2ddp.core.run import forecast
from ec2ddp.core.run.forecast import Bounds, Due
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.queue import Ticket
from ec2ddp.node.notify import Notifier
from ec2ddp.node.supervisor.tickets import Tickets

# The forecast is made anew after a second, or after this long for each run of a long queue.
EACH_RUN_S = 0.01


class Schedule:
    def __init__(self, tickets: Tickets, notifier: Notifier) -> None:
        self._tickets, self._notifier = tickets, notifier
        self._next_at = 0.0
        # The runs that have been called late, each with the deadline then and whether its pace was known.
        self._told: dict[str, tuple[float | None, bool]] = {}
        self.dues: list[Due] = []
        # Those that have their nodes, as they stand.
        self.taken: list[RunInfo] = []

    def update(self, taken: list[Ticket], going: Mapping[str, RunInfo], bounds: Bounds) -> None:
        taken = [
            replace(one, about=going[one.id]) if one.is_begun and one.id in going else one for one in taken
        ]
        self.taken = [ticket.about for ticket in taken]
        if time.monotonic() < self._next_at and self.dues:
            return
        queue, now = [*taken, *self._tickets.each("waiting")], time.time()
        dues = forecast.dues(queue, bounds, now)
        self.dues, self._next_at = list(dues.values()), time.monotonic() + max(1, EACH_RUN_S * len(queue))
        late = [
            (ticket, why)
            for ticket in queue
            if self._told.get(ticket.id) != (bounds.deadline, dues[ticket.id].is_known)
            and (why := forecast.with_forecast(ticket.about, dues[ticket.id], bounds, now).late)
        ]
        self._told.update((ticket.id, (bounds.deadline, dues[ticket.id].is_known)) for ticket, _ in late)
        # One post for each webhook, however long its sweep.
        for webhook in dict.fromkeys(self._notifier.webhook_of(ticket) for ticket, _ in late):
            (first, why), *others = (one for one in late if self._notifier.webhook_of(one[0]) == webhook)
            more = f" Nor can {len(others)} more." if others else ""
            self._notifier.announce(f"Run {first.id} cannot end in time: {why}.{more}", first)
