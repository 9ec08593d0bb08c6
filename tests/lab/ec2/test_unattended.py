"""A cluster that finishes its queue with no command running on the laptop."""

import json
import re
import sys

import pytest

from tests.lab.ec2.clusters import EMPTY, launches, status, up
from tests.lab.ec2.policy import ADMIN
from tests.lab.harness import wait_until
from tests.reading import assert_refused, copy_jobs, read_until

QUEUE = "/home/ubuntu/ec2ddp/queue"
EXACT = ["exact.py", "--launcher", "direct", "--checkpoint", "ckpt"]
WEBHOOK = """
import http.server, json
class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"], flush=True)
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("", 8080), Hook).serve_forever()
"""


@pytest.fixture
def store(lab):
    copy_jobs(lab.home)
    return json.loads(lab.ec2ddp("account", "init", "--yes", "--json", env=ADMIN).stdout)["store"]


def enqueue(lab, *args, **options):
    return lab.ec2ddp("train", "--enqueue", *args, **options).stdout.strip()


def await_log(host, path, text, times=1):
    """Without a command, which could help the supervisor along."""
    file = host.path(path)
    try:
        wait_until(lambda: file.exists() and file.read_text().count(text) >= times, 100, text)
    except AssertionError:
        print(file.read_text())
        raise


def log_of(run_id):
    return f"/home/ubuntu/ec2ddp/runs/{run_id}/log"


def nodes(lab):
    return [i for i in lab.instances() if "node" in {t["Key"]: t["Value"] for t in i["Tags"]}["Name"]]


def left_on_ec2(lab):
    return {kind: found for kind, found in lab.inventory().items() if kind in EMPTY}


def test_a_job_that_the_supervisor_starts_can_import_ec2ddp_s_modules(lab, store):
    up(lab, "--unattended")
    text = "python -c 'import ec2ddp_job; ec2ddp_job.step()' && ls ../hooks/library"
    assert re.findall(r"\] (ec2ddp_\w+)$", lab.ec2ddp("train", "--command", text).stdout, re.M) == [
        "ec2ddp_job",
        "ec2ddp_sync",
    ]


def test_a_night_s_work_on_spot(lab, store):
    posts = lab.popen([sys.executable, "-c", WEBHOOK])
    env = {"EC2DDP_NOTIFY_URL": f"http://{lab.laptop_ip}:8080/hook", "TOKEN": "s3cr3t-value"}
    hosts = up(lab, "--nodes", 2, "--spot", "--unattended", "--budget", 40, "--when-done", "stop")
    bastion, deadline = hosts["bastion"], status(lab)["deadline"]
    pace = ["shards", 7, "--pause", 1, "--hold-in", 3, "--on-term", 0]
    first = enqueue(lab, *EXACT, "--notify", "--secret", "TOKEN", "--", *pace, env=env)
    enqueue(lab, *EXACT, "--fresh", "--", "shards", 7, "--pause", 0)
    await_log(hosts["node0"], log_of(first), "saved 2")

    for command in ("id", "cat /etc/hostname"):
        assert (
            hosts["node0"].run(f"ssh bastion {command}", check=False).stdout.strip() == "ec2ddp agent ready"
        )
    assert bastion.run("grep -rq -Dskip s3cr3t-value ~ /tmp", check=False).returncode == 1
    hosts["node1"].spot_notice()
    await_log(bastion, f"{QUEUE}/log", "has recovered")
    hosts["node0"].vanish()
    lab.wait_state(bastion.name, "stopped", 180)

    wait_until(lambda: not nodes(lab))
    assert len(launches(lab)) == 4
    assert all(call.role and call.params["MaxCount"] == 1 for call in launches(lab)[2:])
    assert not [call for call in lab.calls if call.error == "UnauthorizedOperation"]
    after = status(lab)
    assert (after["deadline"], after["spent_is_bound"]) == (deadline, False) and after["spent_usd"] < 1
    told = read_until(posts, "The queue is done")
    assert re.search(
        r"reclaiming the spot node node1.*recovered.*node0 was lost.*succeeded after 3", told, re.S
    ), told
    disturbed, calm = (lab.home / folder for folder in lab.ec2ddp("fetch", "--all").stdout.split())
    for name in ("node0/result.txt", "node1/result.txt"):
        assert (disturbed / name).read_text() == (calm / name).read_text()
    assert "starting from 3" in (disturbed / "node1.log").read_text()
    run = json.loads((disturbed / "run.json").read_text())
    assert run["attempts"] == 3 and 0 < run["goodput"] < 1 and run["lost_usd"]["capacity"] > 0


def test_run_detach_removes_the_cluster_and_leaves_the_results(lab, store):
    flags = [
        "--detach",
        "--yes",
        "--store",
        store,
        "--data",
        "given.txt=saver.py",
        "--ttl",
        "14m",
        "--notify",
    ]
    posts = lab.popen([sys.executable, "-c", WEBHOOK])
    lab.env["EC2DDP_NOTIFY_URL"] = f"http://{lab.laptop_ip}:8080/hook"
    run_id = lab.ec2ddp("run", *EXACT, *flags, "--", "file", 4, "--hold-in", 3).stdout.strip()
    await_log(node := lab.host(nodes(lab)[0]["InstanceId"]), log_of(run_id), "saved 2")
    wait_until(lambda: status(lab)["runs"][0]["saves"])
    node.vanish()
    wait_until(lambda: not lab.instances(), 180)
    assert [kind for kind, found in left_on_ec2(lab).items() if found] == ["groups", "keys"]
    assert "time or budget ends in 1" in read_until(posts, "key pair and groups cost nothing")
    shown = lab.ec2ddp("status").stdout
    assert "Nothing bills" in shown and f"{run_id}  succeeded" in shown
    assert (lab.home / lab.ec2ddp("fetch").stdout.strip() / "node0/result.txt").exists()
    lab.ec2ddp("down", "--yes")
    assert left_on_ec2(lab) == EMPTY


@pytest.mark.soak
def test_another_type_is_tried_and_then_another_zone(lab, store):
    hosts = up(lab, "--nodes", 2, "--spot", "--unattended", "--instance-type", "g4dn.xlarge,g5.xlarge")
    zone = nodes(lab)[0]["Placement"]["AvailabilityZone"]
    (lab.home / "data.txt").write_text("pushed")
    lab.ec2ddp("push", "data.txt", "~/data.txt")
    run_id = enqueue(lab, *EXACT, "--", "shards", 10**6, "--pause", 1)
    await_log(hosts["node0"], log_of(run_id), "saved 2")
    lab.set_capacity("g4dn.xlarge", zone, 0)
    hosts["node1"].vanish()
    await_log(hosts["bastion"], f"{QUEUE}/log", "has recovered")
    assert [node["InstanceType"] for node in nodes(lab)] == ["g4dn.xlarge", "g5.xlarge"]
    assert "spot node g5.xlarge" in lab.ec2ddp("cost").stdout
    lab.set_capacity("g5.xlarge", zone, 0)
    lab.host(nodes(lab)[1]["InstanceId"]).vanish()
    wait_until(lambda: "Waiting: No capacity for 1 node" in lab.ec2ddp("status").stdout, 60)
    await_log(hosts["bastion"], f"{QUEUE}/log", "has recovered", 2)
    wait_until(lambda: len(nodes(lab)) == 2)
    [moved_to] = {node["Placement"]["AvailabilityZone"] for node in nodes(lab)}
    assert moved_to != zone and lab.ec2ddp("exec", "--", "cat data.txt").stdout.count("pushed") == 2
    assert status(lab)["runs"][0]["state"] == "running"


def test_after_a_restart_of_the_bastion_a_run_waits_for_its_secrets(lab, store):
    hosts, token = up(lab, "--unattended"), {"TOKEN": "s3cr3t-value"}
    gated = ["gated.py", "--launcher", "direct"]
    first = enqueue(lab, *gated, "--", "/tmp/go")
    second = enqueue(lab, *gated, "--secret", "TOKEN", "--", "/tmp", env=token)
    third = enqueue(lab, *gated, "--", "/tmp")
    await_log(hosts["node0"], log_of(first), "token of")
    hosts["bastion"].reboot()
    hosts["node0"].run("touch /tmp/go")
    await_log(hosts["bastion"], f"{QUEUE}/log", f"{third} succeeded")
    assert "a restart has lost its secrets" in status(lab)["runs"][1]["reason"]
    assert "token of 12 letters" in lab.ec2ddp("resume", second, env=token).stdout


def test_only_failed_hardware_is_replaced(lab, store):
    hosts = up(lab, "--unattended")
    smi = "#!/bin/sh\ncase $1 in --query-gpu=name*) [ -e /tmp/fell ] || echo 'T4, 0, 0, 1';; esac"
    hosts["node0"].write("/usr/local/bin/nvidia-smi", smi, 0o755)
    (lab.home / "crash.py").write_text(
        "import shutil, sys\nif shutil.which('nvidia-smi'):\n    open(sys.argv[1], 'w')\n    sys.exit(1)"
    )
    failed = lab.ec2ddp("train", "crash.py", "--launcher", "direct", "--", "/tmp/other", check=False)
    assert_refused(failed, 1, "so it was the script that failed")
    assert len(launches(lab)) == 2
    done = lab.ec2ddp("train", "crash.py", "--launcher", "direct", "--", "/tmp/fell")
    assert "the hardware of node0 failed: nvidia-smi fails" in done.stderr and "2 attempts" in done.stderr
    assert "trains on its CPU: its instance type has a GPU" in done.stdout
    lab.wait_state(hosts["node0"].name, "terminated")


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.soak
def test_down_in_the_middle_of_a_recovery_leaves_nothing(lab, store, calls):
    hosts = up(lab, "--spot", "--unattended")
    await_log(hosts["node0"], log_of(enqueue(lab, "count.py", "--launcher", "direct")), "count 1")
    lab.hold_after(calls)
    hosts["node0"].spot_notice()
    assert lab.wait_held(lab.popen(["sleep", "120"]))
    down = lab.start_ec2ddp("down", "--yes")
    read_until(down, "Terminating", down.stderr)
    lab.release()
    assert down.wait(120) == 0 and left_on_ec2(lab) == EMPTY


def test_without_a_role_the_queue_waits_for_a_person_and_the_guards_end_the_night(lab):
    hosts = up(lab, "--nodes", 2, "--spot", "--when-done", "stop")
    job = ["gated.py", "--launcher", "direct", "--sweep", "n=1,2", "--", "/tmp/go"]
    started = lab.ec2ddp("train", "--enqueue", *job, cwd=copy_jobs(lab.home))
    assert "nothing replaces it" in started.stderr
    await_log(hosts["node1"], log_of(f"{started.stdout.strip()}-1"), "token of")
    hosts["node1"].vanish()
    await_log(hosts["bastion"], f"{QUEUE}/log", "node1 was lost")
    assert [run["state"] for run in status(lab)["runs"]] == ["interrupted", "queued"]
    assert len(launches(lab)) == 2 and not any("IamInstanceProfile" in call.params for call in launches(lab))
    for name, host in up(lab).items():
        host.run(f"[ {name} = bastion ] || touch /tmp/go")
    lab.wait_state(hosts["bastion"].name, "stopped", 120)
    assert lab.ec2ddp("logs").stderr.count("succeeded") == 2


def test_what_an_unattended_cluster_cannot_have_is_refused_before_spending(api_lab):
    for flags, code, phrase in [
        (["--unattended"], 1, "ec2ddp account init"),
        (["--unattended", "--no-bastion"], 2, "Drop --no-bastion"),
        (["--unattended", "--when-done", "down"], 2, "Add --store"),
        (["--when-done", "stop", "--on-deadline", "terminate"], 2, "Add --store"),
    ]:
        assert_refused(api_lab.ec2ddp("up", "--yes", *flags, check=False), code, phrase)
    assert api_lab.inventory() == EMPTY
