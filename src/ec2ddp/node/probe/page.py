"""The page of shared memory between one process and its runner: an array of doubles, with these places."""

from __future__ import annotations

import mmap

# The process writes these.
STEPS = 0  # How many steps it has begun.
STANDING = 1  # The step before which it waits at the bar, or 0.
BARRIER = 2  # The number of the barrier, or the renaming of a folder, at which it waits, or 0.
WRITERS = 3  # Checkpoints that it is writing, or has failed to write since its last step.
PARAMETERS = 4  # How many its optimizers train, and at least 1 if it has any.
OFFSET = 5  # What a framework's step is ahead of STEPS, or NaN.
TOTAL = 6  # The step at which a framework will end, or 0.
FIRST_STEP_AT = 7
CAN_SAVE = 11  # Whether it asks if a checkpoint is wanted.
ANSWERED = 12  # The step in which it was last told so.
STOPPED = 15  # Whether it is in the debugger.
# The runner writes these.
BAR = 8  # No step with this or a higher number may begin. 0 lifts it.
SHARED = 9  # The last of those that the runner has seen to.
LEASE = 10  # No wait outlasts this monotonic time, so a runner that dies lets go.
ASKED = 13  # A checkpoint is wanted at the first chance once this step has begun.
HOLD = 14  # With STAND, no step begins after that checkpoint. With EXIT, the process ends there.
STAND, EXIT = 1, 2
# When the latest steps began, each at TIMES + its number % RING.
TIMES, RING = 16, 4080
BYTES = 8 * (TIMES + RING)
LEASE_S = 3
# The folder of a checkpoint that a framework has written on demand has a name that begins so.
ON_DEMAND = "_ec2ddp-"


# With --debug, the job has this variable. A process in the debugger says so in the log, and keeps a
# transcript beside its page, which ends in PROMPTING while it waits for a line through a pipe.
DEBUGGING = "EC2DDP_DEBUGGING"
IN_DEBUGGER = "waits in the debugger"
TRANSCRIPT, PIPE, PROMPTING = ".transcript", ".pipe", "\0"


def mapped(path: str) -> memoryview[float]:
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), BYTES)).cast("d")
