"""The findings of `doctor`, and its advice for a slow link."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ec2ddp.model.units import count

# DDP sends during the backward pass, which is about this share of a step.
BACKWARD_SHARE = 2 / 3
# Above this share of the full speed, no other method is worth its loss of accuracy.
GOOD_ENOUGH = 0.8


@dataclass(frozen=True)
class Check:
    name: str
    # ok, warning, failed or skipped
    status: str
    detail: str
    fix: str | None = None


def judged(name: str, faults: Sequence[str], status: str, fine: str, fix: str) -> Check:
    """Makes a check with `status` if there are faults, and else one that is ok and says `fine`."""
    more = f"; and {len(faults) - 6} more" if len(faults) > 6 else ""
    return Check(name, status, "; ".join(faults[:6]) + more, fix) if faults else Check(name, "ok", fine)


def advise(model_mb: float, step_ms: float, gbit_per_s: float, ranks: int) -> Check:
    """Recommends a way to sync, for parameters of `model_mb` in fp32 and this bus bandwidth."""
    model_ms = model_mb * 8 / gbit_per_s
    ring_ms = 2 * (ranks - 1) / ranks * model_ms

    def waiting_ms(share_sent: float) -> float:
        return max(0, share_sent * ring_ms - BACKWARD_SHARE * step_ms)

    plain, halved = (step_ms / (step_ms + waiting_ms(share)) for share in (1, 0.5))
    detail = f"DDP would wait about {waiting_ms(1):.0f} ms in each step, and keep {plain:.0%} of the speed"
    if plain >= GOOD_ENOUGH:
        return Check("link", "ok", f"{detail}. Keep DDP")
    if halved >= GOOD_ENOUGH:
        return Check(
            "link", "warning", detail, f"Try DDP's fp16 hook (--hook fp16), which keeps {halved:.0%}."
        )
    steps = math.ceil(ring_ms / 4 / step_ms)
    fix = "Try two-step or gossip (--sync two-step, or ec2ddp_sync.Averaged). "
    expected = f"The link can hide an exchange in {count(steps, 'step')}, and --period auto is the default."
    return Check("link", "warning", detail, fix + expected)
