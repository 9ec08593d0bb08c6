"""Argument types that refuse values out of range."""

from __future__ import annotations

import argparse
import math
from typing import Callable, TypeVar

Number = TypeVar("Number", int, float)


def _between(kind: type[Number], low: float, high: float, wanted: str) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            value = kind(text)
            if low <= value <= high and math.isfinite(value):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


count = _between(int, 1, 2**31 - 1, "a whole number of 1 or more")
index = _between(int, 0, 2**31 - 1, "a whole number of 0 or more")
port = _between(int, 1, 65535, "a port from 1 to 65535")
fraction = _between(float, 0, 1, "a number from 0 to 1")
rate = _between(float, 0, math.inf, "a number of 0 or more")
