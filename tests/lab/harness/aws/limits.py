"""Quotas, capacity and reservations: whether more instances may run."""

import re
from collections import Counter

from tests.lab.harness.aws.catalog import vcpus
from tests.lab.harness.aws.wire import require

DEFAULT_QUOTA = 10_000
QUOTA_NAMES = {
    "L-DB2E81BA": "Running On-Demand G and VT instances",
    "L-417A185B": "Running On-Demand P instances",
    "L-1216C47A": "Running On-Demand Standard (A, C, D, H, I, M, R, T, Z) instances",
    "L-3819A6DF": "All G and VT Spot Instance Requests",
    "L-7212CCBC": "All P Spot Instance Requests",
    "L-34B43A08": "All Standard (A, C, D, H, I, M, R, T, Z) Spot Instance Requests",
}


def quota_code(facts):
    name = facts["InstanceType"]
    family = 0 if re.match("g|vt", name) else 1 if name.startswith("p") else 2
    return list(QUOTA_NAMES)[family + (3 if facts["InstanceLifecycle"] == "spot" else 0)]


def quota(account, code, region_name):
    return account.quotas.get((code, region_name), account.quotas.get((code, None), DEFAULT_QUOTA))


def check_room(region, wanted):
    """`wanted` holds the facts of each instance that is about to run."""
    account = region.account
    everything = [*wanted, *(instance.facts for instance in region.running_instances())]
    used, placed = Counter(), Counter()
    for facts in everything:
        used[quota_code(facts)] += vcpus(facts["InstanceType"])
        placed[pool(facts)] += 1
        placed[pool(facts), facts["InstanceLifecycle"]] += 1
    for facts in wanted:
        limit = quota(account, quota_code(facts), region.name)
        code = "MaxSpotInstanceCountExceeded" if facts["InstanceLifecycle"] == "spot" else "VcpuLimitExceeded"
        message = f"You have requested more vCPU capacity than your current vCPU limit of {limit} allows."
        require(used[quota_code(facts)] <= limit, code, message)
        if reservation := region.reservations.get(pool(facts)):
            fits = placed[pool(facts)] <= reservation["TotalInstanceCount"]
            require(fits, "ReservationCapacityExceeded", "The reservation does not have enough capacity.")
            continue
        name, zone = pool(facts)
        message = f"We currently do not have sufficient {name} capacity in the zone you requested ({zone})."
        counted = [((), placed[name, zone])]
        counted += [(("spot",), placed[(name, zone), "spot"])] if facts["InstanceLifecycle"] == "spot" else []
        for market, running in counted:
            keys = [(name, where, *market) for where in (zone, region.name, "*")]
            stock = next((account.capacity[key] for key in keys if key in account.capacity), None)
            require(stock is None or running <= stock, "InsufficientInstanceCapacity", message)


def pool(facts):
    return facts["CapacityReservationId"] or (facts["InstanceType"], facts["Placement"]["AvailabilityZone"])
