"""What tests read out of the command's output, and the text that they try to break it with."""

import json
import multiprocessing
import os
import random
import re
import shutil
import threading
import tracemalloc
from pathlib import Path

JOBS = Path(__file__).parent / "jobs"
AWKWARD = [
    *(
        "two words",
        "it's",
        'say "hi"',
        "$HOME",
        "`id`",
        "$(id)",
        "back\\slash",
        "*",
        "%n",
        "",
        "a\nb",
        "née 学",
    ),
    *('{"a": [1, 2]}', "{rank}", "--log", "--mo", "--", ":", "--mca", "-x", "--help", ";", "!", "~", "#"),
]


def random_words(seed, number):
    rng = random.Random(seed)
    alphabet = " \t\n'\"\\$`*?!#&|;<>(){}[]~%=,:-é学ab0"
    return ["".join(rng.choices(alphabet, k=rng.randrange(8))) for _ in range(number)]


def copy_jobs(folder):
    shutil.copytree(JOBS, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def echoes(output):
    """What tests/jobs/echo.py printed, by rank."""
    told = [json.loads(text) for text in re.findall(r"^\[.*?\] ECHO (.*)$", output, re.MULTILINE)]
    return sorted(told, key=lambda one: int(one["env"].get("RANK", 0)))


def counts(output, node):
    return [int(n) for n in re.findall(rf"^\[{node} rank\d+\] count (\d+)$", output, re.MULTILINE)]


def assert_counted_once(output, nodes):
    for node in nodes:
        [last] = re.findall(rf"^\[{node} rank\d+\] last (\d+)$", output, re.MULTILINE)
        assert counts(output, node) == list(range(int(last) + 1))


def read_until(process, text, stream=None, timeout=300):
    """The process's output up to the line that holds `text`. It is killed after `timeout` seconds."""
    seen, deadline = "", threading.Timer(timeout, process.kill)
    deadline.start()
    try:
        for line in stream or process.stdout:
            seen += line
            if text in line:
                return seen
    finally:
        deadline.cancel()
    raise AssertionError(f"{text!r} never came:\n{seen}\n{process.stderr.read()}")


def assert_refused(result, exit_code, *phrases):
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == exit_code, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr, result.stderr


# What each rank of tests/jobs/stepping.py prints when it has been restarted.
FOUND_BY_STEPPING = "FOUND [{'step': 1}, {'step': 1}] ['1']"


def seen_by_reads(output):
    """What each rank of tests/jobs/reads.py printed."""
    return [json.loads(text) for text in re.findall(r"\] SEES (.*)$", output, re.MULTILINE)]


def write_files(folder, files):
    """Makes a folder hold just these files, all with one time, as an archive with fixed times would."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (10**9, 10**9))
    return folder


def steps_by_rank(log):
    """The steps that each rank of jobs/asked.py has taken, over all attempts."""
    found = re.findall(r"rank(\d+)\] step (\d+) ", log)
    return [[int(step) for one, step in found if one == rank] for rank in sorted({one for one, _ in found})]


def peak_bytes(work):
    """The most that `work` has allocated. It runs in a fork, where other tests' threads allocate nothing."""
    peak = multiprocessing.Value("q")

    def measure():
        tracemalloc.start()
        work()
        peak.value = tracemalloc.get_traced_memory()[1]

    (child := multiprocessing.get_context("fork").Process(target=measure, daemon=True)).start()
    child.join(120)
    assert child.exitcode == 0
    return peak.value
