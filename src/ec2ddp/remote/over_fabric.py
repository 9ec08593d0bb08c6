"""Hosts on EC2: one login to the door, and the others through it. The only import of Fabric."""

import contextlib
import logging
import socket
import threading
import typing
from typing import Any

import fabric
import paramiko

from ec2ddp.core.rpc import openssh
from ec2ddp.core.rpc.bootstrap import Agent, AgentStream, agent_command
from ec2ddp.errors import Ec2ddpError, HostKeyError, KeyRefusedError, SilentError, UnreachableError
from ec2ddp.model.cluster import Cluster, Host
from ec2ddp.remote import keys
from ec2ddp.remote.ssh_proxy import Tunnel, proxy_for

HANDSHAKE_WAIT_S = 60
# Some instance types forget a TCP connection after 350 idle seconds.
KEEPALIVE_S = 20
WINDOW_BYTES = 4 << 20
# paramiko wakes ten times a second for each host, to see whether a keepalive or new keys are due.
IDLE_CHECK_S = 5

_IF_PUBLIC = (
    "If your network blocks port 22, put a ProxyCommand in ~/.ssh/config. "
    "If it leaves by another address than web traffic, give `up` an --ssh-cidr."
)
_IF_PRIVATE = (
    "Check that your VPN leads there. If its addresses are not private ones, give `up` an --ssh-cidr."
)

# Without a handler, paramiko prints a traceback for each host that is still booting.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _RememberedKey(paramiko.MissingHostKeyPolicy):
    """Trusts an instance's key the first time, and no other key after that."""

    def __init__(self, cluster: Cluster, host: Host) -> None:
        self._cluster, self._host = cluster, host

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        shown = f"{key.get_name()} {key.get_base64()}"
        if keys.remember_host_key(self._cluster, self._host, shown) != shown:
            raise HostKeyError(
                self._host.name,
                "its SSH host key has changed, so someone may be in between. If you changed it yourself, "
                f"delete the line of {self._host.id} in {keys.known_hosts(self._cluster.name)}.",
            )


class _Channel:
    """A paramiko channel, less two of its quirks."""

    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel
        self._unread = memoryview(b"")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)

    def recv(self, size: int) -> bytes:
        # paramiko moves all that it has buffered at every read, so it is emptied in one.
        unread = self._unread or memoryview(self._channel.recv(2 * WINDOW_BYTES))
        self._unread = unread[size:]
        return bytes(unread[:size])

    def last_words(self) -> tuple[int | None, str]:
        self._channel.status_event.wait(1)
        said = self._channel.recv_stderr(2000) if self._channel.recv_stderr_ready() else b""
        return self._channel.exit_status, said.decode(errors="replace").strip()

    def close(self) -> None:
        # Once the door is gone this raises, in a thread of paramiko's that would print it.
        with contextlib.suppress(EOFError, OSError):
            self._channel.close()


class _Prompt(socket.socket):
    """Acknowledges at once. Otherwise sshd holds back one node's reply for 40 ms behind another's."""

    def recv(self, size: int, flags: int = 0) -> bytes:
        data = super().recv(size, flags)
        if hasattr(socket, "TCP_QUICKACK"):  # Linux forgets this setting after each use.
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return data


class OverFabric:
    one_machine, through_door, from_door = False, True, "ssh"

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._config = fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)
        self._lock, self._signing = threading.Lock(), threading.Lock()
        self._door: paramiko.Transport | None = None
        self._tunnel: Tunnel | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._door and self._door.is_active())

    def open(self, cluster: Cluster, wait_s: float) -> None:
        self._cluster, self._wait_s, self._key = cluster, wait_s, _load_key(cluster)
        door, address = cluster.door, str(cluster.door_address)
        alias = keys.alias(cluster, door)
        if proxy := proxy_for(alias, address, keys.login_config(cluster.name)):
            self._tunnel = Tunnel(
                door.name, proxy, {"h": address, "k": str(door.id), "n": alias, "r": str(cluster.user)}
            )
        self._socket = self._tunnel.socket if self._tunnel and proxy else _dial(cluster, wait_s)
        self._connections = {door.id: self._log_in(door, self._socket)}
        transport = self._door = self._connections[door.id].transport
        transport.set_keepalive(KEEPALIVE_S)

    def start_agent(self, host: Host) -> Agent:
        if not (door := self._door):
            raise UnreachableError(host.name, "the connection to the cluster is closed.")
        try:
            connection = self._connections.get(host.id)
            if not connection or not connection.is_connected:
                forwarded = door.open_channel(
                    "direct-tcpip", (host.address, 22), ("", 0), 2 * WINDOW_BYTES, timeout=2 * self._wait_s
                )
                connection = self._connections[host.id] = self._log_in(host, _Channel(forwarded))
            channel: paramiko.Channel = connection.transport.open_session(
                WINDOW_BYTES, timeout=HANDSHAKE_WAIT_S
            )
            channel.exec_command(openssh.for_any_shell(agent_command("python3", host.root)))
        except (paramiko.SSHException, OSError, EOFError) as error:
            raise UnreachableError(
                host.name, f"it does not answer on SSH ({error}). `ec2ddp status` shows whether it is up."
            ) from None
        return Agent(host.name, typing.cast(AgentStream, _Channel(channel)))

    def login_command(self, host: Host, ssh_options: list[str], remote: list[str]) -> list[str]:
        return openssh.as_typed(
            keys.alias(self._cluster, host), ssh_options, remote, keys.login_config(self._cluster.name)
        )

    def close(self, agents: list[Agent]) -> None:
        # Every connection runs inside this socket, and closing them one by one takes a poll each.
        if self._door:
            self._door = None
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        if self._tunnel:
            self._tunnel.close()

    def _log_in(self, host: Host, stream: Any) -> Any:
        options = {"sock": stream, "pkey": self._key, "allow_agent": False, "look_for_keys": False}
        waits = {"banner_timeout": HANDSHAKE_WAIT_S, "auth_timeout": HANDSHAKE_WAIT_S}
        with self._lock:  # Fabric's settings are not made for threads.
            connection = fabric.Connection(
                host.address,
                self._cluster.user,
                config=self._config,
                connect_timeout=HANDSHAKE_WAIT_S,
                connect_kwargs={**options, **waits},
            )
        connection.client.set_missing_host_key_policy(_RememberedKey(self._cluster, host))
        try:
            # An agent's one connection takes one request at a time.
            with self._signing if isinstance(self._key, paramiko.AgentKey) else contextlib.nullcontext():
                connection.open()
        except (paramiko.SSHException, OSError, EOFError, Ec2ddpError) as error:
            stream.close()
            if isinstance(error, Ec2ddpError):
                raise
            kind = (
                KeyRefusedError if isinstance(error, paramiko.AuthenticationException) else UnreachableError
            )
            raise kind(host.name, f"logging in as {self._cluster.user} failed: {error}") from None
        stream.settimeout(IDLE_CHECK_S)
        return connection


def _dial(cluster: Cluster, wait_s: float) -> socket.socket:
    (connection := _Prompt()).settimeout(wait_s)
    try:
        connection.connect((cluster.door_address, 22))
    except OSError as error:
        connection.close()
        kind = UnreachableError if isinstance(error, ConnectionRefusedError) else SilentError
        raise kind(
            cluster.door.name,
            f"SSH to {cluster.door_address} failed: {error.strerror or error}. "
            f"{_IF_PRIVATE if cluster.private else _IF_PUBLIC}",
        ) from None
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def keys_in_agent() -> dict[str, paramiko.PKey]:
    with contextlib.suppress(paramiko.SSHException):
        return {f"{key.get_name()} {key.get_base64()}": key for key in paramiko.Agent().get_keys()}
    return {}


def _load_guest_key(cluster: Cluster) -> paramiko.PKey:
    if key := keys_in_agent().get(keys.guest_key(cluster.name).read_text().strip()):
        return key
    path = keys.identity(cluster.name)
    try:
        return paramiko.PKey.from_path(path)
    except (OSError, ValueError, TypeError, paramiko.SSHException):
        raise Ec2ddpError(
            f"Your key for {cluster.name!r} needs a passphrase, or is gone. Load it with `ssh-add`."
        ) from None


def _load_key(cluster: Cluster) -> paramiko.PKey:
    if keys.guest_key(cluster.name).exists():
        return _load_guest_key(cluster)
    path = keys.private_key(cluster.name)
    try:
        return paramiko.Ed25519Key.from_private_key_file(str(path))
    except (OSError, ValueError, paramiko.SSHException):
        raise keys.unusable_key(path) from None
