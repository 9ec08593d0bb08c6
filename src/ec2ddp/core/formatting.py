"""Durations and money as people read them, on the laptop and on the hosts."""

from __future__ import annotations

UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def format_duration(seconds: float) -> str:
    """Shows the two largest units: `1h30m`, `45s`."""
    left = max(0, round(seconds))
    parts: list[tuple[int, str]] = []
    for unit, size in UNIT_S.items():
        count, left = divmod(left, size)
        if count or parts:
            parts.append((count, unit))
    return "".join(f"{count}{unit}" for count, unit in parts[:2] if count) or "0s"


def format_usd(amount: float | None, digits: int = 2) -> str:
    return "unknown" if amount is None else f"${amount:,.{digits}f}"
