"""The reference for `ec2ddp up`: the least boto3 and Fabric that gets N nodes to answer through a bastion.

It checks nothing and removes nothing, so it runs only on the lab's laptop:

    python -m tests.benchmarks.bare_up --lab [--nodes 2]     starts a lab and times itself there
    lab.run([sys.executable, bare_up.__file__, "--nodes", "2"])
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import fabric
import paramiko

NODE_IMAGE = "Deep Learning OSS Nvidia Driver AMI GPU PyTorch *"
BASTION_IMAGE = "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-*"


def until(attempt, seconds=300):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if result := attempt():
            return result
        time.sleep(0.5)
    raise TimeoutError(attempt)


def connect(address, key, gateway=None):
    options = {"pkey": key, "look_for_keys": False, "allow_agent": False}
    connection = fabric.Connection(
        address, "ubuntu", gateway=gateway, connect_kwargs=options, connect_timeout=5
    )
    try:
        connection.run("true", in_stream=False)
    except (OSError, EOFError, paramiko.SSHException):
        return None
    return connection


def up(nodes, key_file):
    ec2 = boto3.client("ec2", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    name = f"bare-{os.urandom(4).hex()}"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key_file], check=True)
    ec2.import_key_pair(KeyName=name, PublicKeyMaterial=key_file.with_suffix(".pub").read_bytes())
    my_ip = urllib.request.urlopen(os.environ["EC2DDP_MY_IP_URL"], timeout=10).read().decode().strip()
    group = ec2.create_security_group(GroupName=name, Description=name)["GroupId"]
    ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": f"{my_ip}/32"}]}
    within = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
    ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[ssh, within])

    def launch(owner, image_name, instance_type, count):
        images = ec2.describe_images(Owners=[owner], Filters=[{"Name": "name", "Values": [image_name]}])
        return ec2.run_instances(
            ImageId=max(images["Images"], key=lambda image: image["CreationDate"])["ImageId"],
            InstanceType=instance_type,
            MinCount=count,
            MaxCount=count,
            KeyName=name,
            SecurityGroupIds=[group],
        )["Instances"]

    [bastion] = launch("099720109477", BASTION_IMAGE, "t3.xlarge", 1)
    addresses = [node["PrivateIpAddress"] for node in launch("amazon", NODE_IMAGE, "g4dn.xlarge", nodes)]

    def public_address():
        instance = ec2.describe_instances(InstanceIds=[bastion["InstanceId"]])["Reservations"][0][
            "Instances"
        ][0]
        return instance["State"]["Name"] == "running" and instance["PublicIpAddress"]

    door, key = until(public_address), paramiko.Ed25519Key(filename=str(key_file))
    gateway = until(lambda: connect(door, key))
    with ThreadPoolExecutor(nodes) as pool:
        list(pool.map(lambda address: until(lambda: connect(address, key, gateway)), addresses))
    print(f"{nodes} nodes answer through {door}")


def time_in_lab(nodes):
    from tests.lab.harness import Lab

    with Lab(boot_seconds=10, api_latency=0.1) as lab:
        start = time.monotonic()
        result = lab.run([sys.executable, __file__, "--nodes", nodes], timeout=600)
        print(
            f"{result.stdout.strip()} after {time.monotonic() - start:.1f} s and {len(lab.calls)} API calls"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--lab", action="store_true", help="start a lab with 10 s boots and 100 ms calls")
    arguments = parser.parse_args()
    logging.getLogger("paramiko").setLevel(logging.CRITICAL)  # it logs each refused attempt
    if arguments.lab:
        time_in_lab(arguments.nodes)
    elif not os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://127.0.0.1:"):
        parser.error("this runs only in the lab: pass --lab")
    else:
        with tempfile.TemporaryDirectory() as folder:
            up(arguments.nodes, Path(folder, "key"))


if __name__ == "__main__":
    main()
