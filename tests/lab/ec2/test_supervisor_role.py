"""What the role of `account init` lets a bastion do, in an account with two clusters."""

import json
from dataclasses import replace

import boto3
import pytest
from botocore.exceptions import ClientError
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from ec2ddp.clusters.providers.ec2.account import node_profile
from ec2ddp.clusters.providers.ec2.catalog import Image
from ec2ddp.clusters.providers.ec2.instances import Launch, run_request
from ec2ddp.clusters.providers.ec2.network import placement_request
from ec2ddp.clusters.providers.ec2.record import Label, Record, as_tags, tags_of
from ec2ddp.clusters.providers.ec2.roles import DOOR_TAG, SUPERVISOR_PROFILE
from tests.lab.ec2.policy import ADMIN, SIMULATOR, distinct, role_policies, simulated
from tests.lab.harness.aws.wire import new_id
from tests.lab.test_harness import PYTORCH, images, launch, new_group, refusal

BUCKET, ZONE, DENIED = "ec2ddp-team", "us-west-2a", "UnauthorizedOperation"
PROGRESS = ["spent", "metered-at", "metered-nodes", "metered-bastions", "launches", "replacements"]
PROGRESS += ["subnet", "placement-group", "begun"]


def client(lab, credentials, service="ec2"):
    return boto3.client(
        service,
        lab.region,
        endpoint_url=lab.client(service).meta.endpoint_url,
        aws_access_key_id=credentials["AccessKeyId"],
        aws_secret_access_key=credentials["SecretAccessKey"],
        aws_session_token=credentials.get("Token") or credentials["SessionToken"],
        config=lab.client(service).meta.config,
    )


def new_role(lab, name):
    iam = lab.client("iam")
    trust = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}
    iam.create_role(RoleName=name, AssumeRolePolicyDocument=json.dumps({"Statement": [trust]}))
    iam.create_instance_profile(InstanceProfileName=name)
    iam.add_role_to_instance_profile(RoleName=name, InstanceProfileName=name)


def arn_of(lab, instance_id):
    return f"arn:aws:ec2:{lab.region}:123456789012:instance/{instance_id}"


def public_key():
    return Ed25519PrivateKey.generate().public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


class Cluster:
    """A cluster's resources, tagged in one call with its bastion's ARN. `ec2` calls as that bastion."""

    def __init__(self, lab, name):
        user, self.label = lab.client("ec2"), Label(name, "tester")
        self.name = self.label.resource_name
        self.key = user.import_key_pair(KeyName=self.name, PublicKeyMaterial=public_key())["KeyPairId"]
        self.group, self.door_group = new_group(user, self.name), new_group(user, f"{self.name}-door")
        placement = user.create_placement_group(**placement_request(self.label, {}))
        self.placement = placement["PlacementGroup"]["GroupId"]
        [self.bastion] = launch(user, IamInstanceProfile={"Name": SUPERVISOR_PROFILE})
        [self.node] = launch(user)
        self.door = arn_of(lab, self.bastion)
        self.ids = [self.key, self.group, self.door_group, self.placement, self.bastion, self.node]
        user.create_tags(Resources=self.ids, Tags=as_tags({DOOR_TAG: self.door}))
        [subnet] = [
            s["SubnetId"] for s in user.describe_subnets()["Subnets"] if s["AvailabilityZone"] == ZONE
        ]
        self.image = Image(images(user, PYTORCH)[0]["ImageId"], "", "x86_64", "/dev/sda1", 100)
        self.record = Record(2, "g4dn.xlarge", self.image.id, 100, subnet, "t3.small", store=f"s3://{BUCKET}")
        self.ec2 = client(lab, lab.credentials(self.bastion))

    def request(self, door=None, reserved=None, **settings):
        node = Launch(replace(self.record, **settings), self.image, [1], reserved)
        request = run_request(self.label, node, [self.group], new_id("token"))
        for entry in request["TagSpecifications"]:
            entry["Tags"] += as_tags({DOOR_TAG: self.door if door is None else door})
        return request


@pytest.fixture(scope="module")
def account(module_lab):
    module_lab.configure(boot=False)
    module_lab.ec2ddp("account", "init", "--bucket", BUCKET, "--yes", env=ADMIN)
    return module_lab


@pytest.fixture(scope="module")
def mine(account):
    return Cluster(account, "mine")


@pytest.fixture(scope="module")
def other(account):
    return Cluster(account, "other")


def assert_denied(call, resource, **request):
    """Naming the resource shows that the call was denied for the reason that the test is about."""
    with pytest.raises(ClientError, match=f"{DENIED}.* on resource: .*{resource}"):
        call(**request)


def test_one_call_tags_a_cluster_and_filters_find_it(account, mine, other):
    user, wanted = account.client("ec2"), {"Filters": [{"Name": f"tag:{DOOR_TAG}", "Values": [other.door]}]}
    found = [key["KeyPairId"] for key in user.describe_key_pairs(**wanted)["KeyPairs"]]
    found += [group["GroupId"] for group in user.describe_security_groups(**wanted)["SecurityGroups"]]
    found += [group["GroupId"] for group in user.describe_placement_groups(**wanted)["PlacementGroups"]]
    found += [
        i["InstanceId"] for r in user.describe_instances(**wanted)["Reservations"] for i in r["Instances"]
    ]
    assert sorted(found) == sorted(other.ids)


def test_it_looks_at_what_a_launch_needs_and_has_no_s3(account, mine):
    for kind in ("instances", "key_pairs", "security_groups", "subnets", "route_tables", "images"):
        getattr(mine.ec2, f"describe_{kind}")()
    assert refusal(mine.ec2.describe_volumes) == DENIED
    s3 = client(account, account.credentials(mine.bastion), "s3")
    assert refusal(s3.list_objects_v2, Bucket=BUCKET) == "AccessDenied"


def test_it_launches_nodes_of_every_kind_and_ends_them(account, mine):
    account.client("ec2").create_placement_group(GroupName="reserved", Strategy="cluster")
    reservation = account.add_reservation("g4dn.xlarge", ZONE, 1, "reserved")
    [described] = mine.ec2.describe_capacity_reservations()["CapacityReservations"]
    in_reservation = {"capacity_reservation": reservation, "reserved": described}
    for settings in ({}, {"spot": True}, {"placement_group": True}, in_reservation):
        [node] = mine.ec2.run_instances(**mine.request(**settings))["Instances"]
        assert node["IamInstanceProfile"]["Arn"].endswith(node_profile(BUCKET))
        mine.ec2.terminate_instances(InstanceIds=[node["InstanceId"]])


def test_it_stops_and_terminates_itself_and_starts_nothing(account):
    cluster = Cluster(account, "brief")
    both = {"InstanceIds": [cluster.node, cluster.bastion]}
    cluster.ec2.stop_instances(**both)
    assert refusal(cluster.ec2.start_instances, **both) == DENIED
    cluster.ec2.terminate_instances(**both)


@pytest.mark.parametrize("kind", ["instance", "volume", "network-interface", "spot-instances-request"])
def test_all_that_a_launch_makes_needs_its_own_tag(mine, other, kind):
    for door in ({}, {DOOR_TAG: other.door}, {DOOR_TAG: ""}):
        request = mine.request(spot=True)
        [entry] = [each for each in request["TagSpecifications"] if each["ResourceType"] == kind]
        entry["Tags"] = as_tags({"Name": "node"} | door)
        assert_denied(mine.ec2.run_instances, f":{kind}/", **request)


def test_a_launch_uses_nothing_of_another_cluster(account, mine, other):
    before, request = account.inventory(), mine.request()
    [card], [disk] = request["NetworkInterfaces"], request["BlockDeviceMappings"]
    for resource, change in [
        ("instance/", {"TagSpecifications": []}),
        (f"key-pair/{other.name}", {"KeyName": other.name}),
        (f"placement-group/{other.name}", {"Placement": {"GroupName": other.name}}),
        (other.group, {"NetworkInterfaces": [card | {"Groups": [mine.group, other.group]}]}),
        ("security-group/", {"NetworkInterfaces": [card | {"Groups": []}]}),
        ("snapshot/", {"BlockDeviceMappings": [disk | {"Ebs": {"SnapshotId": "snap-1"}}]}),
    ]:
        assert_denied(mine.ec2.run_instances, resource, **request | change)
    assert refusal(mine.ec2.run_instances, **other.request()) == DENIED
    assert account.inventory() == before


def test_it_passes_only_the_roles_that_init_made(account, mine):
    lookalike = node_profile("never-prepared")
    new_role(account, lookalike)
    for name in (lookalike, SUPERVISOR_PROFILE):
        for profile in (name, f"arn:aws:iam::123456789012:instance-profile/{name}"):
            assert_denied(mine.ec2.run_instances, f"role/{name}", **mine.request(instance_profile=profile))


def test_it_ends_no_instance_of_another_cluster_or_without_the_tag(account, mine, other):
    [untagged] = launch(account.client("ec2"))
    for call in (mine.ec2.stop_instances, mine.ec2.terminate_instances):
        for target in (other.node, other.bastion, untagged):
            assert_denied(call, target, InstanceIds=[mine.node, target])
    assert account.state(mine.node) == "running"


def test_it_records_progress_on_its_key_pair_and_retags_nothing_else(account, mine, other):
    progress = {f"ec2ddp:{key}": "1" for key in PROGRESS}
    mine.ec2.create_tags(Resources=[mine.key], Tags=as_tags(progress))
    for key in ("deadline", "expires", "budget", "nodes", "instance-type", "door", "Spent"):
        tags = as_tags({"ec2ddp:spent": "2", f"ec2ddp:{key}": mine.door})
        assert_denied(mine.ec2.create_tags, mine.name, Resources=[mine.key], Tags=tags)
    for target in mine.ids[1:] + other.ids:
        for tags in (progress, {DOOR_TAG: mine.door}):
            assert refusal(mine.ec2.create_tags, Resources=[target], Tags=as_tags(tags)) == DENIED
    assert refusal(mine.ec2.delete_tags, Resources=[mine.key]) == DENIED
    [key] = mine.ec2.describe_key_pairs(KeyNames=[mine.name])["KeyPairs"]
    assert tags_of(key) == progress | {DOOR_TAG: mine.door}


def test_it_makes_and_changes_no_key_or_group(mine):
    def tagged(kind):
        return {"TagSpecifications": mine.label.tagging([kind], {DOOR_TAG: mine.door})}

    ec2, rule = mine.ec2, {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "CidrIp": "0.0.0.0/0"}
    for call, request in [
        (ec2.import_key_pair, {"KeyName": "new", "PublicKeyMaterial": public_key()} | tagged("key-pair")),
        (ec2.create_security_group, {"GroupName": "new", "Description": "new"} | tagged("security-group")),
        (ec2.create_placement_group, {"GroupName": "new", "Strategy": "cluster"} | tagged("placement-group")),
        (ec2.authorize_security_group_ingress, {"GroupId": mine.group} | rule),
        (ec2.delete_key_pair, {"KeyName": mine.name}),
        (ec2.modify_instance_attribute, {"InstanceId": mine.node, "Groups": [mine.door_group]}),
    ]:
        assert refusal(call, **request) == DENIED


def test_a_caller_that_is_no_instance_changes_nothing(account, mine):
    """The lab lets a user assume the role, which its trust policy forbids on AWS."""
    user, role = account.client("ec2"), f"arn:aws:iam::123456789012:role/{SUPERVISOR_PROFILE}"
    session = account.client("sts").assume_role(RoleArn=role, RoleSessionName=mine.bastion)
    ec2, (untagged, blank) = client(account, session["Credentials"]), launch(user, count=2)
    user.create_tags(Resources=[blank], Tags=as_tags({DOOR_TAG: ""}))
    for target in (mine.node, untagged, blank):
        assert_denied(ec2.terminate_instances, target, InstanceIds=[target])
    for door in (mine.door, ""):
        assert refusal(ec2.run_instances, **mine.request(door)) == DENIED
    assert refusal(ec2.create_tags, Resources=[mine.key], Tags=as_tags({"ec2ddp:spent": "0"})) == DENIED


def test_a_node_has_no_ec2_and_a_role_with_a_policy_of_aws_is_not_judged(account):
    new_role(account, "head")
    policy = "arn:aws:iam::aws:policy/AmazonEC2FullAccess"
    account.client("iam").attach_role_policy(RoleName="head", PolicyArn=policy)
    [node], [head] = (
        launch(account.client("ec2"), IamInstanceProfile={"Name": name})
        for name in (node_profile(BUCKET), "head")
    )
    assert refusal(client(account, account.credentials(node)).describe_instances) == DENIED
    assert launch(client(account, account.credentials(head)))


def test_the_check_before_a_launch(account):
    def check():
        code = "from ec2ddp.clusters.providers.ec2 import aws, roles\n"
        code += "roles.require_supervisor(aws.Aws(None, None))"
        return account.run([account.python, "-c", code], check=False).stderr

    iam, profile = account.client("iam"), {"InstanceProfileName": SUPERVISOR_PROFILE}
    iam.remove_role_from_instance_profile(**profile, RoleName=SUPERVISOR_PROFILE)
    assert "`ec2ddp account init`" in check()
    iam.delete_instance_profile(**profile)
    assert "`ec2ddp account init`" in check()
    account.ec2ddp("account", "init", "--bucket", BUCKET, "--yes", env=ADMIN)
    assert check() == ""


def test_a_booted_bastion_is_judged_by_the_credentials_of_its_metadata_server(lab):
    lab.ec2ddp("account", "init", "--yes", env=ADMIN)
    user = lab.client("ec2")
    [bastion] = launch(user, IamInstanceProfile={"Name": SUPERVISOR_PROFILE})
    key = user.import_key_pair(KeyName="mine", PublicKeyMaterial=public_key())["KeyPairId"]
    user.create_tags(Resources=[key], Tags=as_tags({DOOR_TAG: arn_of(lab, bastion)}))
    script = f"""if True:
        import boto3
        for name in ("ec2ddp:spent", "ec2ddp:deadline"):
            boto3.client("ec2").create_tags(Resources=["{key}"], Tags=[dict(Key=name, Value="1")])
    """
    env = {name: lab.env[name] for name in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION")}
    env |= {"AWS_EC2_METADATA_SERVICE_ENDPOINT": lab.env["EC2DDP_METADATA_URL"], "JOB": script}
    result = lab.host(bastion).run('/opt/pytorch/bin/python -c "$JOB"', env=env, check=False)
    assert [call.error for call in lab.calls if call.role] == [None, DENIED], result.stderr


def test_an_iam_simulator_agrees_with_every_decision(account, mine, other, needs):
    """It comes last, and so also judges what the tests above have asked."""
    needs(SIMULATOR.exists(), "scripts/lab-packages installs iam-simulate")
    mine.ec2.run_instances(**mine.request())
    assert_denied(mine.ec2.terminate_instances, other.node, InstanceIds=[other.node])
    tagged = [{"ResourceType": "elastic-ip", "Tags": as_tags({DOOR_TAG: other.door})}]
    assert_denied(mine.ec2.allocate_address, "elastic-ip", TagSpecifications=tagged)
    theirs = other.ec2.allocate_address(TagSpecifications=tagged)["AllocationId"]
    assert_denied(mine.ec2.release_address, theirs, AllocationId=theirs)
    decisions = distinct(one for one in account.decisions if one.role == SUPERVISOR_PROFILE)
    verdicts = simulated(role_policies(account, SUPERVISOR_PROFILE), decisions)
    assert [pair for pair in zip(decisions, verdicts, strict=True) if pair[0].allowed != pair[1]] == []
