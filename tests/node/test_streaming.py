import os
import socket

import pytest

from ec2ddp.core import parallel
from ec2ddp.core.files.listing import list_files
from ec2ddp.core.rpc.streaming import partial_offsets, receive_files, send_files
from ec2ddp.core.rpc.wire import Wire
from tests.metric_files import write


@pytest.mark.parametrize("resumes", [False, True])
def test_two_commands_may_send_one_file_at_once(tmp_path, resumes):
    source, target = (
        write(tmp_path / "from", {"big": (content := os.urandom(9_000_000))}),
        str(tmp_path / "to"),
    )
    listing, chunks, others = list_files(str(source)), [], []

    def copy(offsets, on_bytes=None):
        sender, receiver = socket.socketpair()
        with sender, receiver:
            parallel.background(send_files, Wire(sender), str(source), listing, offsets)
            return receive_files(Wire(receiver), target, on_bytes)

    def overtake(size):
        chunks.append(size)
        if len(chunks) == 2:
            others.append(copy(partial_offsets(target, listing) if resumes else {}))

    assert [copy({}, overtake)] == others == [listing]
    assert os.listdir(target) == ["big"] and (tmp_path / "to/big").read_bytes() == content
