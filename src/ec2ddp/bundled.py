"""Where infra/ and trainers/ are: inside the package when installed, beside src/ in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_ROOT = PACKAGE if (PACKAGE / "infra").is_dir() else PACKAGE.parents[1]

TRAINERS = _ROOT / "trainers"


def infra(name: str) -> Path:
    return _ROOT / "infra" / name
