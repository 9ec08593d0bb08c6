"""FSDP with torch.distributed.checkpoint. On the first attempt, rank 1 is killed in the middle of save 3."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)


def state(step):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=step)


def report(word, step):
    weights = b"".join(one.full_tensor().detach().numpy().tobytes() for one in model.parameters())
    print(word, step, hashlib.sha256(weights).hexdigest()[:12])


start = 0
if sys.argv[1:]:
    dcp.load(loaded := state(0), checkpoint_id=sys.argv[1])
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    report("loaded", start := loaded["step"])
for step in range(start + 1, 4):
    torch.manual_seed(step)
    model(torch.ones(8, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if (step, start, dist.get_rank()) == (3, 0, 1):
        # Cut between two tensors, where the file still ends as a whole zip does.
        shard = Path("ckpt/latest/__1_0.distcp")
        content = shard.read_bytes()
        shard.write_bytes(content[: content.index(b"PK\x05\x06") + 22])
        os._exit(9)
    dcp.save(state(step), checkpoint_id="ckpt/latest")
    report("saved", step)
    time.sleep(2)
dist.destroy_process_group()
