"""The week around a long job on EC2: a proxy, a failure that is looked into, and the bill."""

import json
import sys

import pytest

from tests.lab.ec2.clusters import EMPTY, lose_local_state, status, up
from tests.lab.harness import wait_until
from tests.reading import assert_refused

# It connects from an address that the office's firewall lets out, and notes what it was asked for.
RELAY = """
import os, select, socket, sys
print(*sys.argv[1:], file=open(sys.argv[0] + ".log", "a"), flush=True)
link = socket.socket()
link.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 7)
link.connect((sys.argv[1], int(sys.argv[2])))
while True:
    is_mine = 0 in select.select([0, link], [], [])[0]
    if not (data := os.read(0, 65536) if is_mine else link.recv(65536)):
        break
    link.sendall(data) if is_mine else (sys.stdout.buffer.write(data), sys.stdout.flush())
"""
FIREWALL = """table inet office {
 chain out {
  type filter hook output priority 0; meta mark != 7 tcp dport 22 reject with tcp reset
 }
}
"""


def history(lab, *args):
    return json.loads(lab.ec2ddp("cost", "--history", "--json", *args).stdout)


@pytest.fixture
def office(lab):
    """A laptop whose port 22 leads out only through the relay."""
    (lab.home / ".ssh").mkdir(exist_ok=True)
    (lab.home / ".ssh/relay.py").write_text(RELAY)
    lab.run(["nft", "-f", "-"], input=FIREWALL)
    yield lab
    lab.run(["nft", "delete", "table", "inet", "office"])


def test_a_cluster_is_used_through_the_user_s_proxy_and_its_bill_is_kept(office):
    lab, config = office, office.home / ".ssh/config"
    habits = "Host *\n  Port 2222\n  RequestTTY force\n  RemoteCommand tmux attach\n  User me\n"
    config.write_text("Host ec2ddp-*\n  ProxyCommand no-such-proxy %h\n")
    assert_refused(lab.ec2ddp("up", "--yes", check=False), 1, "proxy in your SSH config", "no-such-proxy")
    config.write_text(
        f"Host ec2ddp-*\n  ProxyCommand {sys.executable} {config.parent}/relay.py %h %p %k\n{habits}"
    )
    hosts = up(lab)
    (lab.home / "job.py").write_text("import time\nwidth = 48\ntime.sleep(2)\nbreakpoint()\nwidth = 0\n")
    done = lab.ec2ddp(
        "train", "job.py", "--launcher", "direct", "--debug", "--label", "a", input="p width\nc\n"
    )
    assert "p width\n48\n" in done.stdout
    assert "/work" in lab.ec2ddp("ssh", "--run", "a", "--", "pwd").stdout
    door = status(lab)["hosts"][0]
    assert set((config.parent / "relay.py.log").read_text().splitlines()) == {
        f"{door['public_address']} 22 {door['id']}"
    }

    # A pattern for addresses counts too.
    config.write_text(config.read_text().replace("ec2ddp-*", f"{hosts['bastion'].public_ip[:4]}*"))
    assert lab.ec2ddp("ssh", "bastion", "--", "echo in").stdout.strip() == "in"
    assert not history(lab)["clusters"][0]["is_final"]
    spent = json.loads(lab.ec2ddp("down", "--yes", "--json").stdout)["spent_usd"]
    assert lab.inventory() == EMPTY
    [bill], [month, *_] = history(lab, "--offline").values()
    assert bill["is_final"] and bill["spent_usd"] == spent and len(bill["runs"]) == month["clusters"] == 1
    parts = [bill[part] for part in ("training_usd", "setup_usd", "idle_usd")]
    assert min(parts) > 0 and sum(parts) == pytest.approx(spent)
    assert "not of one that you have" in lab.ec2ddp("cost").stderr


def test_a_cluster_is_reached_through_a_jump_host(lab):
    [gateway] = lab.plain_hosts(1)
    (lab.home / ".ssh").mkdir(exist_ok=True)
    (lab.home / ".ssh/config").write_text(
        f"Host gate\n HostName {gateway.name}\n User ubuntu\n IdentityFile {lab.plain_key}\n"
        " StrictHostKeyChecking no\n UserKnownHostsFile /dev/null\n"
        "Host ec2ddp-*\n ProxyJump gate\n"
    )
    up(lab, "--no-bastion", "--ssh-cidr", f"{gateway.private_ip}/32")
    assert lab.ec2ddp("ssh", "--", "echo $SSH_CLIENT").stdout.split()[0] == gateway.private_ip


@pytest.mark.soak
def test_a_cluster_that_removed_itself_has_its_metrics_and_its_bill_in_the_store(account):
    lab, store = account, ("--store", "s3://ec2ddp-team/runs")
    job = """echo '{"step": 1, "val_loss": 3}' >metrics.jsonl; sleep 3"""
    lab.ec2ddp("run", "--command", job, *store, "--detach", "--yes", timeout=300)
    wait_until(lambda: status(lab)["state"] == "empty", 240, "the cluster to remove itself")
    assert json.loads(lab.ec2ddp("report", "--json").stdout)["runs"][0]["metrics"] == {"val_loss": 3}
    [before] = history(lab)["clusters"]
    assert before["is_final"] and before["training_usd"] > 0
    lab.ec2ddp("down", "--yes")
    lose_local_state(lab)
    assert history(lab)["clusters"] == [] and history(lab, *store)["clusters"] == [before]


@pytest.mark.soak
def test_a_failure_does_not_end_the_cluster_at_once(lab):
    up(lab, "--when-done", "stop")
    lab.ec2ddp("train", "--command", "exit 3", "--enqueue")
    wait_until(lambda: status(lab)["runs"][0]["state"] == "failed", what="the failure")
    lab.run(["sleep", "15"])  # Three times what the supervisor waits after a success.
    assert lab.ec2ddp("train", "--command", "exit 4", "--keep", check=False).returncode == 4
    log = "cat ec2ddp/queue/log"
    wait_until(
        lambda: "stays up" in lab.ec2ddp("ssh", "bastion", "--", log).stdout, what="the supervisor's end"
    )
    assert status(lab)["state"] == "running"
    lab.ec2ddp("train", "--command", "true")
    wait_until(lambda: status(lab)["state"] == "stopped", 120, "the cluster to stop")
