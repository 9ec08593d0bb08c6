import os
import shutil
import subprocess

import pytest

from ec2ddp.core.rpc import openssh
from ec2ddp.errors import SettingError
from ec2ddp.node.planning import launch, shell
from ec2ddp.node.planning.launch import Site
from ec2ddp.node.planning.shell import Expr
from ec2ddp.runs.resolving import resolve
from ec2ddp.runs.sweep import variants
from ec2ddp.settings.job import Job
from tests.reading import AWKWARD, random_words


def through_a_shell(words, program="sh", **env):
    done = subprocess.run(
        [program, "-c", shell.join(["printf", "%s\\0", *words])], capture_output=True, env=os.environ | env
    )
    return done.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize("program", ["sh", "bash"])
def test_text_stays_text_alone_and_beside_a_variable(program):
    words = [*AWKWARD, *random_words(7, 500)]
    assert through_a_shell(words, program) == words
    joined = [shell.concat([word, Expr("$V"), word]) for word in words]
    assert through_a_shell(joined, program, V="a  b") == [f"{word}a  b{word}" for word in words]


def test_the_two_rank_templates():
    per_process = Job("t.py", launcher="direct", rank_args="per-process")
    [command] = launch.processes(resolve(per_process), Site(2, 1, 1, "10.0.0.1", "99"))
    assert shell.join(command.argv) == (
        "python t.py --local_rank 0 --global_rank 1 --world_size 2 --master_node 10.0.0.1 --master_port 99"
    )
    [command] = launch.processes(
        resolve(Job("t.py", launcher="spawn", rank_args="per-node")), Site(2, 2, 1, "10.0.0.1", "99")
    )
    assert shell.join(command.argv) == (
        "python t.py --world_size 4 --nprocs 2 --start_rank 2 --master_node 10.0.0.1 --master_port 99"
    )


@pytest.mark.parametrize("launcher", ["torchrun", "launch", "mpirun"])
def test_a_template_is_filled_in_where_each_rank_starts(launcher):
    job = Job(
        "%s\\0",
        args=tuple(AWKWARD),
        launcher=launcher,
        rank_args="'--at=$x {rank}/{world_size}' {local_rank}",
    )
    [command] = launch.processes(resolve(job), Site(2, 2, 0, "10.0.0.1", "99", python="/usr/bin/printf"))
    ranks = {"RANK": "3", "LOCAL_RANK": "1"}
    env = (
        {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()} if launcher == "mpirun" else ranks
    )
    output = subprocess.check_output(command.argv[-3:], env=os.environ | env).decode()
    assert output.split("\0")[:-1] == [*AWKWARD, "--at=$x 3/4", "1"]


def test_each_node_names_its_own_interface_unless_the_user_has():
    env = launch.node_env(
        Job("t.py", env={"NCCL_SOCKET_IFNAME": "ib0"}), Site(2, 1, 0, "a", "1", interface="ens5")
    )
    assert (env["NCCL_SOCKET_IFNAME"], env["GLOO_SOCKET_IFNAME"]) == ("ib0", "ens5")


@pytest.mark.parametrize(
    "settings",
    [
        {"rank_args": "{nope}"},
        {"rank_args": "{rank}", "launcher": "spawn"},
        {"env": {"A B": "1"}},
        {"checkpoint": "../x"},
        {"data": {"d": "file:///etc/passwd"}},
        {"sweep": ("lr=1,,2",)},
        {"sweep": tuple(f"{key}=1,2,3" for key in "abcdefg")},
    ],
)
def test_a_job_checks_itself(settings):
    with pytest.raises(SettingError) as error:
        Job("t.py", **settings)
    assert error.value.key == next(iter(settings))


def test_each_run_of_a_sweep_has_its_own_id_and_checkpoint():
    job = Job("t.py", checkpoint="c.pt", sweep=("a=1,2", "b=x,y,z"))
    made = variants(job)
    assert len({v.id for v in made}) == len({v.job.lineage(v.params) for v in made}) == 6


@pytest.mark.parametrize("program", ["sh", "bash", "zsh", "tcsh", "fish"])
def test_every_login_shell_reads_a_remote_command_alike(program, tmp_path):
    if not shutil.which(program) and not os.environ.get("CI"):
        pytest.skip(f"{program} is not installed")
    words = [*AWKWARD, *random_words(15, 200)]
    text = openssh.for_any_shell(openssh.bash(shell.join(["printf", "%s\\0", *words])))
    env = os.environ | {"HOME": str(tmp_path), "LC_ALL": "C.UTF-8"}
    assert subprocess.check_output([program, "-c", text], env=env).decode().split("\0")[:-1] == words
