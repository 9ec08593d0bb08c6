"""What cannot be had in the lab: adapters that count bytes, a silent VPN, and a Docker under systemd."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ec2ddp.clusters.all_reduce import AllReduceResult, judge_efa
from ec2ddp.clusters.providers.ec2 import logins
from ec2ddp.console import Console
from ec2ddp.core.paths import Root
from ec2ddp.errors import HostError, SilentError
from ec2ddp.model.cluster import Cluster, Host
from ec2ddp.node.machine import efa, scratch

CLUSTER = Cluster("c", "ec2", (Host("node0", "", ""), Host("node1", "", "")), efas=2, gbit_per_s=400)


@pytest.mark.parametrize(
    ("network", "gbit", "second", "expected"),
    [
        ("efa", 300, 9, {"efa": "ok", "efa bandwidth": "ok"}),
        ("efa", 150, 0, {"efa": "warning", "efa bandwidth": "warning"}),
        ("sockets", 20, 0, {"efa": "failed"}),
        (None, 300, 9, {"efa": "failed"}),
    ],
)
def test_doctor_judges_efa_by_nccl_s_choice_the_counters_and_the_line_rate(network, gbit, second, expected):
    before, after = ({"node0": {"a": one, "b": two}} for one, two in [(0, 0), (9, second)])
    checks = judge_efa(CLUSTER, AllReduceResult("nccl", 16, gbit, network), before, after)
    assert {check.name: check.status for check in checks} == {"efa devices": "ok", **expected}


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("NET/OFI Selected Provider is efa\nUsing network AWS Libfabric\n", "efa"),
        ("NET/OFI Selected provider is efa\nUsing network Socket\n", "sockets"),
        ("NET/Plugin: Could not find: libnccl-net.so\nUsing network Socket\n", "sockets"),
        ("NET/OFI Selected provider is efa\nUsing network Lib", None),
    ],
)
def test_nccl_s_choice_is_read_from_its_log(tmp_path, log, expected):
    (tmp_path / "log").write_text(log)
    assert efa.chosen_network(tmp_path / "log") == expected


def test_a_private_door_that_stays_silent_is_given_up_early(monkeypatch):
    session, pauses = Mock(), []
    session.cluster.present = []
    session.open.side_effect = SilentError("bastion", "Check that your VPN leads there.")
    monkeypatch.setattr(logins, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append))
    with pytest.raises(HostError, match="VPN"):
        logins.wait_for_ssh(session, None, Console())
    assert sum(pauses) < logins.SSH_WAIT_S / 5


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(scratch, "MOUNT", str(tmp_path / "nvme"))
    (tmp_path / "scratch").symlink_to(tmp_path / "nvme/ec2ddp")
    return Root(str(tmp_path))


def test_disks_that_never_come_are_replaced_by_the_durable_one(tmp_path, root, monkeypatch):
    monkeypatch.setattr(scratch, "MOUNT_WAIT_S", 0)
    (tmp_path / ".cache/pip").mkdir(parents=True)
    (tmp_path / ".cache/torch").symlink_to(tmp_path / "nvme/ec2ddp/cache/torch")
    notes = []
    assert scratch.ready(root, notes.append) and "slower disk" in notes[-1]
    assert (tmp_path / ".cache/torch").resolve() == tmp_path / "scratch.durable/cache/torch"
    assert not (tmp_path / ".cache/pip").is_symlink()


@pytest.mark.parametrize(("images", "moved"), [("", True), ("0123abcd", False)])
def test_only_an_empty_docker_is_moved_and_it_is_started_even_if_that_fails(
    tmp_path, root, monkeypatch, images, moved
):
    log = f'echo "${{0##*/}} $*" >>{tmp_path}/calls'
    programs = {
        "docker": f"printf '{images}'",
        "sudo": 'shift; "$@"',
        "systemctl": log,
        "mkdir": "",
        "mount": f"{log}; exit 1",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "calls").touch()
    notes = []
    scratch.take_in_docker(root, notes.append)
    assert (tmp_path / "calls").read_text().splitlines() == moved * [
        "systemctl stop docker.socket docker containerd",
        f"mount --bind {tmp_path}/nvme/ec2ddp/docker /var/lib/docker",
        "systemctl start docker",
    ]
    assert len(notes) == moved


def test_only_adapters_of_the_efa_driver_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(efa, "DEVICES", str(tmp_path))
    for device, driver in [("rdmap0", "efa"), ("ibp1", "mlx5_core")]:
        (counters := tmp_path / device / "ports/1/hw_counters").mkdir(parents=True)
        (counters / "tx_bytes").write_text("2\n"), (counters / "rdma_write_bytes").write_text("3\n")
        (
            (tmp_path / device / "device").mkdir(),
            (tmp_path / device / "device/driver").symlink_to(f"../{driver}"),
        )
    assert efa.moved_bytes() == {"rdmap0": 5}
