"""Finding every cluster: those in the AWS account, and this machine's own."""

from ec2ddp import state
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.clusters.providers.ec2 import origin
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.core.store.aws_session import has_aws_credentials
from ec2ddp.errors import DamagedError
from ec2ddp.model.cluster import Cluster
from ec2ddp.settings.cluster import DEFAULT_TARGET, FALLBACK_REGION, Target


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
