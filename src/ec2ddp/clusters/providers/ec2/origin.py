"""Which account, region and owner the local state of a name belongs to.

Local state goes by the name alone. This keeps another region's cluster from overwriting its keys.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ec2ddp import state
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.core.files.documents import Format, write_text
from ec2ddp.errors import DamagedError

if TYPE_CHECKING:
    from ec2ddp.clusters.providers.ec2.aws import Aws
    from ec2ddp.clusters.providers.ec2.record import Label


@dataclass(frozen=True)
class Origin:
    account: str | None = None
    region: str | None = None
    owner: str | None = None
    profile: str | None = None


_ORIGIN = Format(
    Origin,
    "It says where a cluster is, which may still be billing. Find that with `ec2ddp ls --all-regions`, and "
    "give this command its --region and --profile. If it is nowhere, delete the file's folder.",
)


def recall(name: str) -> tuple[Origin, DamagedError | None]:
    """Return a name's origin. If its file is damaged, return what the cache knows, and the error."""
    try:
        return _ORIGIN.read(state.origin_file(name)) or Origin(), None
    except DamagedError as damage:
        cached = cluster_file.load(name)
        return Origin(None, cached.region, cached.owner) if cached else Origin(), damage


def save(aws: "Aws", label: "Label") -> None:
    state.adopted_mark(label.name).unlink(missing_ok=True)
    state.last_store(label.name).unlink(missing_ok=True)
    write_text(state.caller(label.name), aws.caller[1])
    _ORIGIN.write(state.origin_file(label.name), Origin(aws.caller[0], aws.region, label.owner, aws.profile))


def elsewhere(aws: "Aws", label: "Label") -> str | None:
    """Say where this machine's cluster of the name is, if it is not the one in question."""
    own = recall(label.name)[0]
    if not own.account or own == Origin(aws.caller[0], aws.region, label.owner, own.profile):
        return None
    return f"account {own.account}, {own.region}, owner {own.owner}"
