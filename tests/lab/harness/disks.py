"""Hosts' disks: this machine's system folders, under a layer that makes them Ubuntu, under an image layer."""

import contextlib
import os
import shutil
import stat
import sys
import sysconfig
import threading
from pathlib import Path

from tests.lab.harness.installs import PLAIN
from tests.lab.harness.kernel import command
from tests.lab.harness.network import RESOLVER
from tests.lab.harness.requirements import CLOUD_INIT, SYSTEM_PATH

GUEST = Path(__file__).parent / "guest"
QUICK_START = Path(__file__).parent / "quick_start"
UBUNTU = 1000
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
SHARED_PACKAGES = Path("/usr/lib/lab/site-packages")
PYTHON = Path(sys.executable).resolve()

KEPT = {"bin", "etc", "lib", "lib32", "lib64", "libx32", "sbin", "usr", "var"}
EMPTIED = ["dev", "home", "mnt", "opt", "proc", "root", "run", "srv", "sys", "tmp", "var/tmp", "var/log"]
EMPTIED += ["var/lib/cloud", "etc/cloud", "etc/profile.d", "etc/ssh", "etc/sudoers.d"]
DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "fd/0",
    "stdout": "fd/1",
    "stderr": "fd/2",
    "ptmx": "pts/ptmx",
}
SETTINGS = {
    "etc/environment": f'PATH="{SYSTEM_PATH}"\nLANG=C.UTF-8\n',
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n",
    "etc/resolv.conf": f"nameserver {RESOLVER}\n",
    "etc/sudoers.d/ubuntu": "ubuntu ALL=(ALL) NOPASSWD:ALL\n",
    "etc/ssh/ssh_config": "Include /etc/ssh/ssh_config.d/*.conf\n",
    "etc/pam.d/sshd": "auth required pam_unix.so\naccount required pam_nologin.so\n"
    "account required pam_unix.so\nsession required pam_env.so\n",
}


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def give_to_ubuntu(folder):
    for path in [folder, *folder.rglob("*")]:
        os.lchown(path, UBUNTU, UBUNTU)


def build_ubuntu(layer):
    for name in EMPTIED:
        (layer / name).mkdir(parents=True)
        os.setxattr(layer / name, "trusted.overlay.opaque", b"y")
    for name in set(os.listdir("/")) - KEPT - set(EMPTIED):
        os.mknod(layer / name, stat.S_IFCHR, 0)  # overlayfs reads device 0 as "deleted"
    for name in ("dev/pts", "dev/shm", "etc/ssh/sshd_config.d", "etc/ssh/ssh_config.d"):
        (layer / name).mkdir()
    for name in ("tmp", "var/tmp"):
        (layer / name).chmod(0o1777)
    for name, numbers in DEVICES.items():
        os.mknod(layer / "dev" / name, stat.S_IFCHR, os.makedev(*numbers))
        (layer / "dev" / name).chmod(0o666)
    for name, target in DEVICE_LINKS.items():
        (layer / "dev" / name).symlink_to(target)
    for name, text in SETTINGS.items():
        write(layer / name, text)
    add_users(layer)
    command("cp", "-a", CLOUD_INIT / "usr", layer)
    command("cp", "-a", CLOUD_INIT / "etc/cloud", layer / "etc")
    for name, folder in {"cloud.cfg": "etc/cloud", "sshd_config": "etc/ssh"}.items():
        write(layer / folder / name, (GUEST / name).read_text())
    for name in ("boot", "dockerd"):
        write(layer / "usr/lib/lab" / name, (GUEST / name).read_text(), 0o755)
    for name in ("sbin/poweroff", "sbin/shutdown", "sbin/reboot", "bin/systemctl"):
        write(layer / "usr" / name, (GUEST / "power").read_text(), 0o755)
    for name in ("halt", "init", "telinit"):
        os.mknod(layer / "usr/sbin" / name, stat.S_IFCHR, 0)
    for folder in ("usr/bin", "usr/local/bin"):  # a host has Docker only if a test asks for it
        (layer / folder).mkdir(parents=True, exist_ok=True)
        os.mknod(layer / folder / "docker", stat.S_IFCHR, 0)


def add_users(layer):
    def system_entries(name):
        rows = [line.split(":") for line in Path("/etc", name).read_text().splitlines()]
        return [row for row in rows if int(row[2]) != UBUNTU and row[0] != "ubuntu"]

    def text(rows):
        return "".join(":".join(map(str, row)) + "\n" for row in rows)

    users = [row for row in system_entries("passwd") if row[0] != "root"]
    users.insert(0, ["root", "x", 0, 0, "root", "/root", "/bin/bash"])
    users.append(["ubuntu", "x", UBUNTU, UBUNTU, "Ubuntu", "/home/ubuntu", "/bin/bash"])
    write(layer / "etc/passwd", text(users))
    write(layer / "etc/group", text([*system_entries("group"), ["ubuntu", "x", UBUNTU, ""]]))
    write(layer / "etc/shadow", text([row[0], "*", 19000, 0, 99999, 7, "", "", ""] for row in users), 0o600)
    shutil.copytree("/etc/skel", layer / "home/ubuntu")
    give_to_ubuntu(layer / "home/ubuntu")


def build_environment(layer, prefix):
    """A virtual environment that borrows the tests' packages, except ec2ddp itself."""
    folder = layer / prefix.lstrip("/")
    packages = folder / f"lib/python{sysconfig.get_python_version()}/site-packages"
    packages.mkdir(parents=True)
    for name in os.listdir(SITE_PACKAGES):
        if "ec2ddp" not in name and not name.endswith(".pth") and name != "__pycache__":
            (packages / name).symlink_to(SHARED_PACKAGES / name)
    write(folder / "pyvenv.cfg", f"home = {PYTHON.parent}\ninclude-system-site-packages = false\n")
    for name, module in {"torchrun": "torch.distributed.run", "pip": "pip._internal.cli.main"}.items():
        script = f"#!{prefix}/bin/python\nimport sys\nfrom {module} import main\nsys.exit(main())\n"
        write(folder / "bin" / name, script, 0o755)
    for name in ("python", "python3"):
        (folder / "bin" / name).symlink_to(PYTHON)
    give_to_ubuntu(folder)


def build_venv(layer):
    build_environment(layer, "/opt/pytorch")
    # The real script also reads a variable that is usually unset, and so fails under `set -u`.
    activate = 'export VIRTUAL_ENV=/opt/pytorch PATH="/opt/pytorch/bin:$PATH"\n: "$LD_LIBRARY_PATH"\n'
    write(layer / "opt/pytorch/bin/activate", activate)


def build_conda(layer):
    build_environment(layer, "/opt/conda/envs/pytorch")
    write(layer / "opt/conda/etc/profile.d/conda.sh", (GUEST / "conda.sh").read_text())
    write(layer / "opt/conda/bin/activate", '. /opt/conda/etc/profile.d/conda.sh\nconda activate "$@"\n')


UNPACK_AGENT = """
import sys
from ec2ddp.core.rpc.bootstrap import Agent, ProcessStream, agent_command
Agent("layer", ProcessStream(agent_command("python3", sys.argv[1]))).close()
"""


def build_agent(layer):
    """ec2ddp's own code as a host has it after its first use: unpacked and compiled."""
    root = layer / "home/ubuntu/ec2ddp"
    command(PLAIN / "bin/python", "-c", UNPACK_AGENT, root)
    command("python3", "-m", "compileall", "-q", root)
    give_to_ubuntu(root.parent)


def add_quick_start(disk):
    for packages in disk.glob("opt/pytorch/lib/*/site-packages"):
        shutil.copy(QUICK_START / "sitecustomize.py", packages / "lab_quick_start.py")
        write(packages / "lab_quick_start.pth", "import lab_quick_start\n")


LAYERS = {"ubuntu": build_ubuntu, "venv": build_venv, "conda": build_conda, "agent": build_agent}


def image_mounts(image):
    """What a host of this image borrows from the machine, as (mode, source, target)."""
    if image == "ubuntu":
        return []
    mounts = [("ro", SITE_PACKAGES, SHARED_PACKAGES)]
    for prefix in {Path(sys.base_prefix), Path(sys.base_prefix).resolve()}:
        if not prefix.is_relative_to("/usr"):
            mounts.append(("ro", prefix, prefix))
    return mounts


class Disks:
    def __init__(self, root):
        self.layers, self.folder = root / "layers", root / "disks"
        self.lock = threading.Lock()
        self.layers.mkdir()
        self.folder.mkdir()
        # overlayfs refuses a lower layer that lies inside another, and an upper layer on overlayfs.
        command("mount", "-t", "tmpfs", "layers", self.layers)
        if command("stat", "-f", "-c", "%T", self.folder).strip() == "overlayfs":
            command("mount", "-t", "tmpfs", "-o", "size=90%", "disks", self.folder)

    def layer(self, name):
        with self.lock:
            if not (self.layers / name).exists():
                LAYERS[name](self.layers / name)
        return str(self.layers / name)

    def create(self, name, image, quick_start=False):
        folder = self.folder / name
        for part in ("upper", "work", "root"):
            (folder / part).mkdir(parents=True)
        layers = ["agent", image, "ubuntu"] if quick_start else [image, "ubuntu"]
        lower = ":".join([*map(self.layer, dict.fromkeys(layers)), "/"])
        # Without `volatile`, unmounting a disk would sync this machine's whole file system.
        options = f"lowerdir={lower},upperdir={folder}/upper,workdir={folder}/work,volatile"
        command("mount", "-t", "overlay", "-o", options, name, folder / "root")
        if quick_start:
            add_quick_start(folder / "root")
        return folder / "root"

    def delete(self, disk):
        with contextlib.suppress(RuntimeError):
            command("umount", "--lazy", disk)
        command("rm", "-rf", "--one-file-system", disk.parent)
