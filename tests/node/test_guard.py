"""What passes for a live guard, and for a busy GPU."""

import pytest

from ec2ddp.core.files.documents import write_json
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.errors import NodeError
from ec2ddp.node.agent import limits
from ec2ddp.node.machine import guard


def test_the_status_file_of_a_dead_guard_proves_nothing(tmp_path, monkeypatch):
    write_json(tmp_path / "guard.json", {"format": 1, "deadline": 1, "idle_s": None, "peers": []})
    monkeypatch.setattr(limits, "STATUS_FILE", tmp_path / "guard.json")
    monkeypatch.setattr(limits, "GUARD_WAIT_S", 0)
    with pytest.raises(NodeError, match="not running"):
        limits.set_limits(Caller(None, Root(str(tmp_path))), 1, None, [])


@pytest.mark.parametrize(
    ("use", "processes", "is_busy"),
    [("0 0", "7", False), ("0 40", "", True), ("[N/A]", "7", True), ("[N/A]", "", False)],
)
def test_under_mig_a_process_counts_as_work(tmp_path, monkeypatch, use, processes, is_busy):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\ncase $1 in *apps*) echo {processes};; *) echo '{use}';; esac\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert guard.gpu_is_busy() == is_busy
