"""What is damaged never counts as absent, and no clean-up is skipped."""

import json

from tests.lab.ec2.clusters import EMPTY, launches, status, up
from tests.reading import assert_refused


def cut(lab, name):
    [path] = (lab.state_dir / "clusters/default").glob(name)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) * 3 // 5])
    return lambda: path.write_bytes(whole)


def test_each_file_of_the_state_folder_cut_short(lab):
    up(lab, "--no-bastion", "--region", "us-east-2")
    (lab.home / "make.py").write_text("open('model.bin', 'w')")
    train = ("train", "make.py", "--launcher", "direct")
    lab.ec2ddp(*train)
    for name, command in (
        ("deployed-*.json", train),
        ("cluster.json", ["fetch"]),
        ("inner_ed25519", ["up", "--yes"]),
        ("origin.json", ["status"]),
    ):
        cut(lab, name)
        lab.ec2ddp(*command)
    assert json.loads((lab.state_dir / "clusters/default/origin.json").read_text())["region"] == "us-east-2"
    for name, command in (
        ("id_ed25519", ["fetch"]),
        ("id_ed25519", ["up", "--yes"]),
        ("known_hosts", ["fetch"]),
    ):
        mend = cut(lab, name)
        assert_refused(lab.ec2ddp(*command, check=False), 1, name)
        mend()

    for name in ("origin.json", "cluster.json", "id_ed25519"):
        cut(lab, name)
    for command in (
        ["down", "--yes"],
        ["down", "--yes", "--region", "us-west-2"],
        ["status"],
        ["up", "--yes"],
    ):
        assert_refused(lab.ec2ddp(*command, check=False), 1, "origin.json is damaged", "ls --all-regions")
    assert "us-east-2" in lab.ec2ddp("ls", "--all-regions").stdout
    lab.ec2ddp("down", "--yes", "--region", "us-east-2")
    assert not lab.instances("us-east-2")


def test_a_damaged_record_on_aws_gives_no_fresh_budget(lab):
    hosts = up(lab, "--spot", "--no-bastion", "--budget", 2)
    hosts["node0"].vanish()
    [pair] = lab.client("ec2").describe_key_pairs()["KeyPairs"]
    lab.client("ec2").create_tags(
        Resources=[pair["KeyPairId"]], Tags=[{"Key": "ec2ddp:budget", "Value": "two"}]
    )
    for command in ("up", "resume"):
        assert_refused(lab.ec2ddp(command, "--yes", check=False), 1, "damaged", "ec2ddp down")
    assert len(launches(lab)) == 1
    lab.ec2ddp("down", "--yes")
    assert lab.inventory() == EMPTY


def test_a_teammate_with_a_copy_of_the_state_folder_sees_the_cluster(lab):
    up(lab, "--no-bastion")
    teammate = {"AWS_ACCESS_KEY_ID": "teammate", "USER": "teammate", "LOGNAME": "teammate"}
    seen = json.loads(lab.ec2ddp("status", "--json", env=teammate).stdout)
    assert (seen["state"], seen["owner"]) == ("running", status(lab)["owner"])


PROGRAM = """
import subprocess, ec2ddp

class Broken(ec2ddp.Console):
    def __init__(self, channel):
        super().__init__(yes=True)
    def say(self, message):
        if closed:
            raise RuntimeError("the channel is closed")

closed = False
with ec2ddp.up(ec2ddp.ClusterSpec(nodes=2, bastion=False), console=Broken("#training")) as cluster:
    cluster.train(ec2ddp.Job("make.py", launcher="direct"))
    cluster.close()
    ec2ddp.up(ec2ddp.ClusterSpec(nodes=1))
    print("left open:", repr(subprocess.getoutput("sleep 1; ss -Htn state established dport = :22")))
    closed = True
"""


def test_from_python_no_console_keeps_a_cluster_alive_and_no_login_stays_open(lab):
    (lab.home / "make.py").write_text("open('model.bin', 'w')")
    assert "left open: ''" in lab.run([lab.python, "-c", PROGRAM]).stdout
    assert lab.inventory() == EMPTY
    assert list(lab.home.glob("ec2ddp-runs/*/node0/model.bin"))
