"""FSDP2 with `async_save`, as in PyTorch's tutorial. It resumes from the folder with the highest number."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import toy
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
# On GPUs, training has NCCL to itself. Here the saving thread needs a group of its own.
saving_group = dist.new_group(backend="gloo")
model = fully_shard(toy.model(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


done = max((int(folder.name) for folder in Path("checkpoints").glob("*")), default=0)
if done:
    loaded = state()
    dcp.load(loaded, checkpoint_id=f"checkpoints/{done}")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

saving = None
for step in range(done + 1, toy.STEPS + 1):
    toy.loss(model, toy.batch(step)).backward()
    optimizer.step()
    optimizer.zero_grad()
    toy.finish_step(step)
    if step % toy.SAVE_EVERY == 0:
        if saving:
            saving.result()
        saving = dcp.async_save(state(), checkpoint_id=f"checkpoints/{step}", process_group=saving_group)
if saving:
    saving.result()
toy.print_weights(model)
dist.destroy_process_group()
