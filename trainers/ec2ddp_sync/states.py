"""The versions of what `Averaged` keeps in a `state_dict`."""

from __future__ import annotations

from typing import Any, Mapping

from ec2ddp_sync.pacing import SHORTEST_AUTO_PERIOD
from ec2ddp_sync.settings import Settings

FORMAT = 2


def upgraded(state: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The state in today's format. `given` holds the options of the run, of which format 1 kept few."""
    if state["format"] > FORMAT:
        raise RuntimeError("That state is of a newer ec2ddp_sync. Upgrade ec2ddp to load it.")
    if state["format"] == FORMAT:
        return state
    # Format 1 had no outer step, and sent the whole model at once, by default a period before its blend.
    method, compress, blend, *place = state["kind"]
    asked, delay = given.get("period", "auto"), given.get("delay")
    known = state["period"] if asked == "auto" else asked
    period = known or SHORTEST_AUTO_PERIOD
    settings = Settings(method, asked, delay, compress, "none", blend=blend)
    settings = settings._replace(warmup=given.get("warmup", state["first_step"]), alpha=given.get("alpha", 1))
    exchange = {"count": state["exchanges"], "known": state["known"], "arrived": state["arrived"]}
    return {
        **{name: state[name] for name in ("steps", "exchanges", "bytes_sent", "first_step")},
        "format": FORMAT,
        "settings": settings._asdict(),
        "place": place if known else None,
        "schedule": [period, 1, period if delay is None else delay],
        "is_measured": bool(known),
        "fragments": [] if state["arrived"] is None else [exchange],
    }
