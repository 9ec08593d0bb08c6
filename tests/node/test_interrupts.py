import subprocess
import sys

import pytest

PROGRAM = """
import os, queue, signal, socket, sys, threading, time
from ec2ddp.core import interrupts

def take(number, frame):
    print("took", signal.Signals(number).name, flush=True)
    if number == signal.SIGTERM:
        raise SystemExit(7)

def receive_here():
    time.sleep(0.2)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.pthread_kill(threading.get_ident(), number)

interrupts.handle([signal.SIGUSR1], take)
interrupts.handle([signal.SIGTERM], take)
ours, theirs = socket.socketpair()
threading.Thread(target=receive_here, daemon=True).start()
"""


@pytest.mark.parametrize("wait", ["queue.SimpleQueue().get()", "threading.Event().wait()", "ours.recv(1)"])
def test_a_signal_that_another_thread_receives_is_handled_once_while_the_main_thread_waits(wait):
    ended = subprocess.run([sys.executable, "-c", PROGRAM + wait], capture_output=True, text=True, timeout=30)
    assert (ended.returncode, ended.stdout, ended.stderr) == (7, "took SIGUSR1\ntook SIGTERM\n", "")
