"""FSDP2 that prints a digest of its weights at each step, and writes a checkpoint at SIGTERM.

The first attempt trains until something ends it. One that finds a checkpoint takes three more steps.
"""

import argparse
import hashlib
import os
import signal
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--save-at", type=int, help="write a checkpoint after this step too")
parser.add_argument("--crash-on", default="", help="rank 1 of the first attempt dies once this file exists")
args = parser.parse_args()
told_to_end = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: told_to_end.set())

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64)).to(device)
fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
is_resumed, step = os.path.exists("ckpt/.metadata"), 0


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=step)


def report():
    weights = b"".join(one.full_tensor().detach().cpu().numpy().tobytes() for one in model.parameters())
    if dist.get_rank() == 0:
        digest = hashlib.sha256(weights).hexdigest()[:12]
        print(f"{'resumed' if is_resumed else 'first'} attempt, step {step}: {digest}")


if is_resumed:
    dcp.load(loaded := state(), checkpoint_id="ckpt")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    step = loaded["step"]
    report()
for _ in range(3 if is_resumed else 10_000):
    step += 1
    torch.manual_seed(2 * step + dist.get_rank())
    model(torch.randn(8, 64).to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    report()
    if dist.get_rank() == 1 and not is_resumed and os.path.exists(args.crash_on):
        os._exit(9)
    dist.all_reduce(must_end := torch.tensor(int(told_to_end.is_set()), device=device))
    if must_end or step == args.save_at:
        dcp.save(state(), checkpoint_id="ckpt")
    if must_end:
        break
    time.sleep(0.2)
dist.destroy_process_group()
