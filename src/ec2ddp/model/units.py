"""Durations, sizes and money, as people write and read them."""

import contextlib
import datetime
import re
import time

from ec2ddp.core.formatting import UNIT_S, format_duration as format_duration, format_usd as format_usd
from ec2ddp.errors import SettingError

MAX_DURATION_S = 366 * 86400
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([dhms])"
_TIME_OF_DAY = re.compile(r"([0-9]{1,2})(?::([0-5][0-9]))?\s*([ap]m)?")
_CLOCK = re.compile(r"([0-9]{1,5}):([0-5][0-9]):([0-5][0-9])")


def parse_duration(text: str, key: str) -> int:
    """Returns the seconds in `45s`, `1h30m` or `HH:MM:SS`. `key` names the setting in the error."""
    cleaned = str(text).strip().lower()
    if clock := _CLOCK.fullmatch(cleaned):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif re.fullmatch(rf"(?:{_PART}\s*){{1,4}}", cleaned):
        seconds = round(sum(float(count) * UNIT_S[unit] for count, unit in re.findall(_PART, cleaned)))
    else:
        raise SettingError(key, f"{text!r} is not a duration. Give a unit (45s, 30m, 8h, 2d) or HH:MM:SS.")
    if not 1 <= seconds <= MAX_DURATION_S:
        raise SettingError(key, f"{text!r} is out of range. Give a duration from 1s to 366d.")
    return seconds


def parse_limit(text: str, key: str) -> int | None:
    """Parses a duration, or gives None for `off`."""
    return None if str(text).strip().lower() == "off" else parse_duration(text, key)


def parse_moment(text: str, key: str) -> int:
    """Returns the epoch time of `08:00`, `8am`, `2027-01-31 08:00`, `12h` from now, or `@EPOCH`.

    Without an offset, times are in this machine's zone. A time of day is the next such time.
    """
    cleaned, now = text.strip().lower(), time.time()
    if re.fullmatch(r"@[0-9]{1,10}", cleaned):
        return int(cleaned[1:])
    if _CLOCK.fullmatch(cleaned):
        raise SettingError(key, f"{text!r} could be a time of day or a duration. Write it as 08:00 or 8h.")
    if re.fullmatch(rf"(?:{_PART}\s*)+", cleaned):
        return int(now) + parse_duration(cleaned, key)
    with contextlib.suppress(ValueError, OverflowError):
        if (clock := _TIME_OF_DAY.fullmatch(cleaned)) and (
            1 <= int(clock[1]) <= 12 if clock[3] else clock[2]
        ):
            hour = int(clock[1]) % 12 + 12 * (clock[3] == "pm") if clock[3] else int(clock[1])
            today = datetime.datetime.combine(
                datetime.date.fromtimestamp(now), datetime.time(hour, int(clock[2] or 0))
            )
            # By the calendar, for a night on which the clocks change is not 24 hours long.
            return int((today + datetime.timedelta(days=today.timestamp() <= now)).timestamp())
        if re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ t][0-9]{2}:", cleaned):
            return int(datetime.datetime.fromisoformat(cleaned.upper().replace("Z", "+00:00")).timestamp())
    raise SettingError(key, f"{text!r} is no time. Give one such as 08:00, '2027-01-31 08:00' or 12h.")


def format_time(epoch_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(epoch_s))


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_spent(amount: float | None, is_bound: bool) -> str:
    if amount is None:
        return "an unknown amount"
    return f"{'at most' if is_bound else 'about'} {format_usd(amount)}"


def count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"
