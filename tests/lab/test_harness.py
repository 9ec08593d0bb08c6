"""The lab is only evidence if it refuses what AWS refuses, and if its hosts behave like machines."""

import io
import json
import os
import signal
import sys
from pathlib import Path
from subprocess import TimeoutExpired

import pytest
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

from tests.lab.ec2.policy import denied_calls
from tests.lab.harness import wait_until

pytestmark = pytest.mark.soak

PYTORCH = "Deep Learning OSS Nvidia Driver AMI GPU PyTorch 2.14 *"
CLASSIC = "Deep Learning AMI GPU PyTorch 1.13.1 (Ubuntu 20.04) *"
BARE_UP = Path(__file__).parents[1] / "benchmarks/bare_up.py"
ALL_REDUCE = """
import torch, torch.distributed as dist
print("started", flush=True)
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("sum", int(total))
dist.destroy_process_group()
"""
USER_DATA = """#cloud-config
bootcmd:
  - echo booted >> /var/boots
  - setsid -f sh -c 'until rm /tmp/off; do sleep 0.05; done; poweroff' >/dev/null 2>&1
"""


def images(ec2, name, **options):
    return ec2.describe_images(Owners=["amazon"], Filters=[{"Name": "name", "Values": [name]}], **options)[
        "Images"
    ]


def launch(ec2, count=1, image=PYTORCH, **options):
    request = {
        "ImageId": images(ec2, image, IncludeDeprecated=True)[0]["ImageId"],
        "InstanceType": "g4dn.xlarge",
    }
    reply = ec2.run_instances(MinCount=count, MaxCount=count, **request | options)
    return [instance["InstanceId"] for instance in reply["Instances"]]


def refusal(function, *args, **options):
    with pytest.raises(ClientError) as caught:
        function(*args, **options)
    return caught.value.response["Error"]["Code"]


def new_group(ec2, name="test"):
    return ec2.create_security_group(GroupName=name, Description=name)["GroupId"]


def test_launches_that_aws_would_refuse(api_lab):
    ec2 = api_lab.client("ec2")
    api_lab.set_capacity("g5.xlarge", "*", 1)
    api_lab.set_quota("L-DB2E81BA", 8)
    ec2.create_placement_group(GroupName="near", Strategy="cluster")
    before = api_lab.inventory()
    small_disk = [{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 8}}]
    for code, options in [
        ("Unsupported", {"InstanceType": "g3.8xlarge"}),
        ("Unsupported", {"Placement": {"AvailabilityZone": "us-west-2d"}}),
        ("InsufficientInstanceCapacity", {"InstanceType": "g5.xlarge", "count": 2}),
        ("VcpuLimitExceeded", {"count": 3}),
        ("InvalidUserData.Malformed", {"UserData": "x" * 16385}),
        ("InvalidBlockDeviceMapping", {"BlockDeviceMappings": small_disk}),
        ("InvalidKeyPair.NotFound", {"KeyName": "absent"}),
        ("InvalidGroup.NotFound", {"NetworkInterfaces": [{"DeviceIndex": 0, "Groups": ["sg-0"]}]}),
        ("InvalidParameterValue", {"NetworkInterfaces": [{"DeviceIndex": 0, "InterfaceType": "efa"}]}),
        ("InvalidParameterCombination", {"InstanceType": "t3.micro", "Placement": {"GroupName": "near"}}),
    ]:
        assert refusal(launch, ec2, **options) == code
    assert api_lab.inventory() == before
    assert not images(ec2, CLASSIC)
    api_lab.offer_classic()
    api_lab.set_quota("L-DB2E81BA", 32)
    assert launch(ec2, image=CLASSIC, InstanceType="g3.8xlarge")


def test_tokens_dependencies_and_clean_up(api_lab):
    ec2, empty = api_lab.client("ec2"), api_lab.inventory()
    group = new_group(ec2)
    options = {"ClientToken": "once", "SecurityGroupIds": [group]}
    ids = launch(ec2, 2, **options)
    assert launch(ec2, 2, **options) == ids
    assert refusal(launch, ec2, 3, **options) == "IdempotentParameterMismatch"
    assert [len(api_lab.inventory()[kind]) for kind in ("instances", "volumes", "interfaces")] == [2, 2, 2]
    api_lab.force_state(ids[0], "shutting-down")
    assert refusal(ec2.delete_security_group, GroupId=group) == "DependencyViolation"
    ec2.terminate_instances(InstanceIds=ids)
    wait_until(lambda: not api_lab.instances())
    assert refusal(launch, ec2, 2, **options) == "IdempotentInstanceTerminated"
    assert api_lab.inventory() != empty
    ec2.delete_security_group(GroupId=group)
    assert api_lab.inventory() == empty


def test_faults_reach_the_laptop_and_not_the_test(api_lab):
    launch(api_lab.client("ec2"), 3)
    api_lab.page_size(2)
    api_lab.hide_new(1)
    api_lab.fail("DescribeInstances", "RequestLimitExceeded")
    api_lab.drop_reply("CreatePlacementGroup")
    api_lab.hold_after(4)
    script = """if True:
        import boto3, contextlib
        ec2 = boto3.client("ec2")
        pages = ec2.get_paginator("describe_instances").paginate()
        print([len(page["Reservations"][0]["Instances"]) for page in pages])
        with contextlib.suppress(ec2.exceptions.ClientError):
            ec2.create_placement_group(GroupName="near", Strategy="cluster")
        print([len(ec2.describe_placement_groups()["PlacementGroups"]) for _ in range(2)], flush=True)
        ec2.delete_placement_group(GroupName="near")
        ec2.create_security_group(GroupName="held", Description="held")
        print("answered")
    """
    assert len(api_lab.instances()) == 3
    process = api_lab.popen([sys.executable, "-c", script])
    assert api_lab.wait_held(process)
    process.kill()
    assert process.communicate(timeout=10)[0] == "[2, 1]\n[0, 1]\n"
    assert process.returncode == -signal.SIGKILL
    assert [group["GroupName"] for group in api_lab.inventory()["groups"].values()] == ["held"]
    errors = [call.error for call in api_lab.calls if call.error]
    assert errors == ["RequestLimitExceeded", "InvalidPlacementGroup.Duplicate"]


def test_instance_profiles_are_kept_until_a_reset(api_lab):
    iam, empty = api_lab.client("iam"), api_lab.inventory()
    profile, role = {"InstanceProfileName": "node"}, {"RoleName": "node"}
    assert refusal(iam.get_instance_profile, **profile) == "NoSuchEntity"
    iam.create_instance_profile(**profile)
    assert refusal(iam.create_instance_profile, **profile) == "EntityAlreadyExists"
    assert refusal(iam.add_role_to_instance_profile, **profile, **role) == "NoSuchEntity"
    arn = iam.create_role(**role, AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    iam.add_role_to_instance_profile(**profile, **role)
    assert [each["Arn"] for each in iam.get_instance_profile(**profile)["InstanceProfile"]["Roles"]] == [arn]
    iam.attach_role_policy(**role, PolicyArn="arn:aws:iam::aws:policy/AmazonEC2FullAccess")
    assert arn in api_lab.inventory()["iam"]
    api_lab.reset()
    assert api_lab.inventory() == empty


def new_bucket(lab, name):
    lab.client("s3").create_bucket(Bucket=name, CreateBucketConfiguration={"LocationConstraint": lab.region})
    return {"Bucket": name}


def test_s3_keeps_bytes_until_a_reset(api_lab):
    s3, empty, data = api_lab.client("s3"), api_lab.inventory(), os.urandom(11 << 20)
    bucket = new_bucket(api_lab, "data")
    odd = bucket | {"Key": "a//b c+%41?é"}
    s3.put_object(**odd, Body=data[:1000], Metadata={"step": "5"})
    assert s3.get_object(**odd, ChecksumMode="ENABLED")["Body"].read() == data[:1000]
    head = s3.head_object(**odd)
    assert (head["ContentLength"], head["Metadata"]) == (1000, {"step": "5"})
    s3.upload_fileobj(io.BytesIO(data), "data", "big", Config=TransferConfig(multipart_chunksize=5 << 20))
    assert s3.get_object(**bucket, Key="big")["Body"].read() == data
    part = s3.get_object(**bucket, Key="big", Range="bytes=5-9")
    assert (part["Body"].read(), part["ContentRange"]) == (data[5:10], f"bytes 5-9/{len(data)}")
    listed = s3.list_objects_v2(**bucket, Delimiter="/")
    assert ([each["Key"] for each in listed["Contents"]], listed["CommonPrefixes"]) == (
        ["big"],
        [{"Prefix": "a/"}],
    )
    assert refusal(s3.put_object, **odd, Body=b"damaged", ChecksumCRC32="AAAAAA==") == "BadDigest"
    assert api_lab.inventory()["buckets"]["data"]["Keys"] == [odd["Key"], "big"]
    s3.delete_objects(**bucket, Delete={"Objects": [{"Key": odd["Key"]}]})
    assert (refusal(s3.get_object, **odd), refusal(s3.head_object, **odd)) == ("NoSuchKey", "404")
    s3.delete_object(**bucket, Key="big")
    s3.put_object(**bucket, Key="empty", Body=b"")
    assert api_lab.inventory()["buckets"]["data"]["Keys"] == ["empty"]
    api_lab.reset()
    assert api_lab.inventory() == empty
    assert new_bucket(api_lab, "data") and not s3.list_objects_v2(**bucket)["KeyCount"]


def test_s3_calls_are_recorded_and_take_faults(api_lab):
    new_bucket(api_lab, "data")
    api_lab.fail("PutObject", "SlowDown")
    api_lab.fail("GetObject", "AccessDenied")
    script = """if True:
        import boto3, botocore, botocore.config, contextlib
        s3, where = boto3.client("s3"), {"Bucket": "data", "Key": "a/b"}
        # botocore sends aws-chunked bodies by itself only over TLS.
        def in_trailer(params, **_):
            params["context"]["checksum"]["request_algorithm"]["in"] = "trailer"
        s3.put_object(**where, Body=b"plain")
        with contextlib.suppress(s3.exceptions.ClientError):
            s3.get_object(**where)
        import botocore.client as client
        apply = client.apply_request_checksum
        client.apply_request_checksum = lambda request: (in_trailer(request), apply(request))
        s3.put_object(**where, Body=b"chunked")
        client.apply_request_checksum = apply
        print(s3.get_object(**where)["Body"].read().decode())
        s3.head_bucket(Bucket="data")
        upload = s3.create_multipart_upload(**where)["UploadId"]
        s3.upload_part(**where, UploadId=upload, PartNumber=1, Body=b"part")
        s3.abort_multipart_upload(**where, UploadId=upload)
        unsigned = boto3.client("s3", config=botocore.config.Config(signature_version=botocore.UNSIGNED))
        with contextlib.suppress(s3.exceptions.ClientError):
            unsigned.list_objects_v2(Bucket="data")
    """
    assert api_lab.run([sys.executable, "-c", script]).stdout == "chunked\n"
    assert [(call.action, call.error) for call in api_lab.calls] == [
        *[("PutObject", "SlowDown"), ("PutObject", None), ("GetObject", "AccessDenied")],
        *[("PutObject", None), ("GetObject", None), ("HeadBucket", None)],
        *[("CreateMultipartUpload", None), ("UploadPart", None), ("AbortMultipartUpload", None)],
        ("ListObjectsV2", "AccessDenied"),
    ]
    first, chunked = api_lab.calls[0].params, api_lab.calls[3].params
    assert (first["Bucket"], first["Key"], chunked["ContentEncoding"]) == ("data", "a/b", "aws-chunked")


def test_an_instance_may_do_in_s3_what_its_role_allows(lab):
    iam, ec2, role = lab.client("iam"), lab.client("ec2"), {"RoleName": "node"}
    new_bucket(lab, "data")
    trust = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}
    grant = {
        "Effect": "Allow",
        "Action": ["s3:GetObject", "s3:PutObject"],
        "Resource": "arn:aws:s3:::data/in/*",
    }
    trust, grant = (json.dumps({"Version": "2012-10-17", "Statement": [each]}) for each in (trust, grant))
    iam.create_role(**role, AssumeRolePolicyDocument=trust)
    iam.put_role_policy(**role, PolicyName="store", PolicyDocument=grant)
    iam.create_instance_profile(InstanceProfileName="node")
    iam.add_role_to_instance_profile(**role, InstanceProfileName="node")
    ids = launch(ec2, IamInstanceProfile={"Name": "node"}) + launch(ec2)
    script = """if True:
        import boto3
        s3 = boto3.client("s3")
        print(boto3.client("sts").get_caller_identity()["Arn"])
        for key in ("in/a", "out/a"):
            try:
                s3.put_object(Bucket="data", Key=key, Body=b"12345")
                print(s3.head_object(Bucket="data", Key=key)["ContentLength"])
            except s3.exceptions.ClientError as error:
                print(error.response["Error"]["Code"])
        print(s3.delete_objects(Bucket="data", Delete={"Objects": [{"Key": "in/a"}]})["Errors"][0]["Code"])
    """
    env = {name: lab.env[name] for name in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION")}
    env |= {"AWS_EC2_METADATA_SERVICE_ENDPOINT": lab.env["EC2DDP_METADATA_URL"], "JOB": script}
    allowed, bare = (
        lab.host(each).run('/opt/pytorch/bin/python -c "$JOB"', env=env, check=False) for each in ids
    )
    identity = f"arn:aws:sts::123456789012:assumed-role/node/{ids[0]}"
    assert allowed.stdout.split() == [identity, "5", "AccessDenied", "AccessDenied"], allowed.stderr
    assert "NoCredentialsError" in bare.stderr
    assert lab.inventory()["buckets"]["data"]["Keys"] == ["in/a"]
    assert {call.role for call in lab.calls} == {"node"} and not denied_calls(lab.calls)


def test_a_host_borrows_a_folder_and_calls_the_api(lab, tmp_path):
    ec2 = lab.client("ec2")
    tmp_path.chmod(0o755)
    (tmp_path / "call.py").write_text("import boto3; boto3.client('ec2').describe_volumes()")
    lab.lend(tmp_path)
    group = new_group(ec2)
    host = lab.host(*launch(ec2, SecurityGroupIds=[group]))
    env = {key: value for key, value in lab.env.items() if key.startswith("AWS_")}
    env["AWS_ENDPOINT_URL"] = lab.endpoint_for_hosts
    host.run(f"/opt/pytorch/bin/python {tmp_path}/call.py", env=env)
    assert [call.action for call in lab.calls] == ["DescribeVolumes"]
    assert "Read-only" in host.run(f"touch {tmp_path}/new", user="root", check=False).stderr

    everywhere = {"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
    ec2.revoke_security_group_egress(GroupId=group, IpPermissions=[everywhere])
    timed_out = 28
    assert host.run(f"curl -m 0.5 {lab.endpoint_for_hosts}", check=False).returncode == timed_out
    lab.reset()
    assert lab.plain_hosts(1)[0].run(f"test -e {tmp_path}", check=False).returncode


def test_gloo_needs_the_rule_within_the_group(lab):
    assert "2 nodes answer" in lab.run([sys.executable, BARE_UP]).stdout
    ec2, [group] = lab.client("ec2"), lab.inventory()["groups"]
    bastion, *nodes = [lab.host(instance["InstanceId"]) for instance in lab.instances()]
    assert lab.run(["ping", "-c1", "-W1", bastion.private_ip], check=False).returncode
    assert bastion.run("test -e /opt/pytorch", check=False).returncode

    def all_reduce():
        env = {
            "MASTER_ADDR": nodes[0].private_ip,
            "MASTER_PORT": "29500",
            "WORLD_SIZE": "2",
            "JOB": ALL_REDUCE,
        }
        command = '. /opt/pytorch/bin/activate; exec python -c "$JOB"'
        return [node.popen(command, env=env | {"RANK": str(rank)}) for rank, node in enumerate(nodes)]

    assert [rank.communicate(timeout=60)[0] for rank in all_reduce()] == ["started\nsum 2\n"] * 2

    within = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
    ec2.revoke_security_group_ingress(GroupId=group, IpPermissions=[within])
    rendezvous = within | {"IpProtocol": "tcp", "FromPort": 29500, "ToPort": 29500}
    ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[rendezvous])
    ranks = all_reduce()
    # The ranks meet on 29500, and then one's connection to the other's random port gets no answer.
    stuck = "ss -Htn state syn-sent '( dport != 29500 )' | grep -q ."
    wait_until(lambda: any(node.run(stuck, check=False).returncode == 0 for node in nodes), 60)
    with pytest.raises(TimeoutExpired):
        ranks[0].wait(1.5)


def test_power_off_stops_and_keeps_the_disk(lab):
    ec2 = lab.client("ec2")
    [on_demand] = launch(ec2, image=CLASSIC, UserData=USER_DATA)
    [spot] = launch(ec2, UserData=USER_DATA, InstanceMarketOptions={"MarketType": "spot"})
    host = lab.host(on_demand)
    keys = host.run("cat /etc/ssh/*.pub; touch mine").stdout
    address = host.public_ip
    assert not lab.host(spot).path("/home/ubuntu/mine").exists()
    activate = ". /opt/conda/etc/profile.d/conda.sh; conda activate pytorch"
    assert host.run(f"{activate}; which python").stdout == "/opt/conda/envs/pytorch/bin/python\n"
    assert "No module named" in host.run(f"{activate}; python -m ec2ddp", check=False).stderr

    notice = f"""url={lab.env["EC2DDP_METADATA_URL"]}/latest
        token=$(curl -s -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' $url/api/token)
        curl -sf -H "X-aws-ec2-metadata-token: $token" $url/meta-data/spot/instance-action"""
    lab.host(spot).spot_notice()
    assert "terminate" in lab.host(spot).run(notice).stdout
    assert host.run(notice, check=False).returncode

    for instance_id, state in [(on_demand, "stopped"), (spot, "terminated")]:
        lab.host(instance_id).write("/tmp/off", "")
        lab.wait_state(instance_id, state)
    ec2.start_instances(InstanceIds=[on_demand])
    assert host.run("cat /etc/ssh/*.pub; test -e mine").stdout == keys
    assert host.public_ip not in (address, None)
    host.run("sudo reboot", check=False)
    wait_until(lambda: host.path("/var/boots").read_text() == "booted\n" * 3)


def test_plain_hosts_share_a_folder_and_lose_the_laptop(lab, tmp_path):
    first, second = lab.plain_hosts(2, shared_dir=tmp_path)
    (tmp_path / "note").write_text("shared\n")
    assert first.run(f"ssh {second.name} cat {tmp_path}/note").stdout == "shared\n"
    assert (first.ssh_logins(), second.ssh_logins()) == (0, 1)

    ssh = ["ssh", "-i", lab.plain_key, "-oStrictHostKeyChecking=no", f"ubuntu@{first.name}"]
    session = lab.popen([*ssh, "echo in; sleep 60"])
    assert session.stdout.readline() == "in\n"
    lab.cut_laptop()
    assert session.wait(10) == 255
    assert lab.run([*ssh, "true"], check=False).returncode == 255
    lab.restore_laptop()
    sent = lab.laptop_bytes_sent()
    lab.run([*ssh, "cat >/dev/null"], input="x" * 1_000_000)
    assert 1_000_000 < lab.laptop_bytes_sent() - sent < 1_200_000
