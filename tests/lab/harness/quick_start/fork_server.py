"""Runs an installed `ec2ddp` script in forks of a process that has imported its modules already.

    python fork_server.py SOCKET_DESCRIPTOR

It runs in the Python of that install, and serves one command at a time for `forked.py`.
"""

import ctypes
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys

PACKAGES = ("cli", "api", "clusters", "remote", "runs", "schedulers")
SERVICES = ("ec2", "iam", "pricing", "s3", "service-quotas", "sts")


def preload():
    import boto3
    from botocore.loaders import JSONFileLoader

    for name in PACKAGES:
        package = importlib.import_module(f"ec2ddp.{name}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(found.name)
    for name in ("rich.console", "rich.table", "yaml"):
        importlib.import_module(name)
    JSONFileLoader.load_file = staticmethod(functools.cache(JSONFileLoader().load_file))
    session = boto3.Session("unused", "unused", region_name="us-east-1")
    for service in SERVICES:
        session.client(service)  # For its model alone. No call is made.


def become(request, streams):
    os.setsid()
    if request["network"]:
        with open(request["network"]) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def wait(pid, timeout):
    """The exit status, or None if the command had to be killed."""
    process = os.pidfd_open(pid)
    has_ended = select.select([process], [], [], timeout)[0]
    os.close(process)
    if not has_ended:
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return status if has_ended else None


def main():
    test = socket.socket(fileno=int(sys.argv[1]))
    gc.disable()
    preload()
    gc.freeze()
    gc.enable()
    while True:
        message, streams, _, _ = socket.recv_fds(test, 1 << 20, 3)
        if not message:
            return
        request = json.loads(message)
        if not (pid := os.fork()):
            test.close()
            become(request, streams)
            return
        for stream in streams:
            os.close(stream)
        test.send(json.dumps(wait(pid, request["timeout"])).encode())


main()
