import os
import socket
import threading

import pytest

from ec2ddp.core.files.copying import inside
from ec2ddp.core.files.listing import list_files
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc import transfer
from ec2ddp.core.rpc.server import serve
from ec2ddp.core.rpc.wire import Hello, HungUp, Reply, Wire, dial, listen
from ec2ddp.errors import NodeError

CONTENT = os.urandom(3_000_000)


class Cable:
    """Counts what arrives, and can break after so many bytes."""

    def __init__(self, folder, limit=float("inf")):
        self.socket, theirs = socket.socketpair()
        self.sendall, self.received, self.limit = self.socket.sendall, 0, limit
        arguments = (Wire(theirs), Root(str(folder)), [transfer.send])
        threading.Thread(target=serve, args=arguments, daemon=True).start()

    def recv(self, size):
        data = self.socket.recv(size) if self.received < self.limit else b""
        self.received += len(data)
        return data


@pytest.fixture
def half_copied(tmp_path):
    (tmp_path / "from").mkdir()
    (tmp_path / "from/big").write_bytes(CONTENT)
    listing = list_files(str(tmp_path / "from"))
    with pytest.raises(HungUp):
        transfer.download(Wire(Cable(tmp_path, 2_000_000)), "from", listing, str(tmp_path / "to"))
    assert not (tmp_path / "to/big").exists()
    return listing


def test_a_broken_copy_goes_on_where_it_stopped(tmp_path, half_copied):
    cable = Cable(tmp_path)
    assert transfer.download(Wire(cable), "from", half_copied, str(tmp_path / "to")) == half_copied
    assert (tmp_path / "to/big").read_bytes() == CONTENT
    assert cable.received < 1_600_000
    assert os.listdir(tmp_path / "to") == ["big"]


def test_a_damaged_part_fails_its_checksum_and_is_sent_again(tmp_path, half_copied):
    with next((tmp_path / "to").iterdir()).open("r+b") as part:
        part.write(b"rot")
    transfer.download(Wire(Cable(tmp_path)), "from", half_copied, str(tmp_path / "to"))
    assert (tmp_path / "to/big").read_bytes() == CONTENT


def test_nothing_is_written_outside_the_folder(tmp_path):
    for name in ("from/link", "to", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "from/link/file").touch()
    (tmp_path / "to/link").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(NodeError, match="leads out"):
        transfer.download(
            Wire(Cable(tmp_path)), "from", list_files(str(tmp_path / "from")), str(tmp_path / "to")
        )
    with pytest.raises(NodeError, match="outside"):
        inside(str(tmp_path), "a/../../b")


def test_a_listener_serves_its_token_alone():
    port = listen("127.0.0.1", "right", lambda wire, hello: wire.send(Reply("welcome")))
    assert dial("127.0.0.1", port, Hello("right"), 5).reply(str) == "welcome"
    with pytest.raises(HungUp):
        dial("127.0.0.1", port, Hello("wrong"), 5).reply(str)
