"""Counts until the file `finish` appears in its folder, then exits with the status in its argument."""

import itertools
import os
import signal
import sys
import time


def save_and_leave(*_):
    with open("saved-on-sigterm", "w") as file:
        file.write(os.environ["RANK"])
    sys.exit(0)


signal.signal(signal.SIGTERM, save_and_leave)
for number in itertools.count():
    print("count", number)
    if os.path.exists("finish"):
        print("last", number)
        sys.exit(int([*sys.argv[1:], 0][0]))
    time.sleep(0.05)
