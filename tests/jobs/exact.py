"""A job whose state can be checked exactly, in each of the usual layouts of a checkpoint.

A rank's state after a step is a hash of its state before. On resuming, each rank loads every rank's state,
and fails unless all are of one step and are what that step really gave.
"""

import argparse
import contextlib
import functools
import hashlib
import os
import random
import re
import shutil
import signal
import socket
import time
import zipfile
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("layout", choices=["file", "steps", "shards", "flat"])
parser.add_argument("steps", type=int)
parser.add_argument("--pause", type=float, default=1.5)
parser.add_argument("--jitter", type=float, default=0, help="Ranks begin a save up to this far apart.")
parser.add_argument("--megabytes", type=float, default=0.1)
parser.add_argument("--die-in", type=int, help="On the first attempt, the last rank dies before this save.")
parser.add_argument("--hold-in", type=int, help="The first attempt waits before this save until it is ended.")
parser.add_argument("--on-term", type=float, help="At SIGTERM, save and exit, taking this long.")
parser.add_argument("--save-every", type=int, default=1)
parser.add_argument("--load", help="Printed, to show what {latest} has become.")
parser.add_argument("--count-steps", action="store_true", help="Tell ec2ddp of each step.")
options = parser.parse_args()
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TOP, SKEW = Path("ckpt"), Path(os.environ.get("SKEW_FILE", "/nonexistent"))


def advance(state):
    return hashlib.sha256(state.encode()).hexdigest()


def state_of(owner, step):
    return functools.reduce(lambda state, _: advance(state), range(step), str(owner))


def path_of(owner, step):
    names = {"steps": f"step-{step}/rank{owner}.pt", "flat": f"rank{owner}-step{step}.pt"}
    return TOP / names.get(options.layout, "last.pt" if options.layout == "file" else f"rank{owner}.pt")


def saved_steps():
    return sorted({int(number) for name in os.listdir(TOP) for number in re.findall(r"step-?(\d+)", name)})


def load():
    newest = [0, *saved_steps()][-1]
    if not list(TOP.rglob("*.pt")):
        return 0, str(rank if rank in owners else 0)
    found = [zipfile.ZipFile(path_of(owner, newest)).read("state").decode().split() for owner in owners]
    step = int(found[0][0])
    assert found == [[str(step), state_of(owner, step)] for owner in owners], f"MIXED {found}"
    return step, found[rank if rank in owners else 0][1]


def save(step, state):
    path_of(rank, step).parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path_of(rank, step), "w") as archive:
        archive.writestr("state", f"{step} {state}")
        archive.writestr("weights", os.urandom(int(options.megabytes * 1e6)))
    if SKEW.exists():  # What a clock that has been stepped does to a new file.
        os.utime(path_of(rank, step), (time.time() + float(SKEW.read_text() or 0),) * 2)
    for old in saved_steps()[:-2]:
        if options.layout == "flat":
            path_of(rank, old).unlink(missing_ok=True)
        elif rank == 0:
            shutil.rmtree(path_of(0, old).parent)


def barrier():
    """Without torch, which takes seconds to import. Returns whether any rank has been told to end."""
    word = b"!" if told else b"."
    for peer in peers if rank == 0 else ():
        word = min(word, peer.recv(1))
        assert word, "a rank has gone"
    for peer in peers:
        peer.sendall(word)
    word = peers[0].recv(1) if rank else word
    assert word, "rank 0 has gone"
    return word == b"!"


def connect():
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if rank == 0:
        server = socket.create_server(address)
        return [server.accept()[0] for _ in range(world - 1)]
    while True:
        with contextlib.suppress(OSError):
            return [socket.create_connection(address)]
        time.sleep(0.05)


told = []
if options.on_term is not None:
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
TOP.mkdir(exist_ok=True)
owners = [0] if options.layout == "file" else range(world)
start, state = load()
print(f"starting from {start} with {options.load} and {sorted(os.listdir(TOP))} at {time.time()}")
peers = connect()
with open(TOP / "train.log", "w") as log:
    for step in range(start + 1, options.steps + 1):
        if options.count_steps:
            __import__("ec2ddp_job").step()
        time.sleep(options.pause)
        while (step, start) == (options.hold_in, 0) and not told:
            time.sleep(0.1)
        is_ending = barrier()
        if (step, rank, start) == (options.die_in, world - 1, 0):
            time.sleep(1)
            os._exit(9)
        state, began = advance(state), time.time()
        if step % options.save_every and not is_ending:
            continue
        if rank in owners:
            time.sleep(random.uniform(0, options.jitter) + (options.on_term if is_ending else 0))
            save(step, state)
        print("saved", step, "begun at", began, flush=True)
        print("step", step, file=log, flush=True)
        if is_ending:
            print("ended at", time.time(), flush=True)
            raise SystemExit
Path("result.txt").write_text(state)
