"""Tells at once when a run's work is not protected, and which flag helps."""

from __future__ import annotations

import contextlib
import time

from ec2ddp.core.files.listing import total_size
from ec2ddp.core.store.protocol import blobs_key
from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.machine.guard import NOTICE_S
from ec2ddp.node.runs import records
from ec2ddp.node.saves.ledger import Ledger
from ec2ddp.node.saves.manifests import Save, blobs_of

# A job on spot nodes that has saved nothing in this time is told so.
UNSAVED_S = 900
# The store keeps two checkpoints while a third arrives.
COPIES = 3


class Risks:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._plan, self._began = ledger, ledger.plan, time.monotonic()
        self._is_weighed, self._took_s = False, -1

    def check(self, last: Save, can_save: bool, took_s: float) -> None:
        plan, is_spot = self._plan, self._plan.cluster.get("spot")
        waited_s, every_s = time.monotonic() - self._began, plan.job.save_every_s
        if not can_save and every_s and waited_s > max(2 * every_s, 60):
            self._ledger.warn_of_risk(
                "asking", "--save-every has no effect, because the job never calls ec2ddp_job.should_save()"
            )
        if is_spot and not (last.count or can_save) and waited_s > UNSAVED_S:
            self._ledger.warn_of_risk(
                "no checkpoint",
                f"the job has written no checkpoint in {UNSAVED_S // 60} minutes, and a lost spot node would "
                "start it over. Have it save when ec2ddp_job.should_save() is true",
            )
        if last.count and not self._is_weighed:
            self._is_weighed = True
            with contextlib.suppress(Ec2ddpError, OSError):  # The commit says why the store is out of reach.
                self._weigh(last)
        if last.count and round(took_s) != self._took_s:
            self._took_s = round(took_s)
            records.update_state(self._ledger.paths, save_seconds=self._took_s)
            if is_spot and took_s > NOTICE_S:
                held = (
                    "A notice hands it to the nodes that stay, but if all go at once"
                    if plan.peers[1:]
                    else "So at a notice"
                )
                self._ledger.warn_of_risk(
                    "slow",
                    f"a save takes {took_s:.0f} s to store, and a spot notice gives {NOTICE_S}. {held} "
                    "the steps since the last one are lost. `up --store` is faster, and --save-every bounds "
                    "the loss",
                )

    def _weigh(self, last: Save) -> None:
        if not self._plan.keeps_saves_in_store:
            return
        size, store = sum(blobs_of(last.checkpoint).values()), self._ledger.links.cluster_store()
        room = store.room() + total_size(store.listing(blobs_key(last.run)))
        if 2 * size > room:
            lost = "no save can be stored" if size > room else "no later save can be stored beside the first"
            self._ledger.warn_of_risk(
                "room",
                f"its checkpoint has {size / 1e6:,.0f} MB and the store room for {room / 1e6:,.0f}, "
                f"so {lost}, and a lost node takes the work with it. Make the cluster with --store, "
                f"or with --bastion-disk {COPIES * size // 10**9 + 10}",
            )
