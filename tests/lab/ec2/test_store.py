"""The bastion's disk as the store: no host goes with the only copy of work."""

import json
import re
import time

from tests.lab.ec2.clusters import changes, requests, shrink_disk, status, up, work
from tests.lab.harness import wait_until
from tests.reading import copy_jobs, read_until

ROOT = "/home/ubuntu/ec2ddp"
EXACT = ["exact.py", "--launcher", "direct", "--checkpoint", "ckpt"]
DROP = "table ip f { chain c { type filter hook input priority 0; %s; }; }"
WHEN_TOLD = """
import os, time
open("early.bin", "w").write("early")
while not os.path.exists("/tmp/go"):
    time.sleep(0.2)
open("model.bin", "wb").write(bytes(%d))
"""
GROWING = """
import ec2ddp_job, os, sys, time
if os.path.exists("last.bin"):
    print("found", len(open("rows.csv").readlines()) - 1, "rows at step", open("last.bin").read()[1:])
    sys.exit()
rows = open("rows.csv", "a", buffering=1)
print(os.urandom(2_500_000).hex(), file=rows)
for step in range(1, 6):
    ec2ddp_job.step(), print(step, file=rows), open("last.bin", "w").write(f"\\0{step}")
    while f'"saves":{step}' not in open(os.environ["EC2DDP_RUN_FOLDER"] + "/state.json").read():
        ec2ddp_job.step(), time.sleep(0.05)
time.sleep(600)
"""


def start(lab, source, *flags):
    (lab.home / "job.py").write_text(source)
    return lab.ec2ddp("train", "job.py", "--launcher", "direct", "-d", *flags).stdout.strip()


def fetched(lab):
    return sorted(path.name for path in lab.home.glob("ec2ddp-runs/*/node0/*.bin"))


def stored(bastion, run_id, name):
    return bastion.path(f"{ROOT}/mirror/node0/runs/{run_id}/{name}")


def test_an_on_demand_node_that_is_lost_alone_resumes_with_its_code_and_save(lab):
    hosts = up(lab)
    job = [*EXACT, "-d", "--", "steps", 8, "--hold-in", 8]
    run_id = lab.ec2ddp("train", *job, cwd=copy_jobs(lab.home)).stdout.strip()
    wait_until(lambda: status(lab)["runs"][0]["saves"])
    hosts["node0"].vanish()
    (lab.home / "exact.py").unlink()
    assert f"{run_id}: save" in lab.ec2ddp("down", "--dry-run").stderr
    assert re.search(r"resuming with save \d.*\n.*starting from [1-7]", lab.ec2ddp("resume", "--yes").stdout)


def test_outputs_come_back_with_the_save_and_a_log_sends_only_its_tail(lab):
    node = up(lab, "--spot")["node0"]
    before = node.bytes_sent()
    start(lab, GROWING)
    wait_until(lambda: status(lab)["runs"][0]["saves"] == 5, 90)
    assert 5e6 < node.bytes_sent() - before < 7e6
    node.vanish()
    assert "found 5 rows at step 5" in lab.ec2ddp("resume", "--yes").stdout


def test_all_spot_nodes_go_at_once_and_the_shards_stay_together(lab):
    hosts = up(lab, "--nodes", 2, "--spot")
    lab.ec2ddp("train", *EXACT, "-d", "--", "shards", 12, "--hold-in", 12, cwd=copy_jobs(lab.home))
    wait_until(lambda: status(lab)["runs"][0]["saves"] >= 2)
    for name in ("node0", "node1"):
        hosts[name].vanish()
    assert min(map(int, re.findall(r"starting from (\d+)", lab.ec2ddp("resume", "--yes").stdout))) >= 2


def test_a_store_that_is_out_of_reach_or_full_is_reported_and_the_idle_limit_waits(lab):
    hosts = up(lab, "--spot")
    bastion, node = hosts["bastion"], hosts["node0"]
    bastion.run(
        f"mkdir {ROOT}/mirror && mount -t tmpfs -o size=230m,uid=$(id -u ubuntu) t {ROOT}/mirror", user="root"
    )
    run_id = start(lab, WHEN_TOLD % 50_000_000)
    wait_until(lambda: "code.json" in bastion.run(f"find {ROOT}/mirror").stdout)
    up(lab, "--idle", "6s")
    bastion.nft(DROP % f"ip saddr {node.private_ip} tcp dport 22 reject with tcp reset")
    node.run("touch /tmp/go")
    wait_until(lambda: "not all in the store" in node.path(work(run_id)).with_name("log").read_text())
    bastion.nft("delete table ip f")
    said = []  # It is shown if the wait fails.
    wait_until(
        lambda: said.append(lab.ec2ddp("status").stdout) or "no room for model.bin" in said[-1], what=said
    )
    time.sleep(12)
    assert lab.state(node.name) == "running"
    bastion.run(
        f"cp -a {ROOT}/mirror /tmp/m && umount {ROOT}/mirror && cp -a /tmp/m/. {ROOT}/mirror", user="root"
    )
    lab.wait_state(node.name, "terminated", 90)
    lab.wait_state(bastion.name, "stopped", 90)
    lab.ec2ddp("fetch")
    assert fetched(lab) == ["early.bin", "model.bin"]


def test_a_new_bastion_gets_what_the_old_one_had(lab):
    hosts = up(lab, "--spot")
    hosts["node0"].run("touch /tmp/go")
    run_id = start(lab, WHEN_TOLD % 1, "--checkpoint", "model.bin")
    lab.ec2ddp("logs", "--follow")
    # The last copy may outlast that command, and would wait half a minute for a silent bastion.
    wait_until(lambda: not hosts["node0"].run(f"find {ROOT}/active -name '{run_id}*'").stdout)
    hosts["bastion"].vanish()
    wait_until(stored(up(lab)["bastion"], run_id, "code.json").exists)
    wait_until(lambda: hosts["node0"].run("pgrep -f '[r]unner.uploader'", check=False).returncode)
    hosts["node0"].vanish()
    lab.ec2ddp("fetch")
    assert fetched(lab) == ["early.bin", "model.bin"]


def test_a_run_whose_last_save_is_cut_short_has_not_succeeded(lab):
    hosts = up(lab, "--spot")
    run_id = start(lab, WHEN_TOLD % 100_000_000)
    wait_until(lambda: status(lab)["runs"][0]["saves"])
    hosts["node0"].shape(8)
    hosts["node0"].run("touch /tmp/go")
    wait_until(lambda: list(hosts["bastion"].path(f"{ROOT}/saves/{run_id}/blobs").glob(".*")))
    hosts["node0"].vanish()
    lab.ec2ddp("fetch")
    assert (status(lab)["runs"][0]["state"], fetched(lab)) == ("interrupted", ["early.bin"])


def test_a_stopped_cluster_is_read_without_starting_a_node(lab):
    hosts = up(lab, "--nodes", 2)
    lab.ec2ddp("train", *EXACT, "--", "shards", 1, cwd=copy_jobs(lab.home))
    up(lab, "--idle", "8s")
    for host in hosts.values():
        lab.wait_state(host.name, "stopped", 90)
    deadline = status(lab)["deadline"]
    assert "[node1 rank1] saved 1" in lab.ec2ddp("logs").stdout
    folder = lab.home / lab.ec2ddp("fetch").stdout.strip()
    assert (folder / "checkpoint/rank1.pt").exists() and (folder / "node1/result.txt").exists()
    started = {i for call in lab.calls if call.action == "StartInstances" for i in call.params["InstanceIds"]}
    assert started == {hosts["bastion"].name} and changes(lab)[-1] == "StopInstances"
    assert status(lab)["deadline"] == deadline


def test_with_no_room_for_a_second_copy_the_save_still_reaches_the_store(lab):
    hosts = up(lab, "--spot")
    shrink_disk(hosts["node0"], 280)
    start(
        lab,
        "import time\nopen('model.bin', 'wb').write(bytes(50_000_000))\ntime.sleep(600)",
        "--checkpoint",
        "model.bin",
    )
    wait_until(lambda: status(lab)["runs"][0]["saves"])
    hosts["node0"].vanish()
    assert (
        lab.home / lab.ec2ddp("fetch").stdout.strip() / "checkpoint/model.bin"
    ).stat().st_size == 50_000_000


def test_a_job_that_keeps_the_disk_full_can_be_stopped_and_fetched(lab):
    node = up(lab, "--no-bastion")["node0"]
    shrink_disk(node, 225)
    filling = (
        "import os\nopen('model.bin', 'w').write('x')\njunk = os.open('../../../junk', 65)\nwhile True:\n"
    )
    start(lab, filling + "    try: os.write(junk, bytes(1 << 20))\n    except OSError: pass")
    wait_until(lambda: node.run(f"df --output=avail {ROOT}").stdout.split()[1] == "0")
    status(lab)
    assert "stopped" in lab.ec2ddp("stop").stdout
    lab.ec2ddp("fetch")
    assert fetched(lab) == ["model.bin"]


def test_lost_packets_end_no_run(lab):
    hosts = up(lab, "--nodes", 2, "--no-bastion")
    train = lab.start_ec2ddp(
        "train", "count.py", "--launcher", "direct", "--restarts", 1, cwd=copy_jobs(lab.home)
    )
    read_until(train, "[node1 rank1] count 1")
    hosts["node1"].nft(DROP % "policy drop")
    time.sleep(12)
    hosts["node1"].nft("delete table ip f")
    time.sleep(3)
    assert status(lab)["runs"][0]["state"] == "running"
    lab.ec2ddp("stop")
    assert "was stopped" in train.stderr.read()


def test_the_bastion_s_disk_is_sized_and_counted(api_lab):
    *_, bastion = requests(api_lab, "--bastion-disk", 500)["RunInstances"]
    assert bastion["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] == 500
    lines = json.loads(api_lab.ec2ddp("cost", "--bastion-disk", 500, "--json").stdout)["lines"]
    assert [line["quantity"] for line in lines if "disk" in line["item"]] == [600]


def test_run_leaves_a_healthy_job_alone_when_this_machine_is_cut_off(lab):
    impatient = "import ec2ddp.runs.following as f, ec2ddp.cli; f.RECONNECT_FOR_S = 2; ec2ddp.cli.main()"
    words = ["run", "count.py", "--launcher", "direct", "--no-bastion", "--yes"]
    run = lab.popen([lab.python, "-c", impatient, *words], cwd=copy_jobs(lab.home))
    read_until(run, "count 1")
    lab.cut_laptop()
    assert run.wait(120) == 1 and "The run goes on" in run.stderr.read()
    lab.restore_laptop()
    assert status(lab)["runs"][0]["state"] == "running"


def test_recovery_starts_no_run_that_the_user_has_stopped(lab):
    hosts, hold = up(lab, "--spot"), ["--hold-in", 7]
    train = lab.start_ec2ddp(
        "train", *EXACT, "--sweep", "pause=1,2", "--", "file", 8, *hold, cwd=copy_jobs(lab.home)
    )
    read_until(train, "saved 1")
    lab.ec2ddp("stop", status(lab)["runs"][1]["id"])
    hosts["node0"].spot_notice()
    train.communicate(timeout=180)
    assert [run["state"] for run in status(lab)["runs"]] == ["succeeded", "stopped"]
