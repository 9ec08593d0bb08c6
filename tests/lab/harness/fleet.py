"""Every machine of one lab: those behind instances, and plain hosts."""

import ipaddress
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab.harness.disks import UBUNTU, Disks, give_to_ubuntu, write
from tests.lab.harness.docker import Docker
from tests.lab.harness.kernel import bind_as_user, command
from tests.lab.harness.machine import Machine
from tests.lab.harness.network import PLAIN
from tests.lab.harness.resolver import serve_names


def generate_key(path):
    command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", path)


class Fleet:
    def __init__(self, root, network):
        self.root, self.network, self.disks = root, network, Disks(root)
        self.machines, self.addresses, self.shared_folders = {}, {}, []
        self.sshd_works, self.lent = True, []
        self.docker, self.with_docker, self.warm_disks = Docker(root), False, False
        self.nvme = self.quick_start = False
        self.answer_api = self.credentials = None  # set by the daemon, once there is an account
        self.plain_key = root / "plain_key"
        generate_key(self.plain_key)
        serve_names(self.addresses)
        self.list_hosts_for_laptop()

    def add(self, name, hostname, address, image, prepare_disk):
        self.addresses[hostname] = address.ip
        self.machines[name] = Machine(self, name, hostname, address, image, prepare_disk)
        self.machines[name].mounts += [("ro", folder, folder) for folder in self.lent]
        return self.machines[name]

    def lend(self, folder):
        assert folder.is_dir(), f"{folder} is not a folder"
        self.lent.append(folder)

    def add_instance(self, instance_id, address, image, user_data, public_key):
        hostname = "ip-" + str(address.ip).replace(".", "-")

        def seed(disk):
            folder = disk / "var/lib/cloud/seed/nocloud-net"
            keys = [public_key] if public_key else []
            metadata = {"instance-id": instance_id, "local-hostname": hostname, "public-keys": keys}
            write(folder / "meta-data", json.dumps(metadata))
            (folder / "user-data").write_bytes(user_data)
            if self.warm_disks:
                write(disk / "home/ubuntu/ec2ddp/warmed", "")
                give_to_ubuntu(disk / "home/ubuntu/ec2ddp")

        return self.add(instance_id, hostname, address, image, seed)

    def plain_machines(self):
        return [machine for name, machine in self.machines.items() if name.startswith("host")]

    def add_plain_hosts(self, count, shared_dir):
        first = len(self.plain_machines())
        mounts = [("rw", self.share(shared_dir), shared_dir)] if shared_dir else []
        machines = []
        for number in range(first, first + count):
            address = ipaddress.ip_interface(f"{ipaddress.ip_network(PLAIN)[10 + number]}/24")
            machines.append(self.add(f"host{number}", f"host{number}", address, "venv", self.install_keys))
            machines[-1].mounts += mounts
        self.list_hosts_for_laptop()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda machine: machine.start_in_turn(str(machine.address.ip)), machines))
        for machine in machines:
            machine.wait_booted()
        return [machine.name for machine in machines]

    def install_keys(self, disk):
        folder = disk / "home/ubuntu/.ssh"
        folder.mkdir(mode=0o700)
        shutil.copy(self.plain_key, folder / "id_ed25519")
        shutil.copy(self.plain_key.with_suffix(".pub"), folder / "authorized_keys")
        give_to_ubuntu(folder)
        generate_key(disk / "etc/ssh/ssh_host_ed25519_key")
        write(disk / "etc/ssh/ssh_config.d/lab.conf", "StrictHostKeyChecking accept-new\nLogLevel ERROR\n")

    def share(self, folder):
        """A view of `folder` in which the laptop's user, root, is ubuntu: one account, as on a cluster."""
        view = Path(tempfile.mkdtemp(prefix="shared-", dir=self.disks.layers))
        try:
            bind_as_user(folder, view, UBUNTU)
        except OSError:  # this file system cannot map owners
            folder.chmod(0o777)
            return folder
        self.shared_folders.append(view)
        return view

    def list_hosts_for_laptop(self):
        lines = [f"{machine.address.ip} {machine.name}\n" for machine in self.plain_machines()]
        write(self.root / "laptop/hosts", "127.0.0.1 localhost laptop\n" + "".join(lines))

    def private_ip(self, name):
        return str(self.machines[name].address.ip)

    def start_registry(self, login):
        return self.docker.start_registry(login)

    def break_sshd(self, broken):
        self.sshd_works = not broken

    def give_nvme(self):
        self.nvme = True

    def reset(self):
        self.nvme = False
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda machine: machine.destroy(abruptly=True), self.machines.values()))
        self.docker.reset()
        while self.shared_folders:
            command("umount", "--lazy", self.shared_folders.pop())
        self.machines.clear()
        self.addresses.clear()
        self.sshd_works, self.lent = True, []
        self.list_hosts_for_laptop()
