"""Which account, region and owner the local state of a name belongs to.

Local state goes by the name alone. This keeps another region's cluster from overwriting its keys.
"""

from typing import TYPE_CHECKING, Any

from ec2ddp import state

if TYPE_CHECKING:
    from ec2ddp.providers.ec2.aws import Aws
    from ec2ddp.providers.ec2.record import Label


def load(name: str) -> dict[str, Any]:
    return state.read(state.cluster_folder(name) / "origin.json") or {}


def save(aws: "Aws", label: "Label") -> None:
    state.adopted_mark(label.name).unlink(missing_ok=True)
    origin = {"account": aws.caller[0], "region": aws.region, "owner": label.owner, "profile": aws.profile}
    state.write(state.cluster_folder(label.name) / "origin.json", origin)


def elsewhere(aws: "Aws", label: "Label") -> str | None:
    """Where this machine's cluster of the name is, if it is not the one in question."""
    origin = load(label.name)
    if not origin or (origin["account"], origin["region"], origin["owner"]) == (
        aws.caller[0],
        aws.region,
        label.owner,
    ):
        return None
    return f"account {origin['account']}, {origin['region']}, owner {origin['owner']}"
