"""An instance's NVMe disks. A stop wipes them, so they hold only what can be fetched again."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import sys
from typing import Callable

from ec2ddp.core.files import locks
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.node.machine import facts

# A service of the Deep Learning AMI joins the disks and mounts them here, some time after each boot.
MOUNT = "/opt/dlami/nvme"
MOUNT_WAIT_S = 180
DOCKER_WAIT_S = 180
# Not all of ~/.cache, which also holds logins.
CACHES = ("huggingface/hub", "huggingface/datasets", "huggingface/xet", "torch", "pip")
# Bind mounts end with the boot, as the images do, so Docker's settings stay as they are.
_MOVE_DOCKER = """trap 'systemctl start docker' EXIT
systemctl stop docker.socket docker containerd
for name in docker containerd; do
  mkdir -p "$1/$name" "/var/lib/$name" && mount --bind "$1/$name" "/var/lib/$name"
done"""


def claim(root: Root) -> None:
    """Link the root to the NVMe disks, if there are any. It is for hosts that ec2ddp has made."""
    has_disks = glob.glob("/dev/disk/by-id/nvme-Amazon_EC2_NVMe_Instance_Storage_*")
    if os.path.ismount(MOUNT) or (has_disks and os.path.isdir(os.path.dirname(MOUNT))):
        with contextlib.suppress(FileExistsError):
            os.symlink(f"{MOUNT}/ec2ddp", root.scratch)


def folder_of(root: Root) -> str | None:
    return os.readlink(root.scratch) if os.path.islink(root.scratch) else None


def ready(root: Root, note: Callable[[str], object]) -> bool:
    """Make what a stop has wiped. If the disks do not come, the durable one serves instead."""
    if not (folder := folder_of(root)):
        return False
    if folder.startswith(MOUNT) and not os.path.ismount(MOUNT):
        note("waiting for the NVMe disks")
        wait_until(lambda: os.path.ismount(MOUNT), MOUNT_WAIT_S, 0.5)
    if folder.startswith(MOUNT) and (why := _why_unfit(root, folder)):
        note(f"data and caches go on the slower disk, because {MOUNT} {why}")
        folder = f"{root.path}/scratch.durable"
        os.makedirs(folder, exist_ok=True)
        _link(folder, root.scratch)
    for name in CACHES:
        os.makedirs(f"{folder}/cache/{name}", exist_ok=True)
        for home in (os.path.expanduser("~"), f"{root.path}/home"):  # The second is a container's.
            _link(f"{folder}/cache/{name}", f"{home}/.cache/{name}")
    return True


def stage_saves(paths: RunPaths) -> None:
    """Keep a run's blobs on the NVMe disks. It is for nodes whose other disk ends with them too."""
    if (folder := folder_of(paths.root) or "").startswith(MOUNT):
        os.makedirs(target := f"{folder}/blobs/{paths.id}", exist_ok=True)
        _link(target, paths.blobs)


def temporary_folder(root: Root) -> str:
    """A short path on a disk. The newest image's /tmp is memory, which a checkpoint or pip can fill."""
    if not (folder := folder_of(root) or "").startswith(MOUNT):
        return "/var/tmp"
    os.makedirs(f"{folder}/tmp", exist_ok=True)
    return f"{folder}/tmp"


def _why_unfit(root: Root, folder: str) -> str | None:
    if not os.path.ismount(MOUNT):
        return "has not been mounted"
    # One who has asked for a larger disk wants the room.
    if shutil.disk_usage(MOUNT).total < shutil.disk_usage(root.path).total:
        return "is smaller"
    return None if _made(folder) else "cannot be written to"


def _made(folder: str) -> bool:
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    owner = ("-o", str(os.getuid()), "-g", str(os.getgid()))
    return os.access(folder, os.W_OK) or facts.tool("sudo", "-n", "install", "-d", *owner, folder) is not None


def _link(target: str, path: str) -> None:
    """Make a link, in place of nothing but an outdated one to the NVMe disks."""
    with contextlib.suppress(OSError):
        if os.readlink(path).startswith(f"{MOUNT}/ec2ddp") and os.readlink(path) != target:
            os.unlink(path)
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(target, path)


def take_in_docker(root: Root, note: Callable[[str], None]) -> None:
    """Move Docker's data to the NVMe disks, unless it holds images already."""
    folder = folder_of(root) or ""
    if not folder.startswith(MOUNT) or not (lock := locks.acquire(f"{folder}/docker.lock", DOCKER_WAIT_S)):
        return
    with lock:
        if os.path.ismount("/var/lib/docker") or facts.tool("docker", "images", "--quiet") != "":
            return
        if facts.tool("sudo", "-n", "sh", "-ec", _MOVE_DOCKER, "sh", folder, wait_s=DOCKER_WAIT_S) is None:
            note("warning: Docker could not be moved to the NVMe disks, so images go on the slower one")


def main() -> None:
    ready(Root(sys.argv[1]), str)
