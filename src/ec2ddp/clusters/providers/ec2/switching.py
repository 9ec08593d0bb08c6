"""Changing the market of healthy nodes: new ones first, then a save, and only then the end of the old."""

import contextlib
from collections.abc import Collection
from dataclasses import replace

from ec2ddp.clusters.providers.ec2 import keys, teardown
from ec2ddp.clusters.providers.ec2.aws import explained
from ec2ddp.clusters.providers.ec2.guards import tell_limits
from ec2ddp.clusters.providers.ec2.inventory import Instance, Inventory, find_instances
from ec2ddp.clusters.providers.ec2.limits import is_within_budget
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
from ec2ddp.model.cluster import BASTION, Cluster
from ec2ddp.node.supervisor.replacement import Switch, Switched

# Going back to spot leaves this many replacements for nodes that get lost.
KEPT_REPLACEMENTS = 8
OVERLAPS_S = (1800, 900)


class Ec2Switcher(Ec2Replacer):
    @explained()
    def switch(self, order: Switch, doomed: Collection[str]) -> Switched:
        """Launch nodes of another market, and end those that they replace once their runs are saved.

        `replace` then sets the new ones up. Unless it is done, all is as it was. After an error, repeat it.
        """
        with self.lock():
            inventory, record = self._existing()
            bastions = [instance for instance in inventory.alive if instance.host.name == BASTION]
            hosts = [*bastions, *(instance for instance in inventory.alive if instance.id in order.current)]
            cluster = as_cluster(self.label, self.aws.region, record, hosts)
            kept, old = sorted_out(inventory.alive, [*doomed, *order.leaving], record.nodes)
            with contextlib.closing(self._retiring(record, bastions, old)) as retiring:
                try:
                    with explained():
                        require_replaceable(record, inventory, [*bastions, *kept])
                        self._launch_beside(order, inventory, record, kept, retiring.look())
                except Ec2ddpError as error:
                    self.console.say(f"The nodes stay as they are. {error}")
                    return self._undo(order, record, cluster, retiring.successors, "refused")
                with self.connect(cluster) as session:
                    if not stop_runs_on(session, order, doomed):
                        return self._undo(order, record, cluster, retiring.successors, "declined")
                with contextlib.suppress(TryLaterError):  # `replace` waits on for a slow store.
                    retiring.retire(is_replaced=True)
                self._bank()
        return "done"

    def _launch_beside(
        self,
        order: Switch,
        inventory: Inventory,
        record: Record,
        kept: list[Instance],
        retiring: RetiringNodes,
    ) -> None:
        is_urgent = order.market == ON_DEMAND
        obstacles = {
            "The cluster has no --fallback any more.": not record.fallback,
            "The replacements that are left are kept for lost nodes.": (
                record.replacements >= MAX_REPLACEMENTS - (0 if is_urgent else KEPT_REPLACEMENTS)
            ),
            "One does not answer.": not (is_urgent or retiring.all_answer),
            "Pushed data would go with them.": (
                retiring.with_data and not any(instance.id in order.current for instance in kept)
            ),
        }
        if obstacle := next((text for text, applies in obstacles.items() if applies), None):
            raise Ec2ddpError(obstacle)
        if not order.market or len(kept) == record.nodes:
            return
        # The old nodes' guards end them after this time, stored or not. So it is as long as can be paid for.
        types = [record.instance_type] * record.nodes
        affordable = (
            s for s in OVERLAPS_S if is_within_budget(record, inventory.instances, types, retiring.types, s)
        )
        overlap_s = max(order.overlap_s, next(affordable, 0))
        home = kept[0].subnet if kept else record.subnet
        subnets = [home, *([] if kept else self._other_subnets(record, home))]
        replace(self, markets=[order.market])._launch(inventory, record, kept, retiring, subnets, overlap_s)

    def _undo(
        self, order: Switch, record: Record, cluster: Cluster, launched: list[Instance], result: Switched
    ) -> Switched:
        """End the new nodes, also of an earlier call or a lost reply, and give the old their deadline."""
        seen = [*launched, *find_instances(self.aws, self.label)]
        added = {i.id for i in seen if i.alive and i.id not in order.current and i.host.name != BASTION}
        if not (added or order.is_repeated):
            return result
        teardown.terminate(self.aws, added)
        now = self._existing()[1]
        before = replace(now, subnet=record.subnet, placement_group=record.placement_group)
        keys.write_record(self.aws, self.key_pair_id, before, now)
        self._bank()
        with self.connect(cluster) as session:
            leaving = [node for node in session.open().cluster.running if node.id in order.leaving]
            untold = session.each_that_answers(leaving, lambda node: tell_limits(session, [node]))[1]
        return "done" if untold else result  # Such a node will power off, and so must be replaced.
