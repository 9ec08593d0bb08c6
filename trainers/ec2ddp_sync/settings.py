"""The options of `Averaged`, their defaults and their checks."""

from __future__ import annotations

import math
from typing import Any, Literal, Mapping, NamedTuple

from ec2ddp_sync.compression import BYTES_PER_NUMBER

OUTER_RULES = ("orthogonal", "nesterov", "none")
# The settings of Gossip-2Steps-SGD. It has no gossip, where half-way is the peer's natural share.
PUBLISHED_PERIOD, PUBLISHED_ALPHA = 40, {"two-step": 0.35, "gossip": 0.5}


class Settings(NamedTuple):
    """docs/gossip.md gives the measurements behind these defaults."""

    method: str = "two-step"
    period: int | Literal["auto"] = "auto"
    delay: int | None = None
    compress: str = "int8"
    outer: str = "orthogonal"
    outer_lr: float = 1.0
    outer_momentum: float = 0.65
    warmup: int = 0
    alpha: float = 1.0
    blend: str = "mean"


def with_defaults(given: Mapping[str, Any]) -> Settings:
    """Raises a ValueError whose text is the rule that is broken."""
    implied: dict[str, Any] = {}
    if given.get("blend") == "published":
        period, alpha = (
            given.get("period", PUBLISHED_PERIOD),
            PUBLISHED_ALPHA.get(Settings(**given).method, 1),
        )
        implied = {"period": period, "delay": period, "alpha": alpha, "compress": "none", "outer": "none"}
    # A weak blend would not undo what an outer step adds to the nodes' distance.
    elif given.get("period") == 1 or given.get("alpha", 1) < 1:
        implied = {} if given.keys() & {"outer_lr", "outer_momentum"} else {"outer": "none"}
    chosen = Settings(**{**implied, **given})
    fixed = chosen.period if isinstance(chosen.period, int) else 0
    rules = {
        'method is "gossip" or "two-step"': chosen.method in PUBLISHED_ALPHA,
        'period is "auto" or a number of steps': fixed >= 1 or chosen.period == "auto",
        'compress is "none", "bf16" or "int8"': chosen.compress in BYTES_PER_NUMBER,
        'outer is "orthogonal", "nesterov" or "none"': chosen.outer in OUTER_RULES,
        "outer_lr is above 0": 0 < chosen.outer_lr < math.inf,
        "outer_momentum is at least 0, and below 1": 0 <= chosen.outer_momentum < 1,
        "warmup is a number of steps": chosen.warmup >= 0,
        "alpha is from 0 to 1": 0 <= chosen.alpha <= 1,
        'blend is "mean" or "published"': chosen.blend in ("mean", "published"),
        "the published blend needs a fixed period, and neither compress nor outer": chosen.blend
        != "published"
        or (fixed and chosen.compress == chosen.outer == "none"),
        "outer_lr and outer_momentum need an outer step": chosen.outer != "none"
        or not given.keys() & {"outer_lr", "outer_momentum"},
        "delay needs a fixed period, and is at most the period": "delay" not in given
        or (fixed and 0 <= given["delay"] <= fixed),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(rule)
    return chosen
