"""Who a cluster is shared with. Tags on the door's group hold their keys, so new hosts get them too."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ec2ddp.clusters.providers.ec2.aws import Aws
from ec2ddp.clusters.providers.ec2.record import MAX_TAG_VALUE, as_tags, tags_of
from ec2ddp.errors import UsageError
from ec2ddp.model.guests import Guest

MAX_GUESTS = 10
# A key takes up to three tags. Emptying them frees its place, which needs no right to delete tags.
_PARTS = 3


def _names(place: int) -> list[str]:
    return [f"ec2ddp:guest-{place}-{part}" for part in range(_PARTS)]


def _places(door: Mapping[str, Any] | None) -> list[Guest | None]:
    tags = tags_of(door or {})
    places = []
    for place in range(MAX_GUESTS):
        # AWS trims spaces from the ends of a value, so commas stand for them.
        words = "".join(tags.get(name, "") for name in _names(place)).split(",")
        is_plain = len(words) == 3 and "".join(words).isprintable() and " " not in "".join(words)
        places.append(Guest(" ".join(words[:2]), words[2]) if is_plain else None)
    return places


def listed(door: Mapping[str, Any] | None) -> list[Guest]:
    return [guest for guest in _places(door) if guest]


def rule_mark(guest: Guest) -> str:
    return f"ec2ddp guest {guest.fingerprint}"


def add(aws: Aws, door: Mapping[str, Any], guest: Guest) -> None:
    keys = [one and one.key for one in _places(door)]
    if guest.key not in keys and None not in keys:
        raise UsageError(f"A cluster has at most {MAX_GUESTS} guests. `ec2ddp share --revoke` makes room.")
    place = keys.index(guest.key if guest.key in keys else None)
    _write(aws, door, place, ",".join([*guest.key.split(), guest.comment]))


def remove(aws: Aws, door: Mapping[str, Any], guest: Guest) -> None:
    with contextlib.suppress(ValueError):
        _write(aws, door, _places(door).index(guest), "")


def _write(aws: Aws, door: Mapping[str, Any], place: int, text: str) -> None:
    parts = {name: text[n * MAX_TAG_VALUE :][:MAX_TAG_VALUE] for n, name in enumerate(_names(place))}
    aws.ec2.create_tags(Resources=[door["GroupId"]], Tags=as_tags(parts))
