"""Live prices: the Pricing API where it is allowed, and the spot market."""

import datetime
import json
import math
from collections.abc import Collection, Mapping

from botocore.exceptions import BotoCoreError, ClientError

from ec2ddp.clusters.providers.ec2 import catalog
from ec2ddp.clusters.providers.ec2.aws import Aws, explained
from ec2ddp.core import parallel
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model import prices
from ec2ddp.model.prices import Price

# The Pricing API answers for every region, but is served from few.
_ENDPOINT_REGION = "us-east-1"
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}
_REFRESHED_AT_ONCE = 5


def _today() -> str:
    return datetime.date.today().isoformat()


def _only_price(aws: Aws, terms: dict[str, str], patient: bool = False) -> Price | None:
    """Ask the Pricing API. An answer counts only if it is one price above zero."""
    client = (aws.client if patient else aws.optional)("pricing", _ENDPOINT_REGION)
    wanted = [
        {"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in {**terms, "regionCode": aws.region}.items()
    ]
    products = client.get_products(ServiceCode="AmazonEC2", Filters=wanted)["PriceList"]
    try:
        found = {
            float(dimension["pricePerUnit"]["USD"])
            for product in map(json.loads, products)
            for term in product["terms"]["OnDemand"].values()
            for dimension in term["priceDimensions"].values()
        }
    except (KeyError, ValueError):
        return None
    if len(found) == 1 and 0 < min(found) < math.inf:
        return Price(min(found), "AWS Pricing API", _today())
    return None


def _if_allowed(aws: Aws, terms: dict[str, str]) -> Price | None:
    try:
        return _only_price(aws, terms)
    except (ClientError, BotoCoreError):
        return None


def on_demand(aws: Aws, instance_type: str) -> Price | None:
    live = _if_allowed(aws, {"instanceType": instance_type, **_PLAIN_LINUX})
    return live or prices.on_demand(aws.region, instance_type)


def gp3(aws: Aws) -> Price | None:
    live = _if_allowed(aws, {"productFamily": "Storage", "volumeApiName": "gp3"})
    return live or prices.gp3_gb_month(aws.region)


def spot(aws: Aws, instance_type: str, zones: Collection[str] = ()) -> Price | None:
    return dearest(spot_history(aws, [instance_type]), zones).get(instance_type)


def spot_history(aws: Aws, types: list[str]) -> dict[tuple[str, str], float]:
    """Return the current price of each type in each zone."""
    if not types:  # No types would mean all.
        return {}
    try:
        history = aws.listed(
            "describe_spot_price_history",
            "SpotPriceHistory",
            InstanceTypes=types,
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.datetime.now(datetime.timezone.utc),
        )
    except (ClientError, BotoCoreError):
        return {}
    history.sort(key=lambda row: row["Timestamp"])
    return {(row["InstanceType"], row["AvailabilityZone"]): float(row["SpotPrice"]) for row in history}


def dearest(current: Mapping[tuple[str, str], float], zones: Collection[str] = ()) -> dict[str, Price]:
    """Return each type's highest price in the zones, so that an estimate holds wherever nodes land."""
    dearest_last = sorted((usd, name) for (name, zone), usd in current.items() if not zones or zone in zones)
    return {name: Price(usd, "AWS spot market", _today()) for usd, name in dearest_last}


@explained()
def refresh_table(aws: Aws) -> tuple[int, str]:
    """Ask for every type in the table. Returns how many prices there were, and where they are kept."""
    names = prices.known_types()
    found: dict[str, Price] = {}
    for start in range(0, len(names), _REFRESHED_AT_ONCE):
        batch = names[start : start + _REFRESHED_AT_ONCE]
        answers = parallel.each(
            lambda name: _only_price(aws, {"instanceType": name, **_PLAIN_LINUX}, True), batch
        )
        found |= {name: price for name, price in zip(batch, answers, strict=True) if price}
    if not found:
        raise Ec2ddpError(f"The Pricing API has no prices for {aws.region}. Check the region's name.")
    return len(found), str(prices.store_refreshed(aws.region, found, catalog.zones_offering(aws, found)))
