"""Every node's part of a run: it carries out the coordinator's orders, and reports that it is alive."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from typing import Any, Callable

from ec2ddp.core.rpc.server import Request, explain, invoke
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.core.run.outcomes import Outcome, vanished
from ec2ddp.node.runner.messages import StepOrder, StepReport
from ec2ddp.node.runner.steps import RanksFailed, Steps

BEAT_S = 1


class Follower:
    def __init__(self, head: Wire, head_name: str, steps: Steps) -> None:
        self._head, self._head_name, self._steps = head, head_name, steps
        self._orders: queue.Queue[StepOrder] = queue.Queue()

    def follow(self) -> Outcome:
        steps = self._steps
        known: list[Callable[..., Any]] = [
            steps.check,
            steps.pull,
            steps.prepare,
            steps.restore,
            steps.launch,
        ]
        known += [steps.stacks, steps.halt, steps.save, steps.conclude, steps.diagnose]
        known += [steps.find_data, steps.get_data, steps.store]
        by_name = {step.__name__: step for step in known}
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()
        while (order := self._orders.get()).step:
            step = by_name[order.step.function]
            if step.__name__ == steps.halt.__name__:
                self._answer(step, order.step, order.number)
            else:  # In a thread, so that a halt can cut it short.
                threading.Thread(
                    target=self._answer, args=(step, order.step, order.number), daemon=True
                ).start()
        return order.outcome or vanished(self._head_name)

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._orders.put(self._head.receive(StepOrder))
        self._orders.put(StepOrder(0, None))

    def _beat(self) -> None:
        told: set[object] = set()
        with contextlib.suppress(OSError):
            while True:
                self._head.send(StepReport("beat", quiet_s=self._steps.quiet_s()))
                if (news := self._steps.stop_news()) and (key := news._replace(left_s=0)) not in told:
                    self._head.send(news)
                    told.add(key)
                time.sleep(BEAT_S)

    def _answer(self, step: Callable[..., Any], request: Request, order: int) -> None:
        try:
            report = StepReport("done", order, invoke(step, request))
        except RanksFailed:
            report = StepReport("ranks_failed", order)
        except Exception as error:
            text = self._steps.logbook.redact(os.fsencode(explain(error))).decode(errors="replace")
            report = StepReport("error", order, error=text)
        with contextlib.suppress(OSError):
            # A shutdown or a scheduler signals every process, so the step's result cannot be trusted.
            if why := self._steps.signals.why_terminated:
                self._head.send(StepReport("stop", why=why))
            self._head.send(report)
