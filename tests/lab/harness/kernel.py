"""The Linux calls that Python 3.10 does not wrap."""

import ctypes
import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLONE_NEWNET = 0x40000000
AT_FDCWD, AT_EMPTY_PATH = -100, 0x1000
OPEN_TREE, MOVE_MOUNT, PIDFD_GETFD, MOUNT_SETATTR = 428, 429, 438, 442
OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH, MOUNT_ATTR_IDMAP = 1, 4, 0x100000

libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(*arguments):
    return checked(libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def command(*argv, input=None):
    result = subprocess.run(list(map(str, argv)), input=input or "", capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{argv} failed: {result.stderr}{input or ''}")
    return result.stdout


def enter(namespace):
    """Move the calling thread, and no other, into a namespace."""
    with open(namespace) as file:
        checked(libc.setns(file.fileno(), 0))


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class NetNamespace:
    """A network namespace that lasts until it is closed."""

    def __init__(self):
        def create():
            checked(libc.unshare(CLONE_NEWNET))
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        self.descriptor = in_new_thread(create)
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"

    def call(self, function, *args, **kwargs):
        """Sockets and processes that `function` makes belong to this namespace."""

        def inside():
            enter(self.path)
            return function(*args, **kwargs)

        return in_new_thread(inside)

    def command(self, *argv, input=None):
        return self.call(command, *argv, input=input)

    def close(self):
        os.close(self.descriptor)


def abort_connection(pid, descriptor):
    """Reset another process's TCP connection. `ss --kill` needs a kernel option that is often off."""
    process = os.pidfd_open(pid)
    try:
        copy = syscall(PIDFD_GETFD, process, descriptor, 0)
        libc.connect(copy, bytes(16), 16)  # connecting to AF_UNSPEC disconnects
        os.close(copy)
    finally:
        os.close(process)


def bind_as_user(source, target, uid):
    """Bind-mount `source` so that root's files appear as those of `uid`, and the other way round."""
    argv = ["unshare", "--user", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {uid} 1\n{uid} 0 1\n1 1 {uid - 1}\n")
        tree = syscall(OPEN_TREE, AT_FDCWD, bytes(source), OPEN_TREE_CLONE | os.O_CLOEXEC)
        try:
            with open(f"/proc/{holder.pid}/ns/user") as users:
                attributes = struct.pack("4Q", MOUNT_ATTR_IDMAP, 0, 0, users.fileno())
                syscall(MOUNT_SETATTR, tree, b"", AT_EMPTY_PATH, attributes, len(attributes))
            syscall(MOVE_MOUNT, tree, b"", AT_FDCWD, bytes(target), MOVE_MOUNT_F_EMPTY_PATH)
        finally:
            os.close(tree)
