"""A cluster's SSH keys, known hosts and config, in the forms that OpenSSH reads."""

import glob
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from ec2ddp import state
from ec2ddp.core import parallel
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.files.text import read_text
from ec2ddp.core.rpc import openssh
from ec2ddp.errors import DamagedError
from ec2ddp.model.cluster import Cluster, Host
from ec2ddp.remote.ssh_proxy import with_own_config

_known_hosts_lock = threading.Lock()


def private_key(name: str) -> Path:
    return state.cluster_folder(name) / "id_ed25519"


def guest_key(name: str) -> Path:
    """The file with the public key that a teammate's cluster is shared with. One's own has none."""
    return state.cluster_folder(name) / "guest.pub"


def own_key_files() -> dict[str, Path]:
    """The user's private key files, by their public keys."""
    listed = [
        path for path in Path.home().glob(".ssh/*.pub") if path.is_file() and path.with_suffix("").exists()
    ]
    return {" ".join(read_text(path).split()[:2]): path.with_suffix("") for path in listed}


def identity(name: str) -> Path:
    """The key that this machine logs in with. A public key stands for its private half in ssh-agent."""
    shared = guest_key(name)
    return own_key_files().get(shared.read_text().strip(), shared) if shared.exists() else private_key(name)


def inner_key(name: str) -> Path:
    """The key with which the hosts reach each other, so that the user's own stays on the laptop."""
    return state.cluster_folder(name) / "inner_ed25519"


def known_hosts(name: str) -> Path:
    return state.cluster_folder(name) / "known_hosts"


def public_half(path: Path) -> str:
    """Returns the public half of a private key, which is made if there is none."""
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    if not path.exists():
        new = Ed25519PrivateKey.generate()
        text = new.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption())
        write_text(path, text.decode(), 0o400)
    try:
        public = forms.load_ssh_private_key(path.read_bytes(), None).public_key()
    except (OSError, ValueError, TypeError):
        raise unusable_key(path) from None
    return public.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH).decode()


def unusable_key(path: Path) -> DamagedError:
    return DamagedError(
        f"The cluster's private key is {'damaged' if path.exists() else 'not'} at {path}. If the cluster is "
        "a teammate's, have them run `ec2ddp share` with your public key. If it is yours, copy that folder "
        "from the machine that ran `up`, or from a backup. `ec2ddp down` needs no key."
    )


def inner_public_key(name: str) -> str:
    """Returns the inner key's public half. A damaged key is made anew, as `up` gives it to every host."""
    try:
        return public_half(inner_key(name))
    except DamagedError:
        inner_key(name).unlink()
        return public_half(inner_key(name))


def remember_host_key(cluster: Cluster, host: Host, key: str) -> str:
    """Returns the first key seen for this instance. It is filed by id, because addresses change hands."""
    with _known_hosts_lock, known_hosts(cluster.name).open("a+") as file:
        file.seek(0)
        for line in file:
            if not line.endswith("\n"):
                raise DamagedError(f"{file.name} is cut short. Delete its last line, and try again.")
            if line.startswith(f"{host.id} "):
                return " ".join(line.split()[1:3])
        file.write(f"{host.id} {key}\n")
    return key


def learn_host_keys(cluster: Cluster, hosts: Sequence[Host], log_in: Callable[[Host], object]) -> None:
    """Logs in to hosts that a teammate or the supervisor has made, since `ssh` insists on a known key."""
    if cluster.ssh_config:
        known = known_hosts(cluster.name).read_text().split()
        parallel.each(log_in, [host for host in dict.fromkeys(hosts) if host.id not in known])


def alias(cluster: Cluster, host: Host) -> str:
    return f"ec2ddp-{cluster.name}-{host.name}"


def login_config(name: str) -> str:
    """Returns a file with the cluster's config and then the user's, which may include the cluster's too."""
    path = state.cluster_folder(name) / "login_config"
    text = with_own_config(f'Include "{glob.escape(str(state.ssh_config(name)))}"')
    if path.parent.exists() and not (path.exists() and path.read_bytes() == text.encode()):
        write_text(path, text)
    return str(path)


def write_laptop_config(cluster: Cluster) -> None:
    cluster.folder.mkdir(0o700, parents=True, exist_ok=True)
    blocks, config = [], login_config(cluster.name)
    # ProxyJump would pass on the config's path unquoted, and on macOS that has a space.
    through_door = openssh.as_typed(alias(cluster, cluster.door), [], [], config)
    jump = openssh.for_any_shell(through_door).replace("%", "%%") + " -W %h:%p"
    for host in cluster.running:
        is_door = host == cluster.door
        # The user's own settings for all hosts would not fit. A shared connection goes by an address.
        route = {"Port": "22", "ControlPath": "none", **({} if is_door else {"ProxyCommand": jump})}
        address = cluster.door_address if is_door else host.address
        files = (openssh.path_value(identity(cluster.name)), openssh.path_value(known_hosts(cluster.name)))
        blocks.append(_block(alias(cluster, host), cluster, host, address, *files, **route))
    write_text(state.ssh_config(cluster.name), "\n".join(blocks))


def inner_config(cluster: Cluster) -> str:
    files = ("~/.ssh/ec2ddp_key", "~/.ssh/ec2ddp_known_hosts")
    return "\n".join(
        _block(f"{host.name} {host.address}", cluster, host, host.address, *files) for host in cluster.running
    )


def _block(
    names: str, cluster: Cluster, host: Host, address: str | None, key: str, known: str, **more: str
) -> str:
    options = {
        "HostName": address,
        "User": cluster.user,
        "IdentityFile": key,
        "IdentitiesOnly": "yes",
        "HostKeyAlias": host.id,
        "UserKnownHostsFile": known,
        "StrictHostKeyChecking": "yes",
        "UpdateHostKeys": "no",
        **openssh.WAITS,
        **more,
    }
    return f"Host {names}\n" + "".join(f"    {option} {value}\n" for option, value in options.items())
