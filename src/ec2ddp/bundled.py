"""Where infra/ and trainers/ are: inside the package when installed, beside src/ in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE if (_PACKAGE / "infra").is_dir() else _PACKAGE.parents[1]

TRAINERS = _ROOT / "trainers"


def infra(name: str) -> Path:
    return _ROOT / "infra" / name
