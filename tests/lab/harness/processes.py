"""Starting processes inside the lab's namespaces, and waiting for things."""

import shlex
import subprocess
import threading
import time
from concurrent.futures import Future

from tests.lab.harness import kernel

NAMESPACES = {"mount": "mnt", "net": "net", "uts": "uts", "ipc": "ipc", "pid": "pid_for_children"}


def wait_until(condition, timeout=30, what=None):
    """Poll `condition` and return its first true value, or fail the test after `timeout` seconds.

    A condition that runs a command is polled rarely, or it would take a processor from what it waits for.
    """
    began = time.monotonic()
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        if asked - began > timeout:
            raise AssertionError(f"waited {timeout} s for {what or condition}")
        now = time.monotonic()
        time.sleep(max(0.02, min(0.2, (now - began) / 20), min(3, 2 * (now - asked))))


def popen_inside(namespaces, argv, cwd, prefix=(), **options):
    """A real Popen whose process is `argv` itself, so signals reach it.

    `namespaces` maps nsenter's option names to namespace files.
    """
    defaults = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
    }
    entered = [f"--{kind}={path}" for kind, path in namespaces.items() if kind != "pid"]
    # A shell's background job ignores SIGINT, and would hand that down to the command.
    command = ["/usr/bin/nsenter", *entered, *prefix, "/usr/bin/env", "--default-signal", f"--chdir={cwd}"]
    started = Future()

    def parent():
        try:
            kernel.enter(namespaces["pid"])
            process = subprocess.Popen([*command, *map(str, argv)], **defaults | options)
        except BaseException as error:
            started.set_exception(error)
            return
        process.args = list(map(str, argv))
        started.set_result(process)
        process.wait()  # a PID namespace cannot end while one of its processes is unreaped

    threading.Thread(target=parent, daemon=True).start()
    return started.result()


def finish(process, input, timeout, check):
    """Wait for `process`. A time-out, or with `check` a failure, is an assertion that shows the output."""
    __tracebackhide__ = True
    try:
        stdout, stderr = process.communicate(input, timeout)
        status = process.returncode
    except subprocess.TimeoutExpired as expired:
        process.kill()
        stdout, stderr = ((part or b"").decode(errors="replace") for part in (expired.stdout, expired.stderr))
        status = None
    return completed(process.args, status, stdout, stderr, timeout, check)


def completed(argv, status, stdout, stderr, timeout, check):
    """A `status` of None stands for a time-out."""
    __tracebackhide__ = True
    if status is None or (check and status):
        problem = f"was still running after {timeout} s" if status is None else f"exited with {status}"
        raise AssertionError(f"{shlex.join(argv)} {problem}\n--- stdout\n{stdout}\n--- stderr\n{stderr}")
    return subprocess.CompletedProcess(argv, status, stdout, stderr)
