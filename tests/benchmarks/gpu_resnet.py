"""The `resnet` trainer on one GPU, against the same model stepped as one compiled CUDA graph.

python -m tests.benchmarks.gpu_resnet
"""

import contextlib
import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch

from tests.benchmarks.timing import medians, row, timed

TRAINERS = Path(__file__).parents[2] / "trainers"
BATCH, STEPS, ROUNDS = 128, 780, 3
# As often as in an epoch of CIFAR-10.
EVALUATE_EVERY = 390


def trainer():
    """Samples a second as the trainer reports them, after its first report."""
    flags = f"--data synthetic --max-steps {STEPS} --eval-every {EVALUATE_EVERY} --save-every {STEPS}"
    sys.argv = ["resnet.py", *flags.split()]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        os.chdir(folder)
        runpy.run_path(str(TRAINERS / "resnet.py"), run_name="__main__")
        first, *_, last = map(json.loads, Path("metrics.jsonl").read_text().splitlines())
        os.chdir(TRAINERS)
    print(f"The first {first['step']} steps took {first['seconds']:.1f} s", file=sys.stderr)
    return BATCH * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def one_graph():
    """Both passes and the optimizer in one graph, on a batch that never changes. Returns its measure."""
    from trainkit.models import SHAPES, ResNet

    torch.backends.cudnn.benchmark = True
    model = ResNet(SHAPES["resnet18"], 10).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    inputs = torch.randn(BATCH, 3, 32, 32, device="cuda").contiguous(memory_format=torch.channels_last)
    labels = torch.randint(10, (BATCH,), device="cuda")

    @torch.compile
    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            return torch.nn.functional.cross_entropy(model(inputs), labels)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(keeps_alive=step):
        for _ in range(STEPS):
            graph.replay()
        torch.cuda.synchronize()

    return lambda: BATCH * STEPS / timed(replay)


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    sys.path.insert(0, str(TRAINERS))
    rates = medians({"trainer": trainer, "reference": one_graph()}, ROUNDS)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    row("Samples a second", rates["trainer"], "one graph", rates["reference"], at_least=0.9, unit="")


if __name__ == "__main__":
    main()
