"""Stands where mpirun would use ssh: asks the named node's runner to start Open MPI's daemon."""

import sys

from ec2ddp.core.rpc.wire import Hello, dial
from ec2ddp.core.run.plan import PLAN


def main() -> None:
    plan_path, host, *command = sys.argv[1:]
    plan = PLAN.read(plan_path)
    assert plan
    peer = next(peer for peer in plan.peers if peer.alias == host)
    wire = dial(peer.address, peer.port, Hello(plan.token, "mpi"), 10)
    wire.send(" ".join(command))
    wire.reply(object)
