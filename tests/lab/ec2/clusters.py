"""Short-hands for tests of EC2 clusters."""

import json
import shutil

from tests.lab.harness import wait_until

EMPTY = {kind: {} for kind in ("instances", "volumes", "interfaces", "groups", "keys", "placement_groups")}


def up(lab, *args, **options):
    """Returns the lab's hosts by their names in the cluster."""
    hosts = json.loads(lab.ec2ddp("up", "--yes", "--json", *args, **options).stdout)["hosts"]
    return {host["name"]: lab.host(host["id"]) for host in hosts}


def up_until_ssh(api_lab, *args):
    """`up` as far as it gets with hosts that do not boot. Returns the names in the cluster's record."""
    record = api_lab.state_dir / "clusters/default/cluster.json"
    assert not record.exists()
    process = api_lab.start_ec2ddp("up", "--yes", *args)
    wait_until(lambda: record.exists() or process.poll() is not None, 120, "`up` to record the cluster")
    was_waiting = process.poll() is None
    process.kill()
    said = process.communicate()[1]
    assert was_waiting, said
    return [host["name"] for host in json.loads(record.read_text())["hosts"]]


def status(lab, *args):
    return json.loads(lab.ec2ddp("status", "--json", *args).stdout)


def changes(lab):
    return [call.action for call in lab.calls if call.changing]


def launches(lab):
    return [call for call in lab.calls if call.action == "RunInstances" and not call.params.get("DryRun")]


def lose_local_state(lab):
    shutil.rmtree(lab.state_dir)


def work(run_id):
    return f"/home/ubuntu/ec2ddp/runs/{run_id}/work"


def requests(lab, *args, **options):
    """What a dry run would send, by action."""
    found = {}
    for request in json.loads(lab.ec2ddp("up", "--dry-run", *args, **options).stdout)["requests"]:
        found.setdefault(request["action"], []).append(request["parameters"])
    return found


def ssh_sources(lab):
    groups = lab.client("ec2").describe_security_groups()["SecurityGroups"]
    return sorted(
        r["CidrIp"] for group in groups for rule in group["IpPermissions"] for r in rule["IpRanges"]
    )


def group(lab, door):
    groups = lab.client("ec2").describe_security_groups()["SecurityGroups"]
    [found] = [g for g in groups if g["GroupName"] != "default" and g["GroupName"].endswith("-door") == door]
    return found


def shrink_disk(host, megabytes):
    """Until its next boot, the host has only so much room for ec2ddp's folder."""
    mount = f"mount -t tmpfs -o size={megabytes}m,uid=$(id -u ubuntu) small ec2ddp"
    host.run(f"cd /home/ubuntu && cp -a ec2ddp /tmp/old && {mount} && cp -a /tmp/old/. ec2ddp", user="root")
