import json
import random
import tracemalloc
from html.parser import HTMLParser

import pytest
import typer
from typer.testing import CliRunner

from ec2ddp.cli.report import report
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.metrics import curves, find
from ec2ddp.report import page

ROWS = [
    {"step": 10, "loss": 2.0, "samples_per_second": 100, "seconds": 1},
    {"step": 20, "loss": 1.0, "accuracy": 0.9, "samples_per_second": 25, "seconds": 5},
    {"step": 30, "loss": 0.5, "accuracy": 0.8, "samples_per_second": 100, "seconds": 6, "bytes_sent": 2e6},
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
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
        "RUN STATE NODES STEPS LOSS ACCURACY SAMPLES/S SENT TIME COST GOODPUT JOB",
        "b succeeded 2 30 0.5000 80.00% 50 2.0 MB 1m30s $1.50 - baseline: resnet --lr 0.1",
        "a failed (3) 2 - - - - - - unknown - resnet --lr 0.1",
    ]
    assert "a: no metrics.jsonl" in result.stderr
    assert [run["label"] for run in summaries()] == ["baseline", None]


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
    tracemalloc.start()
    metrics = find.find_metrics(list(find.files_in(tmp_path)), len)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size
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
