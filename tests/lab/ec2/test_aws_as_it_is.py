"""Habits of the real AWS that its documents and its users tell of."""

import json
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ec2ddp.clusters.providers.ec2 import catalog, instances, logins, network, quotas
from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError, KeyRefusedError
from tests.lab.ec2.clusters import requests
from tests.reading import assert_refused


def test_an_arm_type_gets_the_arm_image_and_an_unlisted_one_a_warning(api_lab):
    [nodes] = requests(api_lab, "--instance-type", "g5g.xlarge", "--no-bastion")["RunInstances"]
    [image] = api_lab.client("ec2").describe_images(ImageIds=[nodes["ImageId"]])["Images"]
    assert image["Name"].startswith("Deep Learning ARM64")
    api_lab.set_quota("L-417A185B", 96)
    shown = api_lab.ec2ddp("up", "--dry-run", "--instance-type", "p3dn.24xlarge", "--price", 1).stderr
    assert "does not list p3dn.24xlarge" in shown


AS_THE_CLI = """
import botocore.session, botocore.utils, os
session = botocore.session.Session()
cache = botocore.utils.JSONFileCache(os.path.expanduser("~/.aws/cli/cache"))
session.get_component("credential_provider").get_provider("assume-role").cache = cache
fetcher = session.get_credentials()._refresh_using._refresh.__self__
keys = {"AccessKeyId": "tester", "SecretAccessKey": "x", "SessionToken": "x"}
fetcher._write_to_cache({"Credentials": keys | {"Expiration": "2100-01-01T00:00:00Z"}})
"""


def test_a_role_with_mfa_uses_the_session_of_the_aws_cli(api_lab):
    (api_lab.home / ".aws").mkdir(exist_ok=True)
    (config := api_lab.home / ".aws/config").write_text(
        "[profile me]\naws_access_key_id = tester\naws_secret_access_key = x\n"
        "[profile research]\nsource_profile = me\nrole_arn = arn:aws:iam::123456789012:role/research\n"
        "mfa_serial = arn:aws:iam::123456789012:mfa/someone\n"
    )
    env = {"AWS_CONFIG_FILE": str(config), "AWS_ACCESS_KEY_ID": "", "AWS_PROFILE": "research"}
    assert_refused(api_lab.ec2ddp("ls", env=env, check=False), 1, "needs an MFA code")
    api_lab.run([sys.executable, "-c", AS_THE_CLI], env=env)
    assert json.loads(api_lab.ec2ddp("ls", "--json", env=env).stdout) == {"clusters": []}


def answering(listed):
    return SimpleNamespace(region="us-west-2", listed=listed)


def test_a_reply_without_tags_is_waited_out(monkeypatch):
    bare = {
        "InstanceId": "i-1",
        "InstanceType": "t3.micro",
        "State": {"Name": "running"},
        "AmiLaunchIndex": 0,
    }
    bare |= {"LaunchTime": SimpleNamespace(timestamp=time.time), "SecurityGroups": [{"GroupId": "sg-1"}]}
    replies = [bare, bare | {"Tags": [{"Key": "ec2ddp:hosts", "Value": "bastion"}]}]
    monkeypatch.setattr(instances, "POLL_S", 0)
    aws = answering(lambda *_, **__: [{"Instances": [replies.pop(0)]}])
    assert instances.wait_for_door(aws, ["i-1"], "bastion", "sg-1", Console())[0].host.name == "bastion"


def test_a_route_to_a_deleted_gateway_is_no_way_out():
    found = {
        "Subnets": [{"SubnetId": "subnet-1", "AvailabilityZone": "a", "VpcId": "vpc-1"}],
        "RouteTables": [
            {"Associations": [{"Main": True}], "Routes": [{"GatewayId": "igw-1", "State": "blackhole"}]}
        ],
    }
    with pytest.raises(Ec2ddpError, match="no route to an internet gateway"):
        network.usable_subnets(answering(lambda _, key, **__: found[key]), None)


def test_types_are_described_a_hundred_at_a_time():
    asked = []
    catalog.describe_types(
        answering(lambda *_, **given: asked.append(len(given["InstanceTypes"])) or []), map(str, range(250))
    )
    assert asked == [100, 100, 50]


@pytest.mark.parametrize("values", [{"L-7212CCBC": 192}, {"L-7212CCBC": 0, "L-C4BD4855": 192}])
def test_spot_p5_is_allowed_by_either_quota(monkeypatch, values):
    monkeypatch.setattr(quotas, "_value", lambda _, code: values.get(code))
    assert quotas.limit(None, quotas.quota_of("p5.48xlarge", spot=True)) == 192


def test_a_refused_key_is_not_tried_often_enough_for_openssh_to_shut_it_out(monkeypatch):
    session, pauses = Mock(), []
    session.cluster.present = []
    session.open.side_effect = [*[KeyRefusedError("bastion", "not yet")] * 20, session]
    monkeypatch.setattr(logins, "time", SimpleNamespace(monotonic=time.monotonic, sleep=pauses.append))
    logins.wait_for_ssh(session, None, Console())
    # Each refusal adds 5 s, which run off as time passes.
    assert len(pauses) == 20 and max(5 * (n + 1) - sum(pauses[:n]) for n in range(20)) < 15
