"""Where this machine keeps things: each cluster's keys and cache, saved logs and fetched runs."""

import getpass
import os
import shutil
from pathlib import Path

RESULTS_FOLDER = "ec2ddp-runs"


def home() -> Path:
    if chosen := os.environ.get("EC2DDP_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("ec2ddp")


def saved_logs(name: str) -> Path:
    return home() / "logs" / name


def cluster_folder(name: str) -> Path:
    return home() / "clusters" / name


def cluster_names() -> list[str]:
    return sorted(path.name for path in home().glob("clusters/*"))


def forget(name: str) -> None:
    shutil.rmtree(cluster_folder(name), ignore_errors=True)


def adopted_mark(name: str) -> Path:
    """A file that exists if the name's last cluster was local or adopted hosts."""
    return home() / "adopted" / name


def ssh_config(name: str) -> Path:
    return cluster_folder(name) / "ssh_config"


def origin_file(name: str) -> Path:
    """The file with the account and region of the name's cluster, if that is on EC2."""
    return cluster_folder(name) / "origin.json"


def last_store(name: str) -> Path:
    """The file with the bucket of the name's last cluster, whose runs outlast it."""
    return home() / "stores" / name


def project_folder(key: str) -> Path:
    """The file that says where the project of this key lies."""
    return home() / "projects" / f"{key}.json"


def caller(name: str) -> Path:
    """The file with this person's name in the account of the name's last cluster."""
    return home() / "callers" / name


def fetched(run_id: str) -> Path:
    """The file that lists what has been fetched of a run, and to where."""
    return home() / "fetched" / f"{run_id}.json"


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # In a container, a user may have no name.
        return str(os.getuid())
