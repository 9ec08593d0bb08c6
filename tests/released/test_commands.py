"""The release's commands, flags, config keys and exit statuses.

In commands.json, `=` marks a flag that takes a value, `...` what repeats, and `!` a negative spelling.
"""

import json
import re
import signal

import pytest
import typer
from typer.testing import CliRunner

import ec2ddp
from ec2ddp.cli import app
from ec2ddp.settings import config
from tests.reading import read_until
from tests.released.promises import promised

COMMANDS = promised("commands")
CONFIG = promised("config")


def find(words):
    command = typer.main.get_command(app)
    context = command.context_class(command, **command.context_settings)
    for word in words:
        command = command.get_command(context, word)
        assert command, f"{word} is gone"
        context = command.context_class(command, parent=context, **command.context_settings)
    return command.get_params(context)


def spellings(option):
    """A flag that may repeat still takes a single value."""
    values = [""] if option.is_flag else ["=", "=..."] if option.multiple else ["="]
    return [name + value for name in option.opts for value in values] + [
        f"!{name}" for name in option.secondary_opts
    ]


def form(argument):
    return ("required" if argument.required else "optional") + ("..." if argument.nargs == -1 else "")


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_and_arguments(command):
    parameters = find(command.split()[1:])
    options = [one for one in parameters if one.param_type_name == "option"]
    flags = [set(spellings(option)) for option in options]
    assert not [old for old in COMMANDS[command]["flags"] if not any(set(old.split()) <= f for f in flags)]
    assert not [option.opts for option in options if option.required]

    before = [old.split()[-1] for old in COMMANDS[command]["arguments"]]
    now = [form(one) for one in parameters if one.param_type_name == "argument"]
    assert len(now) >= len(before)
    assert all(
        new in (old, old.replace("required", "optional")) for old, new in zip(before, now, strict=False)
    )
    assert all(new.startswith("optional") for new in now[len(before) :])


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_help(command):
    shown = CliRunner().invoke(app, [*command.split()[1:], "-h"], prog_name="ec2ddp")
    assert shown.exit_code == 0 and command in shown.stdout.splitlines()[0]


def configure(laptop, case):
    # JSON is YAML.
    (laptop.project / "ec2ddp.yaml").write_text(json.dumps(CONFIG[case]))
    return CONFIG[case]


@pytest.mark.parametrize(
    ("case", "section"),
    [
        ("a script", "Job"),
        ("a module", "Job"),
        ("a queued command", "Job"),
        ("a package", "Job"),
        ("unattended", "ClusterSpec"),
    ],
)
def test_config_keys_become_the_settings_of_the_same_name(laptop, case, section):
    keys = {"from_run" if key == "from" else key: value for key, value in configure(laptop, case).items()}
    settings = getattr(ec2ddp, section)
    assert config.load(settings, {}, laptop.project) == settings(**keys)


@pytest.mark.parametrize("case", ["slurm", "pbs", "a container"])
def test_config_keys_of_a_scheduler_do_as_their_flags(laptop, case):
    def script(*flags):
        output = laptop.ec2ddp("submit", "steps.py", "--dry-run", *flags).stdout
        return re.sub(r"steps-\d{4}-\d{6}-\w{4}", "RUN", output)

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in CONFIG[case].items()]
    by_flags = script(*(flag.removesuffix("=True") for flag in flags))
    configure(laptop, case)
    assert script() == by_flags


@pytest.mark.parametrize(("case", "item"), [("spot", "g5.xlarge"), ("a preset", "g3.8xlarge")])
def test_config_keys_of_a_cluster_on_ec2(laptop, case, item):
    keys = configure(laptop, case)
    cost = json.loads(laptop.ec2ddp("cost", "--offline", "--json").stdout)
    assert (cost["region"], cost["lines"][0]["quantity"]) == (keys["region"], keys["nodes"])
    assert item in cost["lines"][0]["item"]


@pytest.mark.parametrize(("case", "phrase"), [("local", "3 nodes"), ("hosts", "ana@127.0.0.1:9")])
def test_config_keys_of_other_clusters(laptop, case, phrase):
    configure(laptop, case)
    assert phrase in laptop.ec2ddp("up", "--dry-run").stderr


@pytest.mark.parametrize(
    ("words", "exit_code"),
    [
        ("--version", 0),
        ("cost", 0),
        ("status", 1),
        ("ls", 2),
        ("init", 0),
        ("train steps.py", 1),
        ("fetch", 1),
        ("up --region us-west-2", 1),
        ("no-such-command", 2),
        ("up --no-such-flag", 2),
        ("up --nodes 0", 2),
        ("train absent.py", 2),
        ("extend", 2),
    ],
)
def test_exit_statuses_without_a_cluster(laptop, words, exit_code):
    result = laptop.ec2ddp(*words.split(), check=False)
    assert result.returncode == exit_code and "Traceback" not in result.stderr


def test_the_exit_status_is_the_jobs_own(two_nodes):
    def status(*args):
        return two_nodes.ec2ddp(*args, check=False).returncode

    assert status("train", "steps.py", "--launcher", "direct", "--", "--fail", 2) == 7
    assert (status("logs"), status("logs", "--follow")) == (0, 7)
    assert status("train", "echo.py", "--launcher", "direct") == 0
    (two_nodes.project / "fail.py").write_text("raise SystemExit(9)")
    assert (status("train", "fail.py", "--launcher", "direct"), status("resume")) == (9, 9)
    assert status("run", "steps.py", "--launcher=direct", "--local", "--name=b", "--", "--fail", 2) == 7
    assert (status("exec", "--", "exit 5"), status("ssh", "node1", "--", "exit 6")) == (5, 6)
    assert status("doctor", "--python", "/absent/python") == 1
    assert (status("logs", "no-such-run"), status("extend", "1h"), status("down")) == (2, 2, 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_exits_with_130_and_leaves_the_run_going(two_nodes, number):
    process = two_nodes.start("train", "steps.py", "--launcher", "direct", "--", "--pause", 1)
    read_until(process, "waiting")
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == 130
    assert [run["state"] for run in two_nodes.runs()] == ["running"]
