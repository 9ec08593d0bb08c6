"""Looking at a run whose script logs for TensorBoard, while it goes and afterwards."""

import contextlib
import http.client
import json
import signal
import socket
import time
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

import ec2ddp
from ec2ddp.remote.session import Session
from ec2ddp.runs import copies, watch
from tests.metric_files import events, trainer_state, write

EVENTS = "events.out.tfevents.1700000000.host.1.0"


def ask(url, path):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return json.load(reply) if reply.status == 200 else []


def until(is_met):
    deadline = time.monotonic() + 60
    while not is_met():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def losses(url, run):
    query = urlencode({"run": run, "tag": "loss"})
    return [value for _, _, value in ask(url, f"/data/plugin/scalars/scalars?{query}")]


def test_a_live_run_is_followed_and_ctrl_c_leaves_nothing(two_nodes, tmp_path, monkeypatch):
    laptop, gate = two_nodes, tmp_path / "gate"
    write(laptop.project, {f"old/{EVENTS}9": events("loss", [7])})
    laptop.direct("gated.py", "--detach", "--", gate)
    monkeypatch.setenv("EC2DDP_HOME", str(laptop.state_dir))
    with ec2ddp.connect() as live:
        (run,) = live.runs()
        data, more = events("loss", [4, 2]), events("loss", [0.5], 3)
        log = write(laptop.work(0, run.id) / "logs", {EVENTS: data + more[:20]}) / EVENTS
        command = laptop.start("tensorboard", "--json", "--port", 0)
        try:
            assert next(watch.snapshots(live.session)).now["node0"].losses == [4, 2]
            told = json.loads(command.stdout.readline())
            assert told["runs"] == [run.id] and urlsplit(told["url"]).hostname == "127.0.0.1"
            until(lambda: losses(told["url"], f"{run.id}/node0/logs") == [4, 2])
            with log.open("ab") as file:
                file.write(more[20:])
            until(lambda: losses(told["url"], f"{run.id}/node0/logs") == [4, 2, 0.5])
            assert ask(told["url"], "/data/runs") == [f"{run.id}/node0/logs"]
            command.send_signal(signal.SIGINT)
            assert command.wait(30) == 0 and "warning" not in command.stderr.read()
        finally:
            command.kill()
            gate.touch()
    assert not any((laptop.state_dir / "tensorboard").iterdir())
    for line in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            assert bytes(laptop.state_dir / "tensorboard") not in line.read_bytes()


def test_a_report_gets_the_trainer_s_state_out_of_a_save(laptop, tmp_path, monkeypatch):
    laptop.up()
    script = b"import shutil; shutil.copytree('given', 'out/step-2')"
    files = {"copies.py": script, "given/trainer_state.json": trainer_state([4, 2]), "given/model.bin": b"w"}
    write(laptop.project, files)
    laptop.direct("copies.py", "--checkpoint", "out")
    monkeypatch.setenv("EC2DDP_HOME", str(laptop.state_dir))
    monkeypatch.setattr(copies, "running_nodes", lambda *_: [])  # As in a store, which has only the save.
    monkeypatch.setattr(copies, "stored_run", lambda *_: ec2ddp.RunInfo("r", "r", "", "succeeded", 1, 1, 0))
    monkeypatch.setattr(Session, "store", property(lambda session: session.disk_of(session.cluster.nodes[0])))
    ec2ddp.fetch_metrics(root=tmp_path / "runs")
    assert ec2ddp.compare(root=tmp_path / "runs")[0].loss == 2
    assert not any((tmp_path / "runs").rglob("model.bin"))


def test_fetched_runs_need_no_cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    traps = {f"{name}.py": b"import os; os._exit(7)" for name in ("torch", "tensorflow")}
    monkeypatch.setenv("PYTHONPATH", str(write(tmp_path / "installed", traps)))
    for name, sweep in {"a": "s", "b": "s", "c": None}.items():
        files = {"run.json": json.dumps({"format": 1, "sweep": sweep}).encode()}
        files |= {f"{place}/{EVENTS}": events("loss", [4]) for place in ("node0/out", "checkpoint")}
        write(tmp_path / "ec2ddp-runs" / name, files)
    with ec2ddp.tensorboard("s", port=0) as board:
        assert board.runs == ["a", "b"]
        until(lambda: losses(board.url, "b/node0/out") == [4])
        assert sorted(ask(board.url, "/data/runs")) == ["a/node0/out", "b/node0/out"]
        with pytest.raises(ec2ddp.Ec2ddpError, match="is in use"):
            ec2ddp.tensorboard(root="ec2ddp-runs", port=(port := urlsplit(board.url).port))
    socket.create_server(("127.0.0.1", port)).close()
    with pytest.raises(ec2ddp.UsageError, match="not a run or sweep"):
        ec2ddp.tensorboard("d", root="ec2ddp-runs")
