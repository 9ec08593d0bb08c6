"""Which GPUs local nodes get, and when NCCL is told that they are different hosts."""

import pytest

from tests.local.conftest import laptop, two_nodes, with_gpus  # noqa: F401

SHOW = ("train", "--command", 'echo "GPUs <$CUDA_VISIBLE_DEVICES> host <${NCCL_HOSTID:-}>"')


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ([], {"CUDA_VISIBLE_DEVICES": "2"}, "GPUs <2> host <node1>"),
        (["--env", "CUDA_VISIBLE_DEVICES=2"], {}, "GPUs <2> host <node1>"),
        ([], {"CUDA_VISIBLE_DEVICES": "2,3"}, "GPUs <3> host <>"),
        ([], {"CUDA_VISIBLE_DEVICES": ""}, "GPUs <> host <>"),
    ],
)
def test_nodes_share_a_named_gpu_only_if_there_are_too_few(with_gpus, flags, env, expected):  # noqa: F811
    assert f"[node1] {expected}" in with_gpus.ec2ddp(*SHOW, *flags, env=env).stdout
