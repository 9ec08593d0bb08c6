"""Which of a failed run's many errors is the cause, and which only followed from it."""

from __future__ import annotations

import re
import signal
from typing import Any

TAIL_LINES = 25

# What a healthy rank prints when a peer has gone.
_CONSEQUENCE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exit|ncclRemoteError|ncclSystemError"
    r"|Socket Timeout|[Tt]imed out (waiting|after)|collective operation timeout|DistNetworkError"
    r"|DistStoreError|Connection was likely closed|SignalException|is killed by signal: Terminated"
    r"|ChildFailedError|KeyboardInterrupt"
)


def first_real_error(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """`reports` are in the order in which the head heard of them. No two nodes' clocks are compared."""

    def suspicion(report: dict[str, Any]) -> tuple[bool, ...]:
        last_error = report["tail"].rpartition("Traceback (most recent call last)")[2]
        # A rank that has printed its traceback may still be exiting when it is signalled.
        crashed = "Traceback (most recent call last)" in report["tail"] and last_error.count("\n") < 200
        failed = bool(report["status"]) and (report["on_its_own"] or crashed)
        follows = bool(_CONSEQUENCE.search(last_error[-3000:]))
        return (failed, not follows, report["on_its_own"], report["rank"] is not None)

    cause = max(reports, key=suspicion)
    status = cause["status"] if cause["on_its_own"] else 1
    where = cause["node"] if cause["rank"] is None else f"rank {cause['rank']} on {cause['node']}"
    return {
        "state": "failed",
        "exit_code": status or 1,
        "reason": f"{where} {_how(status)}",
        "node": cause["node"],
        "rank": cause["rank"],
        "tail": "\n".join(line[:500] for line in cause["tail"].splitlines()[-TAIL_LINES:]),
    }


def _how(status: int) -> str:
    if status - 128 not in set(signal.Signals):
        return f"exited with status {status}"
    name = signal.Signals(status - 128).name
    return f"was killed by {name}" + (", which often means out of memory" if name == "SIGKILL" else "")
