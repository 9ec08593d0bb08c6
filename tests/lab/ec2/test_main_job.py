"""up, train and down on one cluster, in this order, over real SSH and with the security groups enforced."""

import json
import re
import stat
import sys

import pytest

from tests.lab.ec2.clusters import EMPTY, changes, group, launches, lose_local_state, ssh_sources, status, up
from tests.lab.harness import wait_until
from tests.reading import assert_refused


@pytest.fixture(scope="module")
def hosts(module_lab):
    assert module_lab.inventory() == EMPTY
    return up(module_lab, "--nodes", 2)


def losses(output):
    return [float(loss) for loss in re.findall(r"^\[node0.*\] epoch .* loss (\S+)", output, re.MULTILINE)]


def test_up_makes_what_the_design_says(module_lab, hosts):
    nodes, bastion = (call.params for call in launches(module_lab))
    image = module_lab.client("ec2").describe_images(ImageIds=[nodes["ImageId"]])["Images"][0]
    assert (nodes["InstanceType"], nodes["MinCount"], bastion["InstanceType"]) == (
        "g4dn.xlarge",
        2,
        "t3.xlarge",
    )
    assert "PyTorch 2.14" in image["Name"]
    for request, size in ((nodes, 100), (bastion, 30)):
        disk = request["BlockDeviceMappings"][0]["Ebs"]
        assert (disk["VolumeSize"], disk["VolumeType"], disk["Encrypted"]) == (size, "gp3", True)
        assert request["MetadataOptions"]["HttpTokens"] == "required"
    assert len({instance["Placement"]["AvailabilityZone"] for instance in module_lab.instances()}) == 1
    assert ssh_sources(module_lab) == [f"{module_lab.laptop_ip}/32"]
    assert hosts["bastion"].ssh_logins() == 1


def test_only_the_bastion_takes_ssh_from_outside(module_lab, hosts):
    def can_connect(host):
        dial = f"import socket; socket.create_connection(({host.public_ip!r}, 22), 1)"
        return module_lab.run([sys.executable, "-c", dial], check=False).returncode == 0

    assert [can_connect(host) for host in hosts.values()] == [True, False, False]
    hosts["node0"].run(f"ping -c 1 {hosts['node1'].private_ip}")


def test_the_bastion_reaches_the_nodes_without_the_user_s_secrets(module_lab, hosts):
    assert hosts["bastion"].run("ssh node1 hostname").stdout == hosts["node1"].run("hostname").stdout
    key = module_lab.state_dir / "clusters/default/id_ed25519"
    assert stat.S_IMODE(key.stat().st_mode) == 0o400
    for secret in (key.read_text().splitlines()[4], module_lab.env["AWS_SECRET_ACCESS_KEY"]):
        for host in hosts.values():
            search = "grep -rlFf - /home /var/lib/cloud /var/lib/ec2ddp"
            assert host.run(search, "root", input=secret, check=False).returncode == 1


def test_a_second_up_changes_nothing(module_lab, hosts):
    before, made = module_lab.inventory(), changes(module_lab)
    assert "already as asked" in module_lab.ec2ddp("up", "--nodes", 2, "--ttl", "8h").stderr
    assert (module_lab.inventory(), changes(module_lab)) == (before, made)
    other = module_lab.ec2ddp("up", "--instance-type", "g5.xlarge", "--yes", check=False)
    assert_refused(other, 2, "this cluster has g4dn.xlarge")


@pytest.mark.parametrize(("mode", "ranks"), [("singlegpu", 1), ("multigpu", 2), ("torchrun", 2)])
def test_each_mode_learns(module_lab, hosts, mode, ranks):
    output = module_lab.ec2ddp("train", mode, 4, 2).stdout
    assert len(losses(output)) == 4 and losses(output)[-1] < losses(output)[0] / 2
    assert len(re.findall(rf"rank \d of {ranks} ", output)) == ranks
    assert ("[node1" in output) == (mode == "torchrun")


def test_torchrun_resumes_on_both_nodes_and_is_fetched(module_lab, hosts):
    first = json.loads(module_lab.ec2ddp("status", "--json").stdout)["runs"][-1]["id"]
    assert len(losses(module_lab.ec2ddp("train", "torchrun", "--from", first, 5, 1).stdout)) == 1
    folder = module_lab.home / module_lab.ec2ddp("fetch").stdout.strip()
    assert (folder / "node0/snapshot.pt").stat().st_size > 0
    assert "copying snapshot.pt from node0" in (folder / "node1.log").read_text()


def test_status_ls_and_cost(module_lab, hosts):
    now = status(module_lab)
    assert (now["name"], now["state"], len(now["hosts"])) == ("default", "running", 3)
    assert [(run["state"], run["exit_code"]) for run in now["runs"]] == [("succeeded", 0)] * 4
    assert now["hourly_usd"] == pytest.approx(2 * 0.526 + 0.1664 + 230 * 0.08 / 730 + 3 * 0.005)
    cost = json.loads(module_lab.ec2ddp("cost", "--json").stdout)
    assert cost["hourly_usd"] == now["hourly_usd"]
    assert 0 < now["spent_usd"] < cost["spent_usd"] < now["hourly_usd"]
    assert re.search(r"default +us-west-2 +tester/root +running +2", module_lab.ec2ddp("ls").stdout)


def test_ssh_forwards_ports_and_its_config_works_alone(module_lab, hosts):
    hosts["node1"].popen("echo hello >page; python3 -m http.server --bind 127.0.0.1 6006")
    tunnel = module_lab.start_ec2ddp("ssh", "node1", "-L", "7007:6006", "--", "sleep", 60)
    wait_until(lambda: module_lab.run(["curl", "-s", "127.0.0.1:7007/page"], check=False).stdout == "hello\n")
    tunnel.kill()
    (module_lab.home / "config").write_text(module_lab.ec2ddp("ssh", "--config").stdout)
    assert module_lab.run(["ssh", "-F", "config", "ec2ddp-default-node1", "cat page"]).stdout == "hello\n"


def test_a_new_address_replaces_ec2ddp_s_own_rule_alone(module_lab, hosts):
    own = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": "192.0.2.0/24"}]}
    door = group(module_lab, door=True)["GroupId"]
    module_lab.client("ec2").authorize_security_group_ingress(GroupId=door, IpPermissions=[own])
    address = module_lab.change_laptop_address()
    assert "address has changed" in module_lab.ec2ddp("exec", "--", "true").stderr
    assert ssh_sources(module_lab) == ["192.0.2.0/24", f"{address}/32"]


def test_training_fails_without_the_rule_within_the_group(module_lab, hosts):
    """SSH stays open, so it is the training's own traffic that is cut."""
    ec2, inner = module_lab.client("ec2"), group(module_lab, door=False)
    rule = inner["IpPermissions"][0]
    kept = [rule | {"IpProtocol": "tcp", "FromPort": port, "ToPort": port} for port in (22, 29500)]
    ec2.authorize_security_group_ingress(GroupId=inner["GroupId"], IpPermissions=kept)
    ec2.revoke_security_group_ingress(GroupId=inner["GroupId"], IpPermissions=[rule])
    blocked = module_lab.ec2ddp("train", "torchrun", 4, 2, "--fresh", check=False)
    assert_refused(blocked, 1, "node1 cannot open a TCP connection to node0", "security group")
    doctor = module_lab.ec2ddp("doctor", "--json", check=False)
    verdicts = {check["name"]: check["status"] for check in json.loads(doctor.stdout)["checks"]}
    assert doctor.returncode == 1
    assert [verdicts[name] for name in ("ping", "rendezvous port", "ephemeral ports")] == [
        "warning",
        "ok",
        "failed",
    ]
    module_lab.ec2ddp("up")
    assert rule in group(module_lab, door=False)["IpPermissions"]


def test_a_changed_host_key_is_refused(module_lab, hosts):
    key = "/etc/ssh/ssh_host_ed25519_key"
    hosts["node1"].run(f"rm {key}*; ssh-keygen -q -t ed25519 -N '' -f {key}", "root")
    hosts["node1"].reboot()
    assert_refused(module_lab.ec2ddp("exec", "--", "true", check=False), 1, "node1", "host key has changed")


def test_down_needs_neither_ssh_nor_local_state(module_lab, hosts):
    lose_local_state(module_lab)
    module_lab.cut_laptop()
    before = module_lab.inventory()
    assert "key pair" in module_lab.ec2ddp("down", "--dry-run").stderr
    assert_refused(module_lab.ec2ddp("down", check=False), 2, "--yes")
    assert module_lab.inventory() == before
    made = len(changes(module_lab))
    assert re.search(r"cost about \$0\.\d\d", module_lab.ec2ddp("down", "--yes").stdout)
    assert changes(module_lab)[made] == "TerminateInstances"
    assert module_lab.inventory() == EMPTY
    assert "no cluster" in module_lab.ec2ddp("down", "--yes").stderr
