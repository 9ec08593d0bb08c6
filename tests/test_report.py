import json
import os
import random
from html.parser import HTMLParser

import pytest
import typer
from typer.testing import CliRunner

from ec2ddp.cli.report import report
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.metrics import curves, find
from ec2ddp.report import page
from tests.metric_files import events, write
from tests.reading import peak_bytes

ROWS = [
    {"step": 10, "loss": 2.0, "samples_per_second": 100, "seconds": 1},
    {"step": 20, "loss": 1.0, "accuracy": 0.9, "samples_per_second": 25, "seconds": 5},
    {"step": 30, "loss": 0.5, "accuracy": 0.8, "samples_per_second": 100, "seconds": 6, "bytes_sent": 2e6},
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EC2DDP_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fetched(tmp_path):
    def write(run_id, rows=ROWS, at="node0", **record):
        folder = tmp_path / "ec2ddp-runs" / run_id
        (folder / at).mkdir(parents=True)
        defaults = {"format": 1, "id": run_id, "name": "resnet", "state": "succeeded", "exit_code": 0}
        defaults |= {"started": 100, "ended": 190, "nodes": 2, "args": ["--lr", "0.1"], "cost_usd": 1.5}
        (folder / "run.json").write_text(json.dumps(defaults | record))
        if rows is not None:
            text = rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
            (folder / at / "metrics.jsonl").write_text(text)
        return folder

    return write


def invoke(*args):
    app = typer.Typer()
    app.command()(report)
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def summaries(*args):
    return json.loads(invoke(*args, "--json").stdout, parse_constant=pytest.fail)["runs"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_table(fetched):
    fetched("b", label="baseline")
    fetched("a", rows=None, started=200, ended=None, state="failed", exit_code=3, cost_usd=None)
    result = invoke()
    assert [" ".join(line.split()) for line in result.stdout.splitlines()] == [
        "RUN LABEL STATE LOSS ACCURACY SAMPLES_PER_SECOND STEPS SENT TIME COST",
        "b baseline succeeded 0.5000 0.8000 50 30 2.0 MB 1m30s $1.50",
        "a - failed (3) - - - - - - -",
    ]
    assert "a: no metrics.jsonl" in result.stderr
    assert [run["label"] for run in summaries()] == ["baseline", None]


def sweep(fetched):
    for name, lr, val_loss, tag in (
        ("a", 1, 3, "val_loss"),
        ("b", 2, "NaN", "val_loss"),
        ("c", 3, 1, "Val/Loss"),
    ):
        rows = f'{{"step": 1, "lr": 5, "loss": {lr}, "{tag}": 9, "eval": {{"f1": {lr}}}, "note": "x"}}\n'
        args = ["--epochs", "3", f"optim.lr={lr}", "--hf-token", name, *(["--amp"] if name == "c" else [])]
        fetched(name, rows + f'{{"step": 2, "{tag}": {val_loss}}}', params={"lr": lr}, args=args, cost_usd=0)


def test_every_scalar_is_shown_with_the_settings_that_differ(fetched):
    sweep(fetched)
    header, first, *_ = (line.split() for line in invoke().stdout.splitlines())
    assert header == [
        "RUN",
        "STATE",
        "LR",
        "AMP",
        "VAL/LOSS",
        "EVAL/F1",
        "LOSS",
        "LOGGED_LR",
        "STEPS",
        "TIME",
    ]
    assert first == ["a", "succeeded", "1", "-", "3", "1", "1", "5", "2", "1m30s"]
    last = summaries()[-1]
    assert (last["differs"], last["metrics"]["val/loss"]) == ({"lr": "3", "amp": "yes"}, 1)


@pytest.mark.parametrize(
    ("metric", "order"),
    [("val_loss", "cab"), ("LOSS-VAL:max", "acb"), ("eval/f1", "cba"), ("eval_f1:min", "abc")],
)
def test_the_first_metric_ranks(fetched, metric, order):
    sweep(fetched)
    assert "".join(run["id"] for run in summaries("--metric", metric, "--metric", "loss")) == order
    assert len(invoke("--metric", metric, "--metric", "loss").stdout.split("\n")[0].split()) == 8
    with pytest.raises(UsageError, match=r"logged vloss\. They have .*val_loss"):
        invoke("--metric", "vloss")


def test_a_curve_covers_the_folders_of_all_attempts(fetched):
    folder = fetched("a", ROWS[1:], at="node0/outputs/f00d")
    write(folder, {"node0/outputs/zzz/metrics.jsonl": b'{"step": 10, "loss": 7}\n{"step": 20, "loss": 8}'})
    write(folder, {"node0/outputs/abandoned/metrics.jsonl": b'{"step": 25, "loss": 8}'})
    for age, name in enumerate(["zzz", "abandoned"], 1):
        os.utime(folder / f"node0/outputs/{name}/metrics.jsonl", (age, age))
    write(folder, {"node0/undone/outputs/x/metrics.jsonl": b'{"step": 40, "loss": 9}'})
    write(
        folder, {"node0/tb/events.out.tfevents.1.a": events("val/bleu", [20, 30]) + events("train/loss", [6])}
    )
    found = find.all_metrics(list(find.files_in(folder)), len).values()
    assert found["loss"] == [(10, 7), (20, 1), (30, 0.5)] and found["val/bleu"] == [(1, 20), (2, 30)]
    assert "train/loss" not in found and summaries()[0]["steps"] == 30


def test_no_credential_reaches_the_page(fetched, tmp_path):
    for run in "ab":
        env = {
            "PGPASSWORD": f"hidden{run}",
            "HTTPS_PROXY": f"http://me:hidden@{run}",
            "SEED": run,
            "ANY": "hidden",
        }
        job = {
            "command": f"WANDB_API_KEY='hidden too' python t.py --auth hidden --max-tokens {run}",
            "env": env,
        }
        fetched(run, job=job, args=["--apiKey=hidden"])
    assert summaries("--html", "report.html")[0]["differs"] == {
        "max-tokens": "a",
        "$HTTPS_PROXY": "http://a",
        "$SEED": "a",
    }
    assert "hidden" not in (tmp_path / "report.html").read_text().partition("<body>")[2]


def test_runs_are_chosen_by_id_sweep_or_folder(fetched, tmp_path):
    fetched("a", sweep="s", params={"lr": "0.1"})
    fetched("b", sweep="s", at="node1/out/logs")
    folder = fetched("c")
    (tmp_path / "by-hand").mkdir()
    (tmp_path / "by-hand/metrics.jsonl").write_text('{"loss": 0.5}')

    def ids(*args):
        runs = summaries(*args)
        assert all(run["loss"] == 0.5 for run in runs)
        return [run["id"] for run in runs]

    assert ids("c", "s", "a") == ["c", "a", "b"]
    assert ids(folder, "by-hand") == ["c", "by-hand"]
    assert ids("ec2ddp-runs") == ids("--from", folder.parent) == ["a", "b", "c"]
    with pytest.raises(UsageError, match="ec2ddp fetch"):
        invoke("d")
    with pytest.raises(Ec2ddpError, match="no runs in nowhere"):
        invoke("--from", "nowhere")
    with pytest.raises(Ec2ddpError, match="Cannot write"):
        invoke("--html", tmp_path)


def test_a_resumed_run_replaces_the_steps_that_it_repeats(fetched):
    fetched("a", [*ROWS, {"step": 20, "loss": 0.9, "accuracy": 0.7}])
    (run,) = summaries()
    assert (run["steps"], run["loss"], run["best_accuracy"]) == (20, 0.9, 0.7)


def test_untidy_files(fetched):
    lines = ['\ufeff{"Step": "1", "Loss": "3", "Accuracy": 93.5}', "", "[1]", "[" * 100_000, "x" * 3_000_000]
    lines += ['{"step": 2, "loss": NaN, "accuracy": null, "samples_per_second": 0}', '{"step": 3, "lo']
    fetched("a", "\r\n".join(lines))
    (run,) = summaries()
    assert (run["steps"], run["loss"], run["accuracy"]) == (2, None, 0.935)
    assert [note.split()[:2] for note in run["notes"]] == [["4", "unreadable"], ["1", "NaN"]]


@pytest.mark.parametrize(("content", "note"), [("{", "unreadable"), ('{"format": 2}', "Upgrade ec2ddp")])
def test_a_bad_record_still_shows_the_metrics(fetched, content, note):
    (fetched("a") / "run.json").write_text(content)
    (run,) = summaries()
    assert note in run["notes"][0] and run["loss"] == 0.5


def test_a_long_file_takes_little_memory_and_keeps_its_extremes(tmp_path):
    path = tmp_path / "metrics.jsonl"
    rows = ({"step": step, "loss": step, "accuracy": float(step == 777)} for step in range(1, 20_001))
    path.write_text("\n".join(map(json.dumps, rows)))
    files = list(find.files_in(tmp_path))
    assert peak_bytes(lambda: find.find_metrics(files, len)) < path.stat().st_size
    metrics = find.find_metrics(files, len)
    assert curves.MOST_POINTS / 2 <= len(metrics.loss.points) <= curves.MOST_POINTS
    assert (metrics.loss.last, metrics.best_accuracy) == (20_000, 1)
    assert metrics.loss.mean() == pytest.approx(10_000.5)


def test_the_page_is_self_contained_and_names_stay_text(fetched, tmp_path):
    name = '</title></style><script>alert("$rows")</script>\x1b[2J\ud800'
    fetched("a", id=name, name=name, state=name, params={name: name})
    fetched("b")
    assert "\x1b" not in invoke("--html", "out/report.html").stdout
    parsed = Page(tmp_path / "out/report.html")
    tags = [tag for tag, _ in parsed.elements]
    assert "script" not in tags and not any({"src", "href"} & set(found) for _, found in parsed.elements)
    assert '<script>alert("$rows")</script>' in parsed.text and "$1.50" in parsed.text
    assert tags.count("g") == 2 * 3 * 2  # runs, quantities, and step or time


@pytest.mark.parametrize("seed", range(40))
def test_any_values_give_valid_json_and_curves_inside_the_chart(fetched, tmp_path, seed):
    chance = random.Random(seed)
    values = [0, 1, -1, 0.5, 1e-320, 1e-9, 1 + 1e-15, 1e99, 1e308, 10**400, float("nan"), "x", None, [], True]
    keys = [*ROWS[-1], "disagreement"]
    rows = [{key: chance.choice(values) for key in keys} for _ in range(chance.randint(1, 6))]
    record = {
        key: chance.choice(values) for key in ("started", "ended", "nodes", "args", "params", "cost_usd")
    }
    fetched("a", rows, **record)
    assert len(summaries("--html", "report.html")) == 1
    for tag, found in Page(tmp_path / "report.html").elements:
        if tag == "circle":
            assert 0 <= float(found["cx"]) <= page.WIDTH and 0 <= float(found["cy"]) <= page.HEIGHT
