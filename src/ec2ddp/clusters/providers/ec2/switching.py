"""Changing the market of healthy nodes: new ones first, then a save, and only then the end of the old."""

import contextlib
from collections.abc import Collection
from dataclasses import replace

from ec2ddp.clusters.providers.ec2 import keys, teardown
from ec2ddp.clusters.providers.ec2.aws import explained
from ec2ddp.clusters.providers.ec2.guards import tell_limits
from ec2ddp.clusters.providers.ec2.inventory import Instance, Inventory, find_instances
from ec2ddp.clusters.providers.ec2.listing import as_cluster
from ec2ddp.clusters.providers.ec2.record import Record
from ec2ddp.clusters.providers.ec2.replacing import (
    MAX_REPLACEMENTS,
    Ec2Replacer,
    require_replaceable,
    sorted_out,
)
from ec2ddp.clusters.providers.ec2.retire import RetiringNodes, stop_runs_on
from ec2ddp.core.run.markets import ON_DEMAND
from ec2ddp.errors import Ec2ddpError, TryLaterError
from ec2ddp.model.cluster import BASTION
from ec2ddp.node.supervisor.replacement import Switch, Switched

# Going back to spot leaves this many replacements for nodes that get lost.
KEPT_REPLACEMENTS = 8


class Ec2Switcher(Ec2Replacer):
    @explained()
    def switch(self, order: Switch, doomed: Collection[str]) -> Switched:
        """Launch nodes of another market, and end those that they replace once their runs are saved.

        `replace` then sets the new ones up. Unless it is done, all is as it was. After an error, repeat it.
        """
        with self.lock():
            inventory, record = self._existing()
            bastions = [instance for instance in inventory.alive if instance.host.name == BASTION]
            own = [instance for instance in inventory.alive if instance.id in order.current]
            kept, old = sorted_out(inventory.alive, [*doomed, *order.leaving], record.nodes)
            with contextlib.closing(self._retiring(record, bastions, old)) as retiring:
                try:
                    with explained():
                        self._launch_beside(order, inventory, record, [*bastions, *kept], retiring)
                    cluster = as_cluster(self.label, self.aws.region, record, [*bastions, *own])
                    with self.connect(cluster) as session:
                        is_saved = stop_runs_on(session, order, doomed)
                except Ec2ddpError as error:
                    self.console.say(f"The nodes stay as they are. {error}")
                    is_saved = False
                if not is_saved:
                    # Those of an earlier call too, and of a launch whose reply was lost.
                    seen = [*retiring.successors, *find_instances(self.aws, self.label)]
                    added = [
                        i.id for i in seen if i.alive and i.id not in order.current and i.host.name != BASTION
                    ]
                    if added or order.is_repeated:
                        self._undo_switch(
                            order, record, [*bastions, *(i for i in own if i.id not in doomed)], added
                        )
                    return "declined" if added or not order.market else "refused"
                with contextlib.suppress(TryLaterError):  # `replace` waits on for a slow store.
                    retiring.retire(is_replaced=True)
                self._bank()
        return "done"

    def _launch_beside(
        self,
        order: Switch,
        inventory: Inventory,
        record: Record,
        staying: list[Instance],
        retiring: RetiringNodes,
    ) -> None:
        kept = [instance for instance in staying if instance.host.name != BASTION]
        require_replaceable(record, inventory, staying)
        if not record.fallback:
            raise Ec2ddpError("The cluster has no --fallback any more.")
        if record.replacements >= MAX_REPLACEMENTS - (0 if order.market == ON_DEMAND else KEPT_REPLACEMENTS):
            raise Ec2ddpError("The replacements that are left are kept for nodes that get lost.")
        if retiring.look().with_data and not any(instance.id in order.current for instance in kept):
            raise Ec2ddpError("Pushed data would go with them.")
        if order.market and len(kept) < record.nodes:
            home = kept[0].subnet if kept else record.subnet
            subnets = [home, *([] if kept else self._other_subnets(record, home))]
            replace(self, markets=[order.market])._launch(
                inventory, record, kept, retiring, subnets, order.overlap_s
            )

    def _undo_switch(self, order: Switch, record: Record, hosts: list[Instance], added: list[str]) -> None:
        teardown.terminate(self.aws, added)
        with self.connect(as_cluster(self.label, self.aws.region, record, hosts)) as session:
            tell_limits(session.open(), [one.host for one in hosts if one.id in order.leaving])
        now = self._existing()[1]
        before = replace(now, subnet=record.subnet, placement_group=record.placement_group)
        keys.write_record(self.aws, self.key_pair_id, before, now)
        self._bank()
