"""The process that owns a lab. It runs in new namespaces, and ends when its standard input closes."""

import contextlib
import gc
import os
import re
import signal
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Listener
from pathlib import Path

from tests.lab.harness import web
from tests.lab.harness.aws.account import Account
from tests.lab.harness.aws.endpoint import Endpoint
from tests.lab.harness.disks import write
from tests.lab.harness.fleet import Fleet
from tests.lab.harness.kernel import command
from tests.lab.harness.lab import MY_IP_PORT
from tests.lab.harness.machine import API_PORT
from tests.lab.harness.network import ROUTER, Network


class Daemon:
    def __init__(self, root, test_listener):
        self.network = Network()
        self.fleet = Fleet(root, self.network)
        self.account = Account(self.fleet)
        self.endpoint = Endpoint(self.account)
        self.faults = self.endpoint.faults
        self.fleet.answer_api, self.fleet.credentials = self.endpoint.answer_product, self.account.credentials
        furnish_laptop(root)
        for port, respond in {API_PORT: self.endpoint.answer_product, MY_IP_PORT: self.answer_my_ip}.items():
            web.serve(self.network.laptop.call(socket.create_server, ("127.0.0.1", port)), respond)
        web.serve(socket.create_server((ROUTER, API_PORT)), self.endpoint.answer_product)
        web.serve(test_listener, self.endpoint.answer_test)

    def answer_my_ip(self, *_):
        return 200, "text/plain", self.network.laptop_ip() + "\n"

    def laptop_namespace(self):
        return self.network.laptop.path

    def configure(self, settings):
        self.endpoint.latency = settings.pop("api_latency")
        self.fleet.with_docker = settings.pop("docker")
        self.fleet.warm_disks = settings.pop("warm_disks")
        self.fleet.quick_start = settings.pop("quick_start")
        vars(self.account).update(settings)

    def reset(self):
        self.end_laptop_processes()
        self.endpoint.reset()
        self.account.reset()
        self.fleet.reset()
        self.network.reset()

    def end_laptop_processes(self):
        """This /proc lists only the lab's own processes."""
        laptop = os.readlink(self.network.laptop.path)
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") == laptop:
                    os.kill(int(process.name), signal.SIGKILL)

    def obey(self, connection):
        """Run one request: ("network.cut_laptop", args), or ("MACHINE.reboot", args)."""
        with connection:
            target, arguments = connection.recv()
            owner, _, method = target.rpartition(".")
            try:
                part = self.fleet.machines.get(owner) or (getattr(self, owner) if owner else self)
                connection.send((None, getattr(part, method)(*arguments)))
            except Exception:
                connection.send((traceback.format_exc(), None))


def furnish_laptop(root):
    """OpenSSH finds the home folder in /etc/passwd, not in $HOME; and no look-up may wait for DNS."""
    users = Path("/etc/passwd").read_text()
    write(root / "laptop/passwd", re.sub(r"(?m)^(root(:[^:]*){4}):[^:]*", rf"\1:{root}/home", users))
    write(root / "laptop/nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files\n")
    for name in ("hosts", "passwd", "nsswitch.conf"):
        command("mount", "--bind", root / "laptop" / name, f"/etc/{name}")
    socket.sethostname("laptop")


def main():
    root, descriptor = Path(sys.argv[1]), int(sys.argv[2])
    os.umask(0o022)
    gc.freeze()  # moto's tables are large and never garbage
    daemon = Daemon(root, socket.socket(fileno=descriptor))
    control = Listener(str(root / "control"), backlog=128)

    def accept():
        while True:
            threading.Thread(target=daemon.obey, args=[control.accept()], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
