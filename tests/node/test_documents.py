"""Decoding by declared type, and the one mechanism by which stored formats change."""

import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import ec2ddp
from ec2ddp.core.files.documents import Format
from ec2ddp.errors import DamagedError, NewerFormatError
from ec2ddp.model.prices import Price


@dataclass(frozen=True)
class Order:
    size: int
    price: Price | None = None
    zones: list[str] = field(default_factory=list)


ORDER = Format(
    Order,
    "Order again.",
    lambda first: {**first, "count": first["n"]},
    lambda second: {**second, "size": second["count"]},
)


@pytest.mark.parametrize("stored", [{"n": 2}, {"format": 2, "count": 2}, {"format": 3, "size": 2}])
def test_each_earlier_format_passes_through_the_later_migrations(stored):
    assert ORDER.parse(stored, "it") == Order(2)


def test_a_list_is_a_price_only_where_one_is_declared():
    stored = {"format": 3, "size": 1, "price": [0.5, "a", "b"], "zones": ["x", "y", "z"]}
    assert ORDER.parse(stored, "it") == Order(1, Price(0.5, "a", "b"), ["x", "y", "z"])


def test_a_newer_format_says_to_upgrade_and_is_not_thrown_away_as_a_cache(tmp_path):
    (tmp_path / "order").write_text('{"format": 4}')
    with pytest.raises(NewerFormatError, match="Upgrade ec2ddp"):
        ORDER.read_cache(tmp_path / "order")


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", "null", '{"n": "2"}', '{"n": 2, "zones": 1}', '{"format": 0, "count": 1}', "[" * 10**5],
    ids=lambda text: text[:20],
)
def test_damage_is_not_absence(tmp_path, text):
    assert ORDER.read(tmp_path / "order") is None
    (tmp_path / "order").write_text(text)
    with pytest.raises(DamagedError, match="Order again"):
        ORDER.read(tmp_path / "order")


EVERY_DECLARATION = """
import importlib, inspect, pkgutil, sys, ec2ddp
from ec2ddp.core import codec
for found in pkgutil.walk_packages(ec2ddp.__path__, "ec2ddp."):
    for thing in vars(importlib.import_module(found.name)).values():
        is_operation = inspect.isfunction(thing) and "caller" in thing.__annotations__
        if is_operation or (hasattr(thing, "_fields") and thing.__module__ == found.name):
            list(map(codec._decoder, codec.declared(thing).values()))
            print(thing.__name__)
"""


def test_every_operation_and_message_decodes_under_the_oldest_python_here(tmp_path):
    oldest = [*sorted(Path.home().glob(".pyenv/versions/3.[89].*/bin/python")), shutil.which("python3")][0]
    package = Path(ec2ddp.__file__).parent
    for name in ("core", "node"):
        shutil.copytree(package / name, tmp_path / "ec2ddp" / name)
    shutil.copy(package / "errors.py", tmp_path / "ec2ddp")
    (tmp_path / "ec2ddp/__init__.py").touch()
    seen = subprocess.check_output([oldest, "-S", "-c", EVERY_DECLARATION], cwd=tmp_path, text=True)
    assert {"start_run", "Start", "read_log"} <= set(seen.split())
