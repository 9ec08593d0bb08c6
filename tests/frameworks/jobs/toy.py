"""What the scripts share: made-up data, a small model, and the lines that the tests read."""

import hashlib
import os
import time

import torch
from torch.distributed.tensor import DTensor

STEPS, SAVE_EVERY, BATCH = 40, 10, 4
# While this file exists, steps are as slow as a real model's, and the job stops after the step that it names.
BRAKE, SLOW_STEP_S = os.environ.get("BRAKE", "/tmp/brake"), 0.25


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16))


def batch(step):
    seed = 1000 * step + int(os.environ["RANK"])
    return torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(seed))


def loss(network, inputs):
    return (network(inputs) - inputs.flip(1)).square().mean()


def finish_step(step):
    print(f"finished step {step}\n", end="", flush=True)
    if os.path.exists(BRAKE):
        with open(BRAKE) as file:
            is_last = step == int(file.read())
        time.sleep(3600 if is_last else SLOW_STEP_S)


def print_weights(network):
    digest = hashlib.sha256()
    for weight in network.parameters():
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        digest.update(whole.detach().numpy().tobytes())
    print(f"weights {digest.hexdigest()}\n", end="", flush=True)
