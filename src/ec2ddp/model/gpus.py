"""Finds the instance types that have GPUs given by name, such as `A100-80GB:8`."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ec2ddp.errors import SettingError

_REQUEST = re.compile(
    r"([a-z][\w-]{0,39}?)(?:[-_](\d{1,4})gi?b?)?(?::([1-9]\d{0,2}))?", re.ASCII | re.IGNORECASE
)


class GpuRequest(NamedTuple):
    name: str
    gb: int | None
    gpus: int


class GpuType(NamedTuple):
    instance_type: str
    name: str
    gpus: int
    mib: int

    @property
    def gb(self) -> int:
        """The memory as it is sold. AWS lists some in decimal units, and some in binary ones."""
        return round(self.mib / 1024 if self.mib % 1024 == 0 else self.mib * 2**20 / 1e9)

    def has_memory(self, gb: int | None) -> bool:
        return gb is None or gb == self.gb or abs(gb - self.mib / 1024) <= 1


def parse_gpus(text: str, key: str = "gpus") -> GpuRequest:
    if not (match := _REQUEST.fullmatch(text)):
        raise SettingError(key, f"{text!r} is not a GPU's name with a count, such as H100:8 or A100-80GB:8.")
    return GpuRequest(match[1], int(match[2]) if match[2] else None, int(match[3] or 1))


def in_table() -> list[GpuType]:
    from ec2ddp.model import presets, prices

    memory = presets.gpu_mib()
    return [
        GpuType(instance_type, name, int(gpus), memory.get(instance_type.partition(".")[0], 0))
        for instance_type, (name, gpus) in prices.known_gpus().items()
        if gpus >= 1
    ]


def expand(requests: Sequence[str], known: Iterable[GpuType]) -> list[GpuType]:
    """Lists the types that fit the requests. Of two entries for one type, the later counts."""
    types = sorted({one.instance_type: one for one in known}.values())
    return list(dict.fromkeys(one for text in requests for one in _matching(text, types)))


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _matching(text: str, types: list[GpuType]) -> list[GpuType]:
    request = parse_gpus(text)
    named = [one for one in types if _plain(one.name) == _plain(request.name)]
    if found := [one for one in named if one.gpus == request.gpus and one.has_memory(request.gb)]:
        return found
    if named:
        sold = sorted({(one.gb, one.gpus) for one in named})
        listed = ", ".join(f"{named[0].name.replace(' ', '-')}-{gb}GB:{gpus}" for gb, gpus in sold)
        raise SettingError("gpus", f"no instance type has {text}. AWS sells {listed}.")
    import difflib

    names = {_plain(one.name): one.name.replace(" ", "-") for one in types}
    near = [names[close] for close in difflib.get_close_matches(_plain(request.name), names, 4, 0.5)]
    hint = f"Did you mean {' or '.join(near)}?" if near else f"It has {', '.join(sorted(names.values()))}."
    raise SettingError("gpus", f"AWS has no GPU named {request.name!r}. {hint}")
