"""The user's web proxy, which here is a server on loopback that answers for everyone."""

import socket

import pytest

import ec2ddp
from ec2ddp.clusters.providers.ec2.network import caller_cidr
from tests.lab.harness import web


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """The paths that the server is asked for. As a proxy it gets whole URLs."""
    paths = []

    def respond(method, path, headers, body):
        paths.append(path)
        return 200, "text/plain", "192.0.2.1" if path.startswith("/") else "192.0.2.2"

    web.serve(listener := socket.create_server(("127.0.0.1", 0)), respond)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    own = {"HOME": tmp_path, "EC2DDP_HOME": tmp_path, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    for name, value in (
        own | dict.fromkeys(("http_proxy", "EC2DDP_MY_IP_URL", "AWS_ENDPOINT_URL"), url)
    ).items():
        monkeypatch.setenv(name, str(value))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    yield paths
    web.stop(listener)


def test_the_address_is_looked_up_by_the_way_that_ssh_takes(asked, tmp_path):
    (tmp_path / ".ssh").mkdir()
    (config := tmp_path / ".ssh/config").write_text("Host ec2ddp-office-*\n  ProxyCommand corkscrew %h %p\n")
    assert (caller_cidr("home"), caller_cidr("office")) == ("192.0.2.1/32", "192.0.2.2/32")
    config.write_text("Hots *\n")
    with pytest.raises(ec2ddp.Ec2ddpError, match=r"(?is)cannot read your config.*hots"):
        caller_cidr("office")


def test_the_store_is_reached_through_it(asked):
    with pytest.raises(ec2ddp.Ec2ddpError):  # It does not answer as S3 does.
        ec2ddp.cost_history(ec2ddp.Target(region="eu-west-1", store="s3://ec2ddp-team/runs"))
    assert asked and all(path.startswith("http://") for path in asked)
