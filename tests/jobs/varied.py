"""One of many training scripts, chosen by a seed, which knows what a shared disk would hold at each step.

    varied.py SEED STEPS [torch]

Its files' contents follow from their names and the step. So `shared_disk` can replay the script's writing on
one disk, and each attempt prints which step's disk it has found. Without `torch` it
calls `ec2ddp_job.step()`. For as long as the file $EVALUATE_WHILE exists, no step follows a checkpoint.
"""

import contextlib
import hashlib
import json
import os
import pickle
import random
import shutil
import socket
import sys
import time
import zipfile
from pathlib import Path

NAMES = ["model", "last", "epoch_0", "best", "log", "config", "progress", "tmp-x", "status", "rank", "é ü"]
FOLDERS = ["ckpt", "logs/version_0", "out/wandb", "tmp", "runs/2026-12-31/checkpoints", "."]
SUFFIXES = {"zip": ".pt", "pickle": ".pkl", "json": ".json", "raw": ".bin", "yaml": ".yaml", "torch": ".pth"}


def content(name, step):
    return f"{step} {hashlib.sha256(f'{os.path.basename(name)} {step}'.encode()).hexdigest()}"


def write(path, kind, step, pause_s=0.0):
    text = content(str(path).removesuffix(".part"), step)
    if kind == "torch":
        import torch

        return torch.save(text, path)
    with open(path, "wb") as file:
        time.sleep(pause_s)
        if kind == "zip":
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("state", text)
        else:
            forms = {
                "pickle": pickle.dumps(text),
                "json": json.dumps([text]).encode(),
                "raw": b"\0" + text.encode(),
            }
            file.write(forms.get(kind, text.encode()))
    return None


def read(path):
    """What `write` was given, or the lines of a log."""
    with contextlib.suppress(Exception):
        if path.suffix == ".pth":
            with zipfile.ZipFile(path) as archive:
                return pickle.loads(
                    archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
                )
        if path.suffix == ".pt":
            return zipfile.ZipFile(path).read("state").decode()
        data = path.read_bytes()
        return {".pkl": pickle.loads, ".json": lambda d: json.loads(d)[0]}.get(path.suffix, bytes.decode)(
            data
        ).lstrip("\0")
    return "TORN"


class Script:
    def __init__(self, seed, world, with_torch):
        rng = random.Random(seed)
        self.world, self.folder, self.every = world, rng.choice(FOLDERS), rng.choice([1, 3, 8, 20])
        self.layout = rng.choice(["in place", "in place", "folders", "numbered", "renamed folder"])
        self.keeps, self.is_atomic = rng.choice([1, 2, 100]), rng.random() < 0.3
        self.deletes_first = self.keeps > 1 and rng.random() < 0.3
        kinds = [kind for kind in SUFFIXES if with_torch or kind != "torch"]
        # Each file has a name, a kind, the ranks that write a version of it, and a pause before it.
        self.files = [
            (
                name,
                rng.choice(kinds),
                rng.choice([[0], [0], range(world)]),
                rng.choice([0, 0, 0.05, 0.7, 1.6]),
            )
            for name in rng.sample(NAMES, rng.randint(1, 3))
        ]
        self.files[0] = (*self.files[0][:3], 0)
        self.open_s = rng.choice([0, 0, 0, 0.4])
        self.log = rng.choice([None, "train.log", f"{self.folder}/log_rank0.txt", "metrics.csv"])
        self.holds_log, self.has_status = rng.random() < 0.5, rng.random() < 0.3
        self.has_set_up, self.has_best = rng.random() < 0.4, rng.random() < 0.3
        self.has_flag = self.folder != "." and rng.random() < 0.4
        self.optimizers = rng.choice([1, 1, 2])

    def place(self, step):
        is_series = self.layout in ("folders", "renamed folder")
        return os.path.normpath(f"{self.folder}/step-{step}" if is_series else self.folder)

    def names(self, step):
        """Each file of a checkpoint, with its kind, its writer and its pause."""
        number = f"-{step}" if self.layout == "numbered" else ""
        return [
            (f"{name}{number}{f'_{rank}' * (len(ranks) > 1)}{SUFFIXES[kind]}", kind, rank, pause_s)
            for name, kind, ranks, pause_s in self.files
            for rank in ranks
        ]

    def outdated(self, step):
        old = step - self.keeps * self.every
        return old if old > 0 and self.layout != "in place" else None

    def saves_best(self, step):
        return self.has_best and step // self.every in (1, 2, 4, 7)

    def shared_disk(self, done):
        """What one disk holds when this many steps are over."""
        disk = (
            {os.path.normpath(f"{self.folder}/tokenizer.json"): content("tokenizer.json", 0)}
            if self.has_set_up
            else {}
        )
        for step in range(self.every, done + 1, self.every):
            disk |= {
                os.path.normpath(f"{self.place(step)}/{n}"): content(n, step) for n, *_ in self.names(step)
            }
            if old := self.outdated(step):
                for name, *_ in self.names(old):
                    del disk[os.path.normpath(f"{self.place(old)}/{name}")]
            if self.saves_best(step):
                disk["top.pkl"] = content("top.pkl", step)
        return disk


def found_on_disk(script):
    files = {str(p): p for p in Path().rglob("*") if p.is_file() and p.suffix not in (".py", ".pyc")}
    loose = (os.path.normpath(script.log or "-"), "where.json")
    return {name: read(path) for name, path in files.items() if name not in loose}


def main():
    seed, steps = map(int, sys.argv[1:3])
    rank, world, with_torch = (
        int(os.environ["RANK"]),
        int(os.environ["WORLD_SIZE"]),
        sys.argv[3:] == ["torch"],
    )
    script = Script(seed, world, with_torch)
    disk = found_on_disk(script)
    start = max([0, *(int(text.split()[0]) for text in disk.values() if text[:1].isdigit())])
    is_right = disk == script.shared_disk(start) or (not start and not disk)
    lines = Path(script.log).read_text().split() if script.log and os.path.exists(script.log) else []
    is_log_behind = script.log and not script.holds_log and start and str(start) not in lines
    print("FOUND", start, "right" if is_right and not is_log_behind else f"WRONG {disk} {lines}", flush=True)
    barrier, step_once = connect(rank, world), stepper(script, with_torch)
    os.makedirs(script.folder, exist_ok=True)
    if script.has_set_up and not rank and not start:
        write(Path(script.folder, "tokenizer.json"), "json", 0)
    held = script.log and script.holds_log and not rank and open(script.log, "a", buffering=1)  # noqa: SIM115
    for step in range(start + 1, steps + 1):
        time.sleep(0.05)
        barrier()
        step_once()
        if script.log and not rank:
            with contextlib.nullcontext(held) if held else open(script.log, "a") as log:
                print(step, file=log)
        if script.has_status and not rank:
            Path("where.json").write_text(json.dumps({"step": step}))
        if step % script.every == 0:
            print("BEGUN", step, time.time(), flush=True)
            save(script, step, rank, barrier)
            barrier()
            print("SAVED", step, time.time(), flush=True)
        while os.path.exists(os.environ.get("EVALUATE_WHILE", "")) and step % script.every == 0:
            time.sleep(0.1)


def save(script, step, rank, barrier):
    def delete_old():
        if (old := script.outdated(step)) and script.layout == "numbered":
            for name in (name for name, _, writer, _ in script.names(old) if writer == rank):
                Path(script.place(old), name).unlink()
        elif old and not rank:
            shutil.rmtree(script.place(old))

    if script.deletes_first:
        delete_old()
    is_renamed = script.layout == "renamed folder"
    folder = Path(f"{script.folder}/draft" if is_renamed else script.place(step))
    folder.mkdir(parents=True, exist_ok=True)
    for name, kind, writer, pause_s in script.names(step):
        if writer == rank:
            time.sleep(pause_s)
            write(draft := folder / f"{name}{'.part' * script.is_atomic}", kind, step, script.open_s)
            draft.rename(folder / name) if script.is_atomic else None
    barrier()
    if is_renamed and not rank:
        folder.rename(script.place(step))
    if not script.deletes_first:
        delete_old()
    if script.saves_best(step) and not rank:
        write(Path("top.pkl"), "pickle", step)


def stepper(script, with_torch):
    if not with_torch:
        import ec2ddp_job

        return ec2ddp_job.step
    import torch

    optimizers = [
        torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1) for _ in range(script.optimizers)
    ]
    return lambda: [optimizer.step() for optimizer in optimizers]


def connect(rank, world):
    """A barrier that does without PyTorch, which takes seconds to import."""
    address, peers = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), []
    # Under torchrun that port is taken. The tests that use it have their nodes on one machine.
    family = socket.AF_UNIX if "TORCHELASTIC_RUN_ID" in os.environ else socket.AF_INET
    address = f"\0{os.environ['EC2DDP_RUN_ID']}" if family == socket.AF_UNIX else address
    if not rank:
        server = socket.socket(family)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(address), server.listen()
        peers = [server.accept()[0] for _ in range(world - 1)]
    while rank and not peers:
        with contextlib.suppress(OSError):
            (peer := socket.socket(family)).connect(address)
            peers = [peer]
        time.sleep(0.05)

    def barrier():
        for peer in peers if rank else ():
            peer.sendall(b".")
        assert all(peer.recv(1) for peer in peers), "a rank has gone"
        for peer in () if rank else peers:
            peer.sendall(b".")

    return barrier


if __name__ == "__main__":
    main()
