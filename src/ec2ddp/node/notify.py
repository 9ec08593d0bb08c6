"""The supervisor's log, and its posts to a webhook in the form that Slack takes."""

from __future__ import annotations

import contextlib
import html
import json
import time
from concurrent.futures import Future, wait
from typing import Mapping

from ec2ddp.core import parallel
from ec2ddp.core.run.job import WEBHOOK
from ec2ddp.core.run.queue import Ticket

POST_WAIT_S = 10
POST_TRIES = 3
# Slack takes one post a second.
POST_APART_S = 1


class Notifier:
    def __init__(self, cluster: str, secrets: Mapping[str, dict[str, str]]) -> None:
        self._cluster, self._secrets = cluster, secrets
        self._webhook: str | None = None
        self._last: Future[None] | None = None

    def say(self, message: str) -> None:
        with contextlib.suppress(OSError):  # The disk may be full.
            print(time.strftime("%F %T"), message, flush=True)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}")

    def webhook_of(self, ticket: Ticket) -> str | None:
        return self._secrets.get(ticket.group, {}).get(WEBHOOK)

    def announce(self, message: str, ticket: Ticket | None) -> None:
        """Log a message, and post it to its run's webhook, or else to the one last used."""
        self.say(message)
        self.post(message, self.webhook_of(ticket) if ticket else self._webhook)

    def post(self, message: str, webhook: str | None) -> None:
        if webhook:
            self._webhook = webhook
            self._last = parallel.background(self._post, f"{self._cluster}: {message}", webhook, self._last)

    def finish(self) -> None:
        if self._last:
            wait([self._last], POST_TRIES * POST_WAIT_S)

    def _post(self, message: str, webhook: str, earlier: Future[None] | None) -> None:
        from urllib.request import Request, urlopen

        wait([earlier] if earlier else [], POST_WAIT_S)  # In order, as far as that holds nothing up.
        # Slack reads <, > and & as markup, with which a run's text could mention a whole channel.
        body = json.dumps({"text": html.escape(message, quote=False)}).encode()
        for tries in range(POST_TRIES):
            time.sleep(tries * POST_APART_S)
            try:
                urlopen(
                    Request(webhook, body, {"Content-Type": "application/json"}), timeout=POST_WAIT_S
                ).close()
                return
            except Exception as error:  # Its text may hold the address, which is a secret.
                self.warn(f"the webhook took no post: {type(error).__name__} {getattr(error, 'code', '')}")
