"""scripts/smoke-aws spends real money, so it must work the first time that somebody tries it."""

import os
import pty
from pathlib import Path

import pytest

from tests.lab.ec2.clusters import EMPTY, launches
from tests.lab.ec2.policy import ADMIN

pytestmark = pytest.mark.soak

SCRIPT = Path(__file__).parents[3] / "scripts" / "smoke-aws"


def smoke(lab, *args):
    """Its status and output, with a yes to each question. It must leave nothing on EC2."""
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\ny\n")
    env = {**ADMIN, "EC2DDP": lab.command, "TMPDIR": lab.home}
    script = lab.popen([SCRIPT, *args], env=env, stdin=terminal)
    output = "".join(script.communicate(timeout=400))
    os.close(keyboard)
    os.close(terminal)
    assert {kind: found for kind, found in lab.inventory().items() if kind in EMPTY} == EMPTY, output
    return script.returncode, output


def test_nodes_without_gpus_fail_it(lab):
    code, output = smoke(lab)
    assert code == 1 and "The all-reduce did not run on the GPUs." in output, output


def test_overnight_replaces_the_node_and_fetches_from_the_bucket(lab):
    code, output = smoke(lab, "overnight")
    assert code == 0 and "The smoke test has passed." in output, output
    assert any(call.role for call in launches(lab))
