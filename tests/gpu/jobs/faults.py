"""`faults.py FAULT RANK`: an ordinary DDP loop, in which that rank meets that fault at the fourth step."""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def stall():
    time.sleep(3600)


fault, culprit = sys.argv[1], int(sys.argv[2])
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
timeout = timedelta(seconds=20 if fault == "late" else 600)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1, 9):
    inputs, labels = torch.randn(32, 8, device=device), torch.randint(4, (32,), device=device)
    if (step, dist.get_rank()) == (4, culprit):
        if fault == "memory":
            torch.empty(2**48, device=device)
        elif fault == "label":
            labels += 4
        else:
            stall()
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.3f}")
dist.destroy_process_group()
