"""Stands where mpirun would use ssh: asks the named node's runner to start Open MPI's daemon."""

import sys

from . import files
from .plan import plan_from_record
from .wire import dial


def main() -> None:
    plan_path, host, *command = sys.argv[1:]
    plan = plan_from_record(files.read_json(plan_path))
    peer = next(peer for peer in plan.peers if peer.alias == host)
    wire = dial(peer.address, peer.port, {"token": plan.token, "purpose": "mpi"}, 10)
    wire.send({"command": " ".join(command)})
    wire.reply()
