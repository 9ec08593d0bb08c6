"""Ignores SIGTERM, and leaves an orphan with no variables in a session of its own."""

import os
import signal
import subprocess
import time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
orphan = subprocess.check_output(["sh", "-c", "env -i setsid sleep 600 >/dev/null 2>&1 & echo $!"], text=True)
print("pids", os.getpid(), orphan.strip())
time.sleep(600)
