"""Prices that need no network: the table in infra/, and a refreshed copy in local state."""

import csv
import functools
import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ec2ddp import bundled, state
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.files.text import read_text
from ec2ddp.errors import DamagedError


@dataclass(frozen=True)
class Price:
    usd: float
    source: str
    date: str


@dataclass(frozen=True)
class Offer:
    """One row of the table."""

    instance_type: str
    price: Price
    gpus: float
    gpu_name: str
    offered: bool
    region: str = ""


def refreshed_table() -> Path:
    return state.home() / "prices.csv"


def _rows() -> dict[tuple[str, str], dict[str, str]]:
    """Reads the shipped and the refreshed table, and keeps the newer of two rows."""
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for path in filter(Path.exists, (bundled.infra("prices.csv"), refreshed_table())):
        table = read_text(path)
        if not table.endswith("\n") or not all(row.get("offered") for row in _parse(table)):
            raise DamagedError(f"{path} is damaged. Delete it. `ec2ddp cost --refresh` writes it anew.")
        for row in _parse(table):
            key = (row["region"], row["instance_type"])
            if key not in rows or row["source_date"] >= rows[key]["source_date"]:
                rows[key] = row
    return rows


@functools.cache
def _parse(table: str) -> list[dict[str, str]]:
    return list(csv.DictReader(table.splitlines()))


def offers(region: str) -> dict[str, Offer]:
    return {
        name: Offer(
            name,
            Price(float(row["on_demand_usd_per_hour"]), row["source"], row["source_date"]),
            float(row["gpus"]),
            row["gpu_name"],
            row["offered"] == "yes",
            region,
        )
        for (where, name), row in _rows().items()
        if where == region
    }


def known_types() -> list[str]:
    return sorted({name for _, name in _rows()})


def known_gpus() -> dict[str, tuple[str, float]]:
    """Each type's GPU, and how many it has."""
    return {name: (row["gpu_name"], float(row["gpus"])) for (_, name), row in _rows().items()}


def store_refreshed(region: str, found: Mapping[str, Price], offered: Iterable[str]) -> Path:
    rows, on_offer = _rows(), set(offered)
    specs = {name: row for (_, name), row in rows.items()}
    for name, price in found.items():
        rows[region, name] = specs[name] | {
            "region": region,
            "on_demand_usd_per_hour": str(price.usd),
            "source_date": price.date,
            "source": price.source,
            "offered": "yes" if name in on_offer else "no",
        }
    text = io.StringIO()
    writer = csv.DictWriter(text, list(next(iter(rows.values()))), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows.values())
    write_text(refreshed_table(), text.getvalue())
    return refreshed_table()


@functools.cache
def _extras() -> Any:
    return json.loads(bundled.infra("extra-prices.json").read_bytes())


def gp3_gb_month(region: str) -> Price | None:
    gp3 = _extras()["gp3_gb_month"]
    return Price(gp3["usd"][region], gp3["source"], gp3["date"]) if region in gp3["usd"] else None


def public_address_hour() -> Price:
    return Price(**_extras()["public_ipv4_hour"])


def on_demand(region: str, instance_type: str) -> Price | None:
    offer = offers(region).get(instance_type)
    return offer.price if offer else None
