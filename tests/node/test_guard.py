"""When the guard powers a host off, on a clock that only its own waits move."""

import fcntl
import select

import pytest

from ec2ddp.core.files.documents import write_json
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.errors import NodeError
from ec2ddp.node.agent import limits
from ec2ddp.node.machine import gpu_health, guard


def test_the_status_file_of_a_dead_guard_proves_nothing(tmp_path, monkeypatch):
    write_json(tmp_path / "guard.json", {"format": 1, "deadline": 1, "idle_s": None, "peers": []})
    monkeypatch.setattr(limits, "STATUS_FILE", tmp_path / "guard.json")
    monkeypatch.setattr(limits, "GUARD_WAIT_S", 0)
    with pytest.raises(NodeError, match="not running"):
        limits.set_limits(Caller(None, Root(str(tmp_path))), 1, None, [])


@pytest.mark.parametrize(
    ("use", "processes", "is_busy"),
    [("0 0", "7", False), ("0 40", "", True), ("[N/A]", "7", True), ("[N/A]", "", False)],
)
def test_under_mig_a_process_counts_as_work(tmp_path, monkeypatch, use, processes, is_busy):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\ncase $1 in *apps*) echo {processes};; *) echo '{use}';; esac\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert guard.gpu_is_busy() == is_busy


START, HOUR = 1_800_000_000, 3600


class Host(guard.Clock):
    """A guard's files and clock. `at` plans what happens some seconds after the start."""

    def __init__(self, folder):
        self.root, self.now, self.plans, self.logged_in = folder, 0, [], False
        (folder / "active").mkdir()

    def time(self):
        return START + self.now

    def monotonic(self):
        return 1000 + self.now

    def sleep(self, seconds, *until_readable):
        self.now += seconds
        assert self.now < 48 * HOUR, "the guard never ends its wait"
        while self.plans and self.plans[0][0] <= self.now:
            self.plans.pop(0)[1]()

    def at(self, seconds, action):
        self.plans.append((seconds, action))

    def boot(self, deadline_s=None, idle_s=None, **more):
        limits = {"deadline": deadline_s and START + deadline_s, "idle_s": idle_s, **more}
        self.guard = guard.Guard({"root": str(self.root), "limits": limits}, self)
        return self.guard

    def powers_off(self, **limits):
        """Why, and how long after the start."""
        return self.boot(**limits).wait_for_limit(), self.now

    def start_run(self):
        lock = open(self.root / "active/r.lock", "w")  # noqa: SIM115
        fcntl.flock(lock, fcntl.LOCK_EX)
        return lock

    def hear(self, word):
        self.guard.socket.sendto(word, ("127.0.0.1", self.guard.socket.getsockname()[1]))
        assert select.select([self.guard.socket], [], [], 10)[0]


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    for name in ("STATUS_FILE", "LAST_SEEN", "LAST_BOOT_END"):
        monkeypatch.setattr(guard, name, str(tmp_path / name))
    monkeypatch.setattr(guard, "PORT", 0)
    monkeypatch.setattr(guard, "has_login", lambda: host.logged_in)
    yield host
    host.guard.socket.close()


def test_the_deadline_is_kept_to_the_second_even_with_a_run_and_a_login(host):
    host.logged_in = True
    with host.start_run():
        assert host.powers_off(deadline_s=HOUR + 3, idle_s=600) == ("deadline", HOUR + 3)


def test_a_host_that_nobody_uses_is_idle(host):
    assert host.powers_off(deadline_s=HOUR, idle_s=600) == ("idle", 600)


@pytest.mark.parametrize("use", ["run", "login", "command", "peer"])
def test_idleness_counts_from_the_last_use(host, use):
    if use == "run":
        host.at(2000, host.start_run().close)
    elif use == "login":
        host.logged_in = True
        host.at(2000, lambda: setattr(host, "logged_in", False))
    for moment in (500, 1000, 1500, 2000):
        if use == "command":
            host.at(moment, lambda: write_json(host.root / "visited.json", host.now))
        elif use == "peer":
            host.at(moment, lambda: host.hear(b"login"))
    assert host.powers_off(idle_s=600) == ("idle", pytest.approx(2600, abs=30))


def test_a_host_in_use_tells_its_peers_how(host):
    told, busy = [], host.boot(idle_s=600)
    busy.tell_peers = told.append
    busy.share_activity(0)
    with host.start_run():
        busy.share_activity(0)
    host.logged_in = True
    busy.share_activity(0)
    assert told == [b"run", b"login"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"deadline": START + 2 * HOUR, "idle_s": None}, 2 * HOUR),
        ({"deadline": START + 200, "idle_s": None}, 200),
        ({"deadline": "never", "idle_s": None}, HOUR),
        ({"idle_s": None}, HOUR),
        ([], HOUR),
    ],
    ids=["later", "sooner", "not a number", "no deadline", "no document"],
)
def test_new_limits_are_taken_up_unless_they_are_damaged(host, given, expected):
    host.at(100, lambda: write_json(host.root / "limits.json", given))
    assert host.powers_off(deadline_s=HOUR) == ("deadline", expected)


@pytest.mark.parametrize(
    ("down_for_s", "powered_off", "allowed_s"),
    [(30, False, 0), (30, True, guard.RESTART_WINDOW_S), (HOUR, False, guard.RESTART_WINDOW_S)],
    ids=["rebooted", "powered off", "stopped"],
)
def test_past_its_deadline_only_a_host_that_was_stopped_waits_for_a_new_one(
    host, down_for_s, powered_off, allowed_s
):
    guard.write(guard.LAST_SEEN, (START - down_for_s, powered_off))
    assert host.powers_off(deadline_s=-10) == ("deadline", allowed_s)
    assert guard.read(guard.LAST_BOOT_END) == START - down_for_s


@pytest.mark.parametrize(("ends_after_s", "waited_s"), [(20, 20), (HOUR, guard.GRACE_S)])
def test_a_run_is_asked_to_stop_and_has_its_grace(host, ends_after_s, waited_s):
    with host.start_run() as lock:
        host.at(ends_after_s, lock.close)
        host.boot().let_runs_end()
    assert (guard.read(host.root / "active/r.stop"), host.now) == ("deadline", waited_s)


def test_a_host_waits_for_the_runs_of_its_peers(host):
    for moment in range(1, 21):
        host.at(moment, lambda: host.hear(b"run"))
    host.boot().let_runs_end()
    assert 22 <= host.now < 23


@pytest.mark.parametrize(("third", "waits"), [("Completed", True), (None, False)])
def test_a_start_waits_for_the_gpus_fabric(tmp_path, monkeypatch, third, waits):
    states = tmp_path / "states"
    states.write_text(f"In Progress\nIn Progress\n{third}\nunread\n" if third else "N/A\nunread\n")
    (program := tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\necho "Fabric\n    State   : $(head -1 {states})"; sed -i 1d {states}\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    gpu_health.await_start((notes := []).append)
    assert (states.read_text(), bool(notes)) == ("unread\n", waits)
