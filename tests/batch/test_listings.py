"""The samples are written after the schedulers' manuals and the code that prints them."""

import json
import random

import pytest

from ec2ddp.errors import Ec2ddpError
from ec2ddp.schedulers import batch_queue, pbs, slurm
from ec2ddp.schedulers.scheduler import Node, QueuedJob

QSTAT = """\
Job Id: 41.head.example.org
    Job_Name = big = model
    Job_Owner = ada@login1.example.org
    resources_used.walltime = 01:02:03
    job_state = R
    queue = gpu
    exec_host = gpu01/0*8+gpu01/1*8+gp
\tu02/0-3,
\t6
    exec_gpus = gpu01-gpu/0+gpu01-gpu/2-3
    Resource_List.nodect = 2
    Resource_List.walltime = 12:00:00
    Variable_List = BASH_FUNC_module%%=() {  eval `modulecmd bash $*`
},TOKEN=hunter2

Job Id: 42[].head.example.org
    Job_Name = waiting
    Job_Owner = bob@login1.example.org
    job_state = Q
    comment = Not Running: Insufficient amount of resource: ngpus

Job Id: 40.head.example.org
    job_state = C
    exec_gpus = gpu01-gpu/1
"""


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[1,2]", "n1 n2"),
        ("alpha,beta", "alpha beta"),
        ("a,b[001,003],c", "a b001 b003 c"),
        ("g-[08-11]", "g-08 g-09 g-10 g-11"),
        ("r[0-1]n[1-2]", "r0n1 r0n2 r1n1 r1n2"),
        ("", ""),
    ],
)
def test_slurm_host_lists(text, hosts):
    assert slurm.expand_hosts(text) == tuple(hosts.split())


@pytest.mark.parametrize("text", ["n[1-", "n[]", "n1]", "a,,b", "n[0-999999999]", "n[0-999][0-999]"])
def test_a_broken_or_huge_host_list_is_an_error(text):
    with pytest.raises(Ec2ddpError):
        slurm.expand_hosts(text)


def test_slurm_nodes_with_typed_gpus_and_in_two_partitions():
    lines = [
        "g1  mixed     8/24/0/32  gpu:a100:2(S:0),gpu:t4:2(S:1),mps:200  gpu:a100:1(IDX:0),gpu:t4:0(IDX:N/A)",
        "g2  idle*     0/32/0/32  gpu:4  gpu:(null):0(IDX:N/A)",
        "g3  draining  8/0/24/32  gpu:4  gpu:(null):2(IDX:0,3)",
        "c1  idle~     0/4/0/4    (null)  gpu:0",
    ]
    assert slurm.parse_nodes("\n".join(lines * 2)) == [
        Node("g1", "mixed", 32, 24, 4, 3),
        Node("g2", "idle*", 32, 0, 4, 0),
        Node("g3", "draining", 32, 0, 4, 0),
        Node("c1", "idle~", 4, 4, 0, 0),
    ]


def test_a_slurm_job_may_have_any_name():
    generator = random.Random(1)
    names = ["".join(generator.choices("ab| ,%[é", k=12)) for _ in range(100)]
    text = "".join(f"7_[1-3]|ada|PENDING|gpu|2||0:00|UNLIMITED|Priority|{name}\n" for name in names)

    assert slurm.parse_jobs(text) == [
        QueuedJob("7_[1-3]", name, "ada", "queued", "gpu", 2, (), "0:00", None, "Priority") for name in names
    ]


def test_pbs_text_with_wrapped_lines():
    running, waiting = pbs.to_jobs(pbs.parse_text(QSTAT))

    assert running == QueuedJob(
        "41.head.example.org",
        "big = model",
        "ada",
        "running",
        "gpu",
        2,
        ("gpu01", "gpu02"),
        "01:02:03",
        "12:00:00",
        None,
    )
    assert (waiting.state, waiting.nodes, "ngpus" in waiting.reason) == ("queued", (), True)


def test_torque_nodes_count_ranges_of_cpus_and_gpus():
    nodes = pbs.parse_xml(
        "<Data><Node><name>gpu01</name><state>free</state><np>16</np><gpus>4</gpus>"
        "<jobs>0-3,6/41.head-1,7/43.head-1, 8/44[2].head-1</jobs></Node>"
        "<Node><name>gpu02</name><state>down,offline</state><np>16</np></Node></Data>"
    )

    assert pbs.to_torque_nodes(nodes, pbs.parse_text(QSTAT)) == [
        Node("gpu01", "free", 16, 9, 4, 1),
        Node("gpu02", "down,offline", 16, 0, 0, 0),
    ]


@pytest.mark.parametrize(
    "json_answer", ["""echo '{"Jobs": {"41": {"Variable_List": {"foo":005}}}}'""", "exit 2"]
)
def test_pbs_falls_back_to_text_when_json_is_broken_or_missing(account, json_answer):
    (account.home / "qstat.txt").write_text(QSTAT)
    account.install("qsub", "exit 1")
    account.install("qstat", f"if [[ $* = *json* ]]; then {json_answer}; else cat ~/qstat.txt; fi")

    done = account.ec2ddp("queue", "show", "41", "--json")

    assert json.loads(done.stdout)["details"]["Resource_List.walltime"] == "12:00:00"
    assert "hunter2" not in done.stdout


@pytest.mark.parametrize(
    ("wanted", "ids"),
    [
        ("4", ["4.s"]),
        ("41", ["41[].s"]),
        ("5", []),
        ("t-0101-120000-00ab", ["4.s", "41[].s"]),
        ("t-0101-120000-00ab-1", ["4.s"]),
        ("t", []),
    ],
)
def test_a_word_matches_whole_ids_and_sweeps_alone(wanted, ids):
    names = {"4.s": "t-0101-120000-00ab-1", "41[].s": "t-0101-120000-00ab-2", "6.s": "5", "7.s": "t-1"}
    jobs = [QueuedJob(id, name, "ada", "queued", "q", 1, (), None, None, None) for id, name in names.items()]

    assert [job.id for job in batch_queue.jobs_named(jobs, wanted)] == ids
