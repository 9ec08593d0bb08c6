"""The queue, which needs no command to stay and no role."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.lab.harness import wait_until, web
from tests.reading import assert_refused


def enqueue(laptop, gate, *flags, status=0, **options):
    return laptop.direct("gated.py", "--enqueue", *flags, "--", gate, status, **options).stdout.strip()


def states(laptop):
    return [run["state"] for run in laptop.runs()]


def await_states(laptop, *expected):
    wait_until(lambda: states(laptop) == list(expected), 90, f"the states {expected}")


def supervisors(laptop):
    """The one that holds the secrets, and then the one that does the work."""
    found = subprocess.run(["pgrep", "-f", "supervisor.main"], capture_output=True, text=True).stdout.split()
    own = [int(pid) for pid in found if os.path.realpath(f"/proc/{pid}/cwd") == str(laptop.root(0))]
    return sorted(own, key=lambda pid: int(Path(f"/proc/{pid}/stat").read_text().split()[3]) in own)


@pytest.fixture
def webhook():
    listener, posts = socket.create_server(("127.0.0.1", 0)), []

    def respond(_method, path, _headers, body):
        posts.append(json.loads(body)["text"])
        return 500 if "broken" in path else 200, "text/plain", "ok"

    web.serve(listener, respond)
    yield f"http://127.0.0.1:{listener.getsockname()[1]}", posts
    web.stop(listener)


def test_runs_take_turns_with_their_own_code_and_a_failed_one_holds_up_nothing(two_nodes, tmp_path):
    gate, script = tmp_path / "gate", two_nodes.project / "gated.py"
    enqueue(two_nodes, gate, status=3)
    dropped, last = enqueue(two_nodes, gate), enqueue(two_nodes, gate)
    script.write_text(script.read_text().replace("first version", "second version"))
    await_states(two_nodes, "running", "queued", "queued")
    assert f"{last}  queued" in two_nodes.ec2ddp("status").stdout
    assert two_nodes.ec2ddp("stop", dropped).stdout == f"{dropped}: stopped\n"
    gate.touch()
    assert "[node1 rank1] GPUs None of 2 ranks" in two_nodes.ec2ddp("logs", last, "--follow").stdout
    first, _, third = two_nodes.runs()
    assert states(two_nodes) == ["failed", "stopped", "succeeded"] and first["ended"] <= third["started"]
    wait_until(lambda: not supervisors(two_nodes))
    two_nodes.ec2ddp("resume", dropped)
    folders = two_nodes.ec2ddp("fetch", "--all").stdout.split()
    assert [(two_nodes.project / f / "node1/result.txt").read_text() for f in folders] == [
        "first version"
    ] * 3


def test_small_runs_are_packed_side_by_side_and_a_large_one_keeps_its_place(with_gpus, tmp_path):
    gate = tmp_path / "gate"
    sweep = enqueue(with_gpus, gate, "--gpus-per-run", 1, "--sweep", "n=1,2,3")
    enqueue(with_gpus, gate)
    enqueue(with_gpus, gate, "--gpus-per-run", 1)
    await_states(with_gpus, "running", "running", "running", "queued", "queued")
    gate.touch()
    await_states(with_gpus, *["succeeded"] * 5)
    said = [line for line in with_gpus.ec2ddp("logs", sweep).stdout.splitlines() if "GPUs" in line]
    assert len(set(said)) == 3 and set(said) < {f"[node{n // 2} rank0] GPUs {n} of 1 ranks" for n in range(4)}
    for folder in with_gpus.ec2ddp("fetch", sweep).stdout.split():
        assert (with_gpus.project / folder / "node0/result.txt").exists()
    assert_refused(with_gpus.direct("gated.py", "--gpus-per-run", 3, check=False), 2, "2 nodes with 2 GPUs")


def test_a_killed_supervisor_goes_on_and_lost_secrets_are_asked_for(two_nodes, tmp_path):
    gates, token = [tmp_path / name for name in "abc"], {"TOKEN": "s3cr3t-value"}
    ids = [enqueue(two_nodes, gate, "--secret", "TOKEN", env=token) for gate in gates]
    enqueue(two_nodes, gates[0])
    os.kill(supervisors(two_nodes)[1], signal.SIGKILL)
    gates[0].touch()
    await_states(two_nodes, "succeeded", "running", "queued", "queued")
    for pid in supervisors(two_nodes):
        os.kill(pid, signal.SIGKILL)
    gates[1].touch()
    await_states(two_nodes, "succeeded", "succeeded", "queued", "succeeded")
    assert f"Export TOKEN, and run `ec2ddp resume {ids[2]}`" in two_nodes.ec2ddp("status").stdout
    gates[2].touch()
    assert "token of 12 letters" in two_nodes.ec2ddp("resume", ids[2], env=token).stdout
    assert subprocess.run(["grep", "-rq", "-Dskip", token["TOKEN"], two_nodes.state_dir]).returncode == 1


@pytest.mark.soak
def test_a_thousand_waiting_runs_are_files(two_nodes, tmp_path):
    values = ",".join(map(str, range(1000)))
    sweep = enqueue(two_nodes, tmp_path / "never", "--sweep", f"n={values}")
    await_states(two_nodes, "running", *["queued"] * 999)
    runners = subprocess.run(["pgrep", "-fc", f"runner.main.*{sweep}"], capture_output=True, text=True)
    assert runners.stdout == "2\n"
    shown = two_nodes.ec2ddp("status").stdout
    assert f"{sweep}-0001  running" in shown and "999 are queued" in shown and len(shown.splitlines()) < 25
    two_nodes.ec2ddp("stop", sweep)
    assert states(two_nodes) == ["stopped"] * 1000


def test_ends_are_posted_as_text_and_a_failed_post_harms_nothing(two_nodes, tmp_path, webhook):
    url, posts = webhook
    assert_refused(two_nodes.direct("gated.py", "--notify", check=False), 2, "EC2DDP_NOTIFY_URL")
    failing = ["gated.py", "--notify", "--setup", "false '<!channel>'", "--", tmp_path]
    two_nodes.direct(*failing, env={"EC2DDP_NOTIFY_URL": f"{url}/hidden-path"}, check=False)
    wait_until(lambda: posts)
    assert "failed" in posts[0] and "&lt;!channel&gt;" in posts[0]
    two_nodes.direct(
        "gated.py", "--notify", "--", tmp_path, env={"EC2DDP_NOTIFY_URL": f"{url}/hidden-broken"}
    )
    wait_until(lambda: "took no post: HTTPError 500" in (two_nodes.root(0) / "queue/log").read_text())
    assert "succeeded after 1 attempt" in posts[-1]
    assert subprocess.run(["grep", "-rq", "-Dskip", "hidden-", two_nodes.state_dir]).returncode == 1


def test_down_ends_the_queue_and_its_supervisor(two_nodes, tmp_path):
    enqueue(two_nodes, tmp_path / "never", "--sweep", "n=1,2")
    await_states(two_nodes, "running", "queued")
    pids = supervisors(two_nodes)
    two_nodes.ec2ddp("down", "--yes")
    assert not two_nodes.root(0).exists()
    assert subprocess.run(["pgrep", "-f", str(tmp_path / "never")]).returncode == 1
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}/cwd") for pid in pids))
