import socket

import pytest

from ec2ddp import RunInfo
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.core.run.job import ResolvedJob
from ec2ddp.core.run.plan import Attempt, Peer
from ec2ddp.node.planning.planner import NodeFacts, build_plan


@pytest.fixture
def paths(tmp_path):
    paths = Root(str(tmp_path)).run("r")
    (tmp_path / "runs/r/work").mkdir(parents=True)
    return paths


@pytest.fixture
def facts(paths):
    return NodeFacts("python", None, None, paths.root.path, [], None, None, 0, [])


@pytest.fixture
def plan_of(facts):
    def plan_of(nodes=2, **job):
        peers = [Peer(f"node{rank}", "127.0.0.1", 0, "") for rank in range(nodes)]
        run, resolved = RunInfo("r", "r", "c", "queued", nodes, 1, 0), ResolvedJob(("t.py",), "direct", **job)
        return build_plan(
            Attempt(run, resolved, peers, "", 1, None, False, False, None, {}, 0, [], None), 0, facts
        )

    return plan_of


@pytest.fixture
def wires():
    """Makes the two ends of a connection. A wait on the first ends after 20 s."""
    made = []

    def wires():
        made.extend(socket.socketpair())
        made[-2].settimeout(20)
        return Wire(made[-2]), Wire(made[-1])

    yield wires
    for end in made:
        end.close()
