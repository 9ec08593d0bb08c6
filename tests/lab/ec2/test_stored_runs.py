"""A run has succeeded only when it is stored, and nothing ends while it holds the only copy."""

import json

import pytest

from tests.lab.ec2.clusters import status, up
from tests.lab.harness import wait_until
from tests.reading import assert_refused, seen_by_reads, write_files

STORE = ["--store", "s3://ec2ddp-team/nights"]
READS = ["reads.py", "--launcher", "direct"]
LARGE = [*READS, "--env", "THEN=open('model.bin', 'wb').write(os.urandom(50_000_000))"]
ROOT = "/home/ubuntu/ec2ddp"


def fill(bastion):
    bastion.run(
        f"mkdir -p {ROOT}/saves && mount -t tmpfs -o size=30m,uid=$(id -u ubuntu) t {ROOT}/saves", user="root"
    )


def models(lab):
    return [path.stat().st_size for path in lab.home.glob("ec2ddp-runs/*/node0/model.bin")]


def test_what_the_store_cannot_take_is_no_success_and_down_fetches_it(account):
    fill(up(account, "--spot")["bastion"])
    assert_refused(account.ec2ddp("train", *LARGE, check=False), 1, "could not take it", "model.bin")
    [run] = status(account)["runs"]
    assert (run["state"], run["cause"], run["stored"]) == ("failed", "store", False)
    assert "It is fetched first" in account.ec2ddp("down", "--yes").stderr
    assert models(account) == [50_000_000]


@pytest.mark.soak
def test_the_morning_commands_keep_a_model_that_only_a_stopped_node_has(account):
    lab, hosts = account, up(account, "--when-done", "stop")
    fill(hosts["bastion"])
    run_id = lab.ec2ddp("train", *LARGE, "--enqueue").stdout.strip()
    for host in hosts.values():
        lab.wait_state(host.name, "stopped", 240)
    assert f"Run {run_id} is not all in the store" in lab.ec2ddp("status").stdout
    assert_refused(lab.ec2ddp("fetch", "--all", check=False), 1, "`ec2ddp up` starts it")
    lab.wait_state(hosts["bastion"].name, "stopped", 60)
    lab.clear_calls()
    assert_refused(lab.ec2ddp("down", "--yes", check=False), 1, "The rest is on node0")
    assert not [call for call in lab.calls if call.changing]
    up(lab)
    lab.ec2ddp("down", "--yes")
    assert models(lab) == [50_000_000]


def test_a_node_that_is_lost_during_the_last_copy_takes_the_run_back(account):
    lab, hosts = account, up(account, "--spot", "--unattended")
    hosts["node0"].shape(8)
    source = write_files(lab.home.parent / "rows", {"a": "fixed"})
    run_id = lab.ec2ddp("train", *LARGE, "--data", f"data={source}", "--enqueue", "--", "data").stdout.strip()
    write_files(source, {"a": "newer"})
    wait_until(lambda: list(hosts["node0"].path(f"{ROOT}/saves/{run_id}").glob("*.json")), 90)
    assert status(lab)["runs"][0]["state"] == "running"
    hosts["node0"].vanish()
    assert seen_by_reads(lab.ec2ddp("logs", "--follow").stdout)[-1] == {"data/a": "fixed"}
    [run] = status(lab)["runs"]
    assert (run["state"], run["attempts"], run["stored"]) == ("succeeded", 2, True)


def test_the_queue_outlives_the_bastion(account):
    lab, hosts = account, up(account)
    source, gate, ids = lab.home.parent / "rows", ["--env", "GATE=/tmp/go"], []
    for text in "123":
        write_files(source, {"a": text})
        job = [*READS, *gate, "--data", f"data={source}", *(["--after", ids[-1]] if ids else [])]
        ids.append(lab.ec2ddp("train", *job, "--enqueue", "--", "data").stdout.strip())
    wait_until(hosts["node0"].path(f"{ROOT}/spare-queue/{ids[-1]}.plan").exists, 60)
    hosts["bastion"].vanish()
    assert "has the queue's 3 runs back" in lab.ec2ddp("up", "--yes").stderr
    hosts["node0"].run("touch /tmp/go")
    for run_id, text in zip(ids, "123", strict=True):
        assert seen_by_reads(lab.ec2ddp("logs", run_id, "--follow").stdout) == [{"data/a": text}]


def test_a_guests_fetch_is_not_the_owners_and_a_new_node_undoes_none(account):
    lab, home = account, account.home.parent / "ben"
    (home / ".ssh").mkdir(parents=True)
    lab.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / ".ssh/id_ed25519"])
    ben = {"AWS_ACCESS_KEY_ID": "ben", "EC2DDP_HOME": str(home / "state"), "HOME": str(home)}
    hosts = up(lab, "--spot")
    joining = json.loads(lab.ec2ddp("share", home / ".ssh/id_ed25519.pub", "--json").stdout)["join"]
    lab.ec2ddp(*joining.split()[1:], env=ben)
    lab.ec2ddp("train", "--command", "echo x >model.bin")
    lab.ec2ddp("fetch", "--all", "--to", home / "runs", env=ben)
    assert "model.bin" in lab.ec2ddp("down", "--dry-run").stderr
    lab.ec2ddp("fetch")
    hosts["node0"].vanish()
    up(lab)
    assert "not been fetched" not in lab.ec2ddp("down", "--dry-run").stderr


@pytest.mark.soak
def test_two_clusters_of_one_name_and_store_never_run_one_run(account):
    lab, ben = account, {"AWS_ACCESS_KEY_ID": "ben", "EC2DDP_HOME": f"{account.state_dir}-ben"}
    up(lab, "--no-bastion", *STORE), up(lab, "--no-bastion", *STORE, env=ben)
    job = [
        "exact.py",
        "--launcher",
        "direct",
        "--checkpoint",
        "ckpt",
        "--mirror-every",
        "2s",
        "-d",
        "--",
        "file",
        9999,
    ]
    anns = lab.ec2ddp("train", *job).stdout.strip()
    wait_until(lambda: status(lab)["runs"][0]["saves"], 90)
    assert json.loads(lab.ec2ddp("status", "--json", env=ben).stdout)["runs"][0]["state"] == "running"
    assert_refused(lab.ec2ddp("resume", anns, env=ben, check=False), 1, "is running")
    assert_refused(lab.ec2ddp("stop", anns, env=ben, check=False), 1, "Stop it there")
    lab.ec2ddp("stop")
    assert "Going on from" not in lab.ec2ddp("train", *job, env=ben).stderr
    lab.ec2ddp("stop", env=ben)
    resuming = [lab.start_ec2ddp("resume", anns, "-d", env=env) for env in ({}, ben)]
    assert sorted(process.wait(120) for process in resuming) == [0, 1]

    # As if the other had seen no sign of it for five minutes.
    claim = json.dumps(["elsewhere/cy/default", 0])
    lab.client("s3").put_object(Bucket="ec2ddp-team", Key=f"nights/claims/{anns}/3", Body=claim)
    wait_until(
        lambda: (
            not any(lab.host(one["InstanceId"]).run("ls ec2ddp/active").stdout for one in lab.instances())
        ),
        60,
    )


def test_results_stay_in_the_bucket_feed_the_next_cluster_and_go_with_rm(account):
    lab, cluster = account, ["--no-bastion", "--yes", *STORE]
    assert_refused(lab.ec2ddp("run", *READS, "--no-fetch", "--yes", check=False), 2, "Add --store")
    given = ["--data", f"data={write_files(lab.home.parent / 'rows', {'a': '1'})}"]
    make = ["--env", "THEN=open('model.bin', 'w').write('weights')", "--label", "made"]
    lab.ec2ddp("run", *READS, *given, *make, "--no-fetch", *cluster)
    assert not (lab.home / "ec2ddp-runs").exists()
    assert lab.ec2ddp("files", "made").stdout.split() == ["7", "B", "node0/model.bin"]
    second = lab.ec2ddp("run", *READS, *given, "--data", "m=run:made/model.bin", *cluster, "--", "m", "data")
    assert (
        seen_by_reads(second.stdout) == [{"m": "weights", "data/a": "1"}] and "Storing" not in second.stderr
    )
    first, last = (run["id"] for run in status(lab)["runs"])

    def requests(*command):
        lab.clear_calls()
        lab.ec2ddp(*command)
        return [call for call in lab.calls if call.action == "GetObject" or call.action.startswith("List")]

    assert not [call for call in requests("logs", last) if first in str(call.params)]
    assert not [call for call in requests("status") if first in str(call.params)]
    lab.ec2ddp("rm", first, "--yes")
    assert (lab.home / lab.ec2ddp("fetch", last, "--to", "again").stdout.strip() / "code/reads.py").exists()
    lab.ec2ddp("rm", "--older-than", "1s", "--yes")
    assert not status(lab)["runs"]
    left = lab.client("s3").list_objects_v2(Bucket="ec2ddp-team")["Contents"]
    *bills, index = (one["Key"] for one in left)
    assert index == "nights/index/runs.json"
    assert bills and all(key.startswith("nights/bills/") for key in bills)
