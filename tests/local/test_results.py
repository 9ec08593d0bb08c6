"""Listing, fetching and removing results."""

import contextlib
import json
import os
import random
import time

import pytest

from ec2ddp.core.files.trees import as_data, key_of
from ec2ddp.core.store import pool
from ec2ddp.core.store.folder import LocalFolder
from tests.lab.harness import wait_until
from tests.reading import assert_refused, seen_by_reads, write_files

MAKE = "mkdir -p ckpt logs; echo 'I1' >ckpt/model.pkl; printf . >>ckpt/model.pkl; echo loss >logs/a.txt"


def fetch(laptop, *args, **options):
    return laptop.project / laptop.ec2ddp("fetch", *args, **options).stdout.strip()


def test_files_lists_and_only_takes_some(laptop):
    laptop.up()
    laptop.ec2ddp("train", "--command", MAKE, "--checkpoint", "ckpt")
    [run] = laptop.runs()
    assert (run["stored"], run["stored_bytes"]) == (True, 9) and "9 B" in laptop.ec2ddp("status").stdout
    assert json.loads(laptop.ec2ddp("files", "--json").stdout)["files"] == [
        {"run": run["id"], "node": "node0", "path": "ckpt/model.pkl", "size": 4},
        {"run": run["id"], "node": "node0", "path": "logs/a.txt", "size": 5},
    ]
    for args in (["*.txt"], [run["id"], "logs"], [run["id"], "node0/logs/a.txt"]):
        assert laptop.ec2ddp("files", *args).stdout.split() == ["5", "B", "node0/logs/a.txt"]
    folder = fetch(laptop, "--only", "*.txt")
    assert {path.name for path in folder.rglob("*") if path.is_file()} == {"run.json", "a.txt"}
    warned = laptop.ec2ddp("rm", run["id"], "--dry-run").stderr
    assert "model.pkl" in warned and "a.txt" not in warned
    assert "no output" in laptop.ec2ddp("fetch", "--only", "*.none").stderr


def test_fetch_leaves_the_users_files_and_follows_a_change_of_kind(laptop, tmp_path):
    laptop.up()
    later = "mv logs old; ln -s old logs; rm flat; mkdir flat; touch flat/x; printf 'I2\\n.' >ckpt/model.pkl"
    text = (
        f"{MAKE}; touch flat notes; until [ -e '{tmp_path}/go' ]; do sleep 0.1; done; {later}; echo 2 >notes"
    )
    laptop.ec2ddp("train", "--command", text, "--checkpoint", "ckpt", "-d")
    wait_until(lambda: laptop.runs()[0]["saves"])
    folder = fetch(laptop)
    (folder / "checkpoint/merged.bin").write_text("an hour's work")
    (folder / "node0/notes").write_text("my notes")
    (tmp_path / "go").touch()
    laptop.ec2ddp("logs", "--follow")
    assert "node0/notes is your own" in laptop.ec2ddp("fetch").stderr
    assert (folder / "checkpoint/merged.bin").read_text() == "an hour's work"
    assert (folder / "checkpoint/model.pkl").read_text() == "I2\n."
    assert (folder / "node0/notes").read_text() == "my notes"
    assert os.readlink(folder / "node0/logs") == "old" and (folder / "node0/flat/x").exists()


def test_one_broken_run_keeps_no_other_from_being_fetched(laptop):
    laptop.up()
    for _ in range(2):
        laptop.ec2ddp("train", "--command", "echo result >out")
    first, second = (run["id"] for run in laptop.runs())
    write_files(laptop.project / "ec2ddp-runs", {first: "a file in the way"})
    assert_refused(laptop.ec2ddp("fetch", "--all", check=False), 1, first, "1 of 2 runs")
    assert (laptop.project / "ec2ddp-runs" / second / "node0/out").read_text() == "result\n"


def test_rm_spares_what_is_going_needed_or_new(laptop, tmp_path):
    laptop.up()
    laptop.ec2ddp("train", "--command", "mkdir -p out/fixed; echo 1 >out/fixed/a; chmod 555 out/fixed")
    first = laptop.runs()[0]["id"]
    job = ["reads.py", "-d", "--data", f"in=run:{first}/out", "--env", f"GATE={tmp_path}/go"]
    second = laptop.direct(*job).stdout.strip()
    assert_refused(laptop.ec2ddp("rm", second, "--yes", check=False), 1, "is running")
    assert_refused(
        laptop.ec2ddp("rm", first, "--yes", check=False), 1, f"run {second}, which is running, needs"
    )
    assert_refused(laptop.ec2ddp("rm", "--yes", check=False), 2, "Either name")
    wait_until(lambda: time.time() > laptop.runs()[0]["ended"] + 1)
    assert "Keeping one" in laptop.ec2ddp("rm", "--older-than", "1s", "--yes").stderr
    (tmp_path / "go").touch()
    laptop.ec2ddp("logs", "--follow")
    assert "Removed 0 runs" in laptop.ec2ddp("rm", "--older-than", "30d", "--yes").stdout
    assert_refused(laptop.ec2ddp("rm", first, check=False), 2, "out/fixed/a", "Add --yes")
    removed = json.loads(laptop.ec2ddp("rm", first, second, "--yes", "--json").stdout)["runs"]
    assert [run["id"] for run in removed] == [first, second] and not laptop.runs()
    assert not leftovers(laptop, [0])


def leftovers(laptop, nodes):
    kinds = ("runs", "saves", "mirror", "pool", "trees", "uses", "views", "variables")
    return [
        path
        for n in nodes
        for kind in kinds
        for path in (laptop.root(n) / kind).rglob("*")
        if not path.is_dir()
    ]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("calls", range(7))
def test_a_sweep_that_is_killed_at_any_point_spoils_nothing(tmp_path, monkeypatch, calls):
    monkeypatch.setattr(pool, "SWEEP_SILENCE_S", 0.3)
    monkeypatch.setattr(pool, "DELETED_AT_ONCE", 1)
    store = LocalFolder(str(tmp_path))
    trees = {
        user: {name: as_data(1, 0, name * 64) for name in names}
        for user, names in {"kept": "ab", "gone": "bcd"}.items()
    }

    def give(user, tree):
        if not pool.pin(store, user, key_of(tree)):
            for blob in pool.begin_tree(store, key_of(tree), tree):
                store.write(f"pool/{blob}", "x")
            pool.mark_whole(store, key_of(tree))

    class Dying(LocalFolder):
        left = calls

        def remove(self, prefix, names):
            self.left -= 1
            if self.left < 0:
                raise Killed
            super().remove(prefix, names)

    for user, tree in trees.items():
        give(user, tree)
    with contextlib.suppress(Killed):
        pool.sweep(Dying(str(tmp_path)), {"gone"}, {"kept"}.__contains__, False)
    assert {"a" * 64, "b" * 64} <= store.listing("pool").keys() and pool.is_whole(
        store, key_of(trees["kept"])
    )
    give("new", trees["gone"])
    assert {name[0] for name in store.listing("pool")} == set("abcd")
    pool.sweep(store, {"gone", "new"}, {"kept"}.__contains__, False)
    assert {name[0] for name in store.listing("pool")} == set("ab")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.soak
def test_two_users_queue_edit_fetch_and_remove_at_random(two_nodes, tmp_path, seed):
    laptop, rng, gate = two_nodes, random.Random(seed), tmp_path / "open"
    users = {name: {"LOGNAME": name} for name in ("ann", "ben")}
    # By run: its owner, what it must see, and the run whose output it reads.
    model, now = {}, {}

    def edit(folder):
        files = {name: rng.choice("xyz") for name in rng.sample("abc", rng.randint(1, 3))}
        write_files(tmp_path / "data" if folder == "data" else laptop.project / folder, files)
        now[folder] = {f"{folder}/{name}": text for name, text in files.items()}

    def queue(user):
        source = rng.choice([None, *model])
        job = [
            "--data",
            f"data={tmp_path / 'data'}",
            *(["--data", f"earlier=run:{source}/id"] if source else []),
        ]
        job += ["--env", f"GATE={gate}", "--env", "THEN=open('id', 'w').write(os.environ['EC2DDP_RUN_ID'])"]
        job += rng.choice([[], ["--gpus-per-run", 1]])
        run_id = laptop.direct(
            "reads.py", "--enqueue", *job, "--", "data", "conf", "earlier", env=users[user]
        )
        model[run_id.stdout.strip()] = (
            user,
            now["data"] | now["conf"] | ({"earlier": source} if source else {}),
            source,
        )

    def drain():
        gate.touch()
        wait_until(lambda: all(run["state"] not in ("queued", "running") for run in laptop.runs()), 200)
        gate.unlink()
        assert {run["id"]: run["state"] for run in laptop.runs()} == dict.fromkeys(model, "succeeded")
        waiting.clear()

    def fetch_and_check(run_id, user):
        folder = fetch(laptop, run_id, "--to", tmp_path / user, env=users[user])
        logs = "".join(path.read_text() for path in folder.glob("node*.log"))
        assert seen_by_reads(logs) in ([model[run_id][1]], [model[run_id][1]] * 2)
        code = {f"conf/{path.name}": path.read_text() for path in (folder / "code/conf").iterdir()}
        assert code == {name: text for name, text in model[run_id][1].items() if name.startswith("conf/")}

    def remove(run_id, user):
        is_free = run_id not in {*waiting, *(model[one][2] for one in waiting)} and model[run_id][0] == user
        assert (laptop.ec2ddp("rm", run_id, "--yes", env=users[user], check=False).returncode == 0) == is_free
        if is_free:
            del model[run_id]

    waiting = set()
    edit("data"), edit("conf")
    for _ in range(16):
        user, action = rng.choice(list(users)), rng.choice(["queue"] * 3 + ["drain", "fetch", "remove"] * 2)
        edit(rng.choice(["data", "conf"]))
        if action == "queue" or not model:
            before = set(model)
            queue(user)
            waiting |= model.keys() - before
        elif action == "remove":
            remove(rng.choice(list(model)), user)
        elif action == "fetch" and (ended := [one for one in model if one not in waiting]):
            fetch_and_check(rng.choice(ended), user)
        else:
            drain()
    drain()
    for run_id, (user, _, _) in list(model.items()):
        fetch_and_check(run_id, user)
        remove(run_id, user)
    assert not laptop.runs() and not leftovers(laptop, [0, 1])
