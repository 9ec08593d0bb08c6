"""Finds clusters: all of them, or the provider of one name. Nothing else asks for a cluster's kind."""

import contextlib
import functools
from collections.abc import Callable

from ec2ddp import state
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.clusters.providers.adopted import Hosts, Local
from ec2ddp.clusters.providers.ec2 import origin
from ec2ddp.clusters.providers.protocol import Provider
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.core.store.aws_session import has_aws_credentials
from ec2ddp.errors import DamagedError, Ec2ddpError, NoClusterError, SettingError, UsageError
from ec2ddp.model.cluster import Cluster
from ec2ddp.remote.session import Session
from ec2ddp.settings.cluster import DEFAULT_TARGET, FALLBACK_REGION, ClusterSpec, Target

_ADOPTING: dict[str | None, Callable[[str, Console], Provider]] = {"local": Local, "hosts": Hosts}


def _current_kind(name: str) -> str | None:
    if state.origin_file(name).exists():
        return "ec2"
    return cluster.provider if (cluster := cluster_file.load(name)) else None


def remembered(target: Target) -> Cluster | None:
    """Return this machine's record of the cluster if it fits the target, which spares a call to AWS."""
    cluster = cluster_file.load(target.name)
    if not (cluster and cluster.is_metered):
        return cluster
    is_in_region = not target.region or cluster.region in target.regions
    return cluster if is_in_region and target.owner in (None, cluster.owner) else None


def find_cluster(target: Target, console: Console) -> Cluster:
    """Return the remembered cluster, or else the one that the provider finds."""
    if cluster := remembered(target):
        return cluster
    try:
        provider = for_existing(target, console)
        if cluster := provider.find():
            return cluster
    except Ec2ddpError as error:
        if state.cluster_folder(target.name).exists() or has_aws_credentials(target.profile):
            raise
        absent = f"This machine has no cluster {target.name!r}; `ec2ddp up` makes one."
        raise Ec2ddpError(f"{absent}\nAWS could not be asked: {error}") from None
    raise NoClusterError(
        f"There is no cluster {target.name!r}{provider.whereabouts()} `ec2ddp up` makes one."
    )


def session_and_provider(
    cluster: Cluster, target: Target, console: Console
) -> tuple[Session, Callable[[], Provider]]:
    """Return a session with the cluster, and its provider, which is slow to load and so made on first use."""
    provider = functools.cache(lambda: for_existing(target, console))
    session = Session(cluster, (lambda: provider().admit()) if cluster.hosts else None, profile_of(target))
    if cluster.is_metered or cluster.store:
        session.owner = functools.cache(lambda: _caller(cluster, target))
    return session, provider


def _caller(cluster: Cluster, target: Target) -> str | None:
    """This person's name in the account, which is remembered from `up` or from joining as a guest."""
    if not target.profile and (path := state.caller(target.name)).exists():
        return path.read_text()
    from ec2ddp.clusters.providers.ec2.aws import Aws, explained

    with contextlib.suppress(Ec2ddpError), explained():
        return Aws(cluster.region or FALLBACK_REGION, profile_of(target)).caller[1]
    return None


def for_existing(target: Target, console: Console) -> Provider:
    kind = _current_kind(target.name)
    if kind in _ADOPTING and not target.owner:
        return _ADOPTING[kind](target.name, console)
    # Someone who has only ever used this name without AWS is not asked for credentials.
    if not kind and state.adopted_mark(target.name).exists() and not has_aws_credentials(target.profile):
        return Local(target.name, console)
    return _ec2(target, console, None)


def for_up(target: Target, spec: ClusterSpec, console: Console) -> Provider:
    current = _current_kind(target.name)
    wanted = "local" if spec.local else "hosts" if spec.hosts else current or "ec2"
    if current and current != wanted:
        raise UsageError(
            f"{target.name!r} is already a cluster of another kind ({current}). "
            "Choose another --name, or run `ec2ddp down` first."
        )
    if wanted == "ec2":
        return _ec2(target, console, spec.preset)
    if spec.ec2_settings and not (spec.local or spec.hosts):
        raise SettingError(spec.ec2_settings[0], f"{target.name!r} is not on EC2. Run `ec2ddp down` first.")
    if spec.ec2_settings:
        console.say(f"Not on EC2, so these have no effect: {', '.join(spec.ec2_settings)}")
    return _ADOPTING[wanted](target.name, console)


def only_the_store(target: Target) -> Cluster | None:
    """Return a cluster with no hosts, through which to read runs that have outlasted theirs."""
    last = state.last_store(target.name)
    url = target.store or (last.read_text() if last.exists() else None)
    return Cluster(target.name, "none", (), target.first_region, store=url) if url else None


def store_session(target: Target) -> Session | None:
    return Session(store, None, target.profile) if (store := only_the_store(target)) else None


def profile_of(target: Target) -> str | None:
    return target.profile or origin.recall(target.name)[0].profile


def _ec2(target: Target, console: Console, preset: str | None) -> Provider:
    from ec2ddp.clusters.providers.ec2.provider import Ec2Provider

    return Ec2Provider(target, console, preset)


def ls(
    target: Target = DEFAULT_TARGET, console: Console = UNATTENDED, all_regions: bool = False
) -> list[Cluster]:
    """List everyone's clusters in the target's region, and in the regions that this machine has used."""
    adopted, used = [], set()
    for name in state.cluster_names():
        try:
            if state.origin_file(name).exists():
                place, damage = origin.recall(name)
                used.add(place.region)
                if damage:
                    raise damage
            elif cluster := cluster_file.load(name):
                adopted.append(cluster)
        except DamagedError as error:
            console.warn(str(error))
    if adopted and not used and not all_regions and not has_aws_credentials(target.profile):
        console.say("No AWS credentials are set up, so AWS was not asked.")
        return adopted
    from ec2ddp.clusters.providers.ec2.aws import Aws
    from ec2ddp.clusters.providers.ec2.listing import list_clusters

    remembered = sorted(filter(None, used))
    aws = Aws(
        target.first_region, target.profile, FALLBACK_REGION if all_regions else next(iter(remembered), None)
    )
    regions = None if all_regions else [aws.region, *(target.regions or remembered)]
    return adopted + list_clusters(aws, regions, console)
