"""Runs the checks of scripts/smoke-gpu side by side, each on a local cluster of its own."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpu.checks import CHECKS
from tests.gpu.cluster import Cluster, command

DESCRIBE = """import torch
if torch.cuda.is_available():
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, NCCL {nccl}")
"""
# Every rank holds some of the GPU's memory for itself, whatever it trains.
MOST_JOBS = 8


def why_left_out(check, gpu):
    if check.needs_gpu and not gpu:
        return "it needs a GPU"
    missing = [name for name in check.modules if not importlib.util.find_spec(name)]
    return f"it needs {' and '.join(missing)}" if missing else None


def carry_out(name, gpu, logs):
    """Run one check and print its verdict. True if it has passed."""
    began, log, problem = time.monotonic(), logs / f"{name}.log", ""
    with tempfile.TemporaryDirectory(prefix="smoke-gpu-") as folder, log.open("w") as transcript:
        try:
            with Cluster(Path(folder), bool(gpu), CHECKS[name].nodes, transcript) as cluster:
                CHECKS[name].run(cluster)
        except Exception as error:
            traceback.print_exc(file=transcript)
            problem = f"\n    {error!s:.600}\n    See {log}"
    verdict = "FAILED" if problem else "passed"
    print(f"{verdict:9}{name} ({time.monotonic() - began:.0f} s){problem}\n", end="", flush=True)
    return not problem


def main():
    parser = argparse.ArgumentParser(prog="smoke-gpu", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(CHECKS)}")
    parser.add_argument("--jobs", type=int, help="checks at a time (default: one for every two cores)")
    parser.add_argument("--logs", type=Path, help="keep every check's commands and output in this folder")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.checks if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]}. Choose from {', '.join(CHECKS)}")
    if not command() or not importlib.util.find_spec("torch"):
        sys.exit(f"{sys.executable} lacks ec2ddp or PyTorch. Run scripts/setup, or set PYTHON.")
    gpu = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True).strip()
    print(f"On {gpu}" if gpu else "PyTorch sees no GPU, so the checks run on CPUs with Gloo.", flush=True)

    reasons = {name: why_left_out(CHECKS[name], gpu) for name in args.checks or CHECKS}
    chosen = [name for name, reason in reasons.items() if not reason]
    logs = args.logs or Path(tempfile.mkdtemp(prefix="smoke-gpu-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    pool = ThreadPoolExecutor(max(1, args.jobs or min(MOST_JOBS, os.cpu_count() // 2)))
    try:
        passed = list(pool.map(lambda name: carry_out(name, gpu, logs), chosen))
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, the checks under way still remove their clusters.
    for name, reason in reasons.items():
        if reason:
            print(f"left out {name}: {reason}")
    print(f"{sum(passed)} passed, {passed.count(False)} failed, {len(reasons) - len(chosen)} left out.")
    if all(passed) and not args.logs:
        shutil.rmtree(logs)
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
