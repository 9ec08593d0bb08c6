"""Durations, sizes and money, as people write and read them."""

import re
import time

from ec2ddp.errors import SettingError

MAX_DURATION_S = 366 * 86400
_UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([dhms])"
_CLOCK = re.compile(r"([0-9]{1,5}):([0-5][0-9]):([0-5][0-9])")


def parse_duration(text: str, key: str) -> int:
    """Returns the seconds in `45s`, `1h30m` or `HH:MM:SS`. `key` names the setting in the error."""
    cleaned = str(text).strip().lower()
    if clock := _CLOCK.fullmatch(cleaned):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif re.fullmatch(rf"(?:{_PART}\s*){{1,4}}", cleaned):
        seconds = round(sum(float(count) * _UNIT_S[unit] for count, unit in re.findall(_PART, cleaned)))
    else:
        raise SettingError(key, f"{text!r} is not a duration. Give a unit (45s, 30m, 8h, 2d) or HH:MM:SS.")
    if not 1 <= seconds <= MAX_DURATION_S:
        raise SettingError(key, f"{text!r} is out of range. Give a duration from 1s to 366d.")
    return seconds


def parse_limit(text: str, key: str) -> int | None:
    """Parses a duration, or gives None for `off`."""
    return None if str(text).strip().lower() == "off" else parse_duration(text, key)


def format_duration(seconds: float) -> str:
    """Shows the two largest units: `1h30m`, `45s`."""
    left = max(0, round(seconds))
    parts: list[tuple[int, str]] = []
    for unit, size in _UNIT_S.items():
        count, left = divmod(left, size)
        if count or parts:
            parts.append((count, unit))
    return "".join(f"{count}{unit}" for count, unit in parts[:2] if count) or "0s"


def format_time(epoch_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(epoch_s))


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_usd(amount: float | None, digits: int = 2) -> str:
    return "unknown" if amount is None else f"${amount:,.{digits}f}"


def format_spent(amount: float | None, is_bound: bool) -> str:
    if amount is None:
        return "an unknown amount"
    return f"{'at most' if is_bound else 'about'} {format_usd(amount)}"


def count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"
