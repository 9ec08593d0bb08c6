"""`report` and the live view find the same losses in every kind of metrics file."""

import io
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import ec2ddp
from ec2ddp.core.paths import Root
from ec2ddp.metrics import find, tail
from ec2ddp.metrics.events import EventReader
from ec2ddp.metrics.readings import meaning
from ec2ddp.node.agent import metric_files
from tests.metric_files import events, trainer_state, write
from tests.reading import peak_bytes

EVENTS = "events.out.tfevents.1700000000.host.1.0"
LATER = "events.out.tfevents.1700000009.a.1.0"
CSV = "epoch,step,train_loss,val_acc,val_loss\n0,1,4.0,,\n0,2,2.0,,\n0,2,,0.75,9.0\n0,3,0.5,,\n"


def jsonl(losses):
    return "".join(f'{{"step": {step}, "loss": {loss}}}\n' for step, loss in enumerate(losses, 1))


FORMS = {
    "a deep metrics.jsonl": {"a/b/validation/metrics.jsonl": jsonl([4, 2, 0.5]).encode()},
    "a resumed metrics.jsonl": {"metrics.jsonl": (jsonl([7] * 4) + jsonl([4, 2, 0.5]).upper()).encode()},
    **{
        f"{name} in {encoding}": {name: text.replace("\n", "\r\n").encode(encoding)}
        for encoding in ("utf-8-sig", "utf-16")
        for name, text in {
            "metrics.jsonl": jsonl([4, 2, 0.5]),
            "trainer_state.json": trainer_state([4, 2, 0.5]).decode(),
        }.items()
    },
    "event files of a restart": {
        f"b/{EVENTS}": events("train/loss", [4, 7, 7, 7]) + events("eval/loss", [9]),
        f"a/{LATER}": events("train/loss", [2, 0.5], 2, "tensor") + events("train/train_loss", [8], 3),
    },
    "a half-written event": {EVENTS: events("Loss/train", [4, 2, 0.5, 7])[:-3]},
    "a damaged event": {EVENTS: events("loss", [4]) + events("loss", [7])[:25] + events("loss", [2, 0.5], 2)},
    "one tag in two folders": {
        f"Loss_train/{EVENTS}": events("Loss", [4, 2, 0.5]),
        f"Loss_val/{LATER}": events("Loss", [9, 9, 9]),
    },
    "an experiment called test": {f"runs/test/{EVENTS}": events("loss", [4, 2, 0.5])},
    "versions": {
        "lightning_logs/version_10/metrics.csv": b"step,train_loss\n2,2\n3,0.5\n",
        "lightning_logs/version_9/metrics.csv": b"step,train_loss\n1,4\n2,7\n3,7\n4,7\n",
        f"lightning_logs/version_9/{EVENTS}": events("val_loss", [9]),
    },
    "a half-written row": {"metrics.csv": (CSV + "0,4,0.").encode()},
    "a half-written value": {"metrics.csv": b"step,loss\n1,4.0\n2,2.0\n3,0.5\n4,0."},
    "a half-written step": {"metrics.csv": b"loss,step\n4,9\n2,19\n0.5,29\n7,3"},
    "no last line end": {"metrics.csv": b"step,loss\n1,4.0\n2,2.0\n3,0.5"},
    "Windows": {"Metrics.CSV": CSV.upper().replace("\n", "\r\n\r\n").encode("utf-8-sig")},
    "semicolons": {"metrics.csv": ("My loss\n" + CSV.replace(",", ";").replace(".", ",")).encode()},
    "tabs": {"metrics.csv": CSV.replace(",", "\t").encode("utf-16")},
    "checkpoints": {
        "out/checkpoint-10/trainer_state.json": trainer_state([4, 2, 0.5]),
        "out/checkpoint-9/trainer_state.json": trainer_state([4, 7]),
        "out/checkpoint-11/trainer_state.json": trainer_state([4, 2, 0.5, 7])[:150],
    },
}


def live_view(asked):
    def read(file, offset, size):
        asked.append(size)
        return Path(file.path).read_bytes()[offset : offset + size]

    return tail.LossTail(read)


def watched(folder, view=None):
    return (view or live_view([])).losses(list(find.files_in(folder)))


@pytest.mark.parametrize("form", FORMS)
def test_the_training_loss_is_found(tmp_path, form):
    write(tmp_path / "node0", FORMS[form])
    metrics = find.find_metrics(list(find.files_in(tmp_path)), len)
    assert [point.value for point in metrics.loss.points] == watched(tmp_path) == [4, 2, 0.5]


def test_tags():
    best_first = ["train/loss", "train_loss_step", "loss", "train_loss_epoch", "train/ce_loss", "mlm_loss"]
    assert sorted(set(best_first), key=meaning) == best_first
    others = "val_loss valLoss eval/loss Loss/test train/loss_scale train_acc val/acc_top5 lr"
    assert not any(map(meaning, others.split()))
    assert {meaning(tag).quantity for tag in ("val_acc", "eval/accuracy", "Accuracy/test")} == {"accuracy"}


def test_what_takes_precedence(tmp_path):
    def summary(files):
        (run,) = ec2ddp.compare(write(tmp_path, files))
        return run

    run = summary({EVENTS: events("val_loss", [9])})
    assert (run.loss, run.metrics, run.notes) == (None, {"val_loss": 9}, [])
    assert summary({"node1/metrics.csv": b"step,loss\n1,3\n"}).loss == 3
    run = summary({"checkpoint/checkpoint-2/trainer_state.json": trainer_state([4, 2])})
    assert (run.loss, run.accuracy, run.steps, run.notes) == (2, 0.75, 2, [])
    assert summary({"node0/incomplete-checkpoint/trainer_state.json": trainer_state([7] * 3)}).loss == 2
    assert summary({"node0/metrics.jsonl": b'{"loss": 1}'}).loss == 1


def test_events_may_come_in_any_pieces():
    data, reader = events("x" * 1_100_000, [1]) + events("loss", [4, 2]), EventReader()
    pieces = [data[:1_100_000], *(bytes([byte]) for byte in data[1_100_000:])]
    assert [reading.value for piece in pieces for reading in reader.feed(piece)] == [4, 2]


def test_the_live_view_asks_for_ends_and_new_bytes_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tail, "EVENTS_TAIL_BYTES", 1000)
    monkeypatch.setattr(tail, "TEXT_TAIL_BYTES", 1000)
    rows = "step,loss\n" + "".join(f"{step},{step}\n" for step in range(500))
    view, more = live_view(asked := []), events("loss", [0.5], 501)
    for name, data in {
        "trainer_state.json": trainer_state(range(500)),
        "metrics.csv": rows.encode(),
        EVENTS: events("loss", range(500)),
    }.items():
        losses = watched(write(tmp_path, {name: data}), view)
        assert 5 < len(losses) < 200 and losses == list(range(500))[-len(losses) :]
    asked.clear()
    assert watched(write(tmp_path, {EVENTS: data + more}), view)[-2:] == [499, 0.5]
    assert asked == [len(more)]
    losses = watched(write(tmp_path, {"metrics.jsonl": jsonl(range(500)).encode()}), view)
    assert 5 < len(losses) < 200 and losses == list(range(500))[-len(losses) :]
    assert asked == [len(more), 1000]


def test_the_live_view_ends_with_the_exact_loss_and_looks_past_a_file_without_one(tmp_path):
    write(tmp_path, {"metrics.jsonl": b'{"accuracy": 1}', EVENTS: events("loss", range(1202))})
    assert watched(tmp_path)[-1] == 1201


def test_a_long_trainer_state_is_not_held_in_memory():
    data = trainer_state(range(12_000))

    def read():
        found = find.parse("trainer_state.json", io.BufferedReader(io.BytesIO(data)))
        assert sum(one.tag == "loss" for one in found) == 12_000

    assert peak_bytes(read) < len(data) / 2


def test_a_node_searches_in_turns_and_then_rests(tmp_path, monkeypatch):
    caller = SimpleNamespace(root=Root(str(tmp_path)))
    write(tmp_path / "runs/r", {"plan.json": b"{}", "work/a/b/metrics.csv": b"", "work/other": b""})
    found = [metric_files.list_metric_files(caller, "r", False, -1) for _ in range(5)]
    assert found[0] == [] and [file.name for file in found[-1]] == ["a/b/metrics.csv"]
    write(tmp_path, {"runs/r/work/a/b/metrics.csv": b"grown"})
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        assert metric_files.list_metric_files(caller, "r", False, 1)[0].size == 5


def test_neither_torch_nor_tensorflow_is_imported(tmp_path):
    trap = b"import os; os._exit(7)"
    write(tmp_path, {"torch.py": trap, "tensorflow.py": trap, f"run/{EVENTS}": events("loss", [2])})
    code = "import ec2ddp; assert ec2ddp.compare('run')[0].loss == 2"
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True, timeout=120)
