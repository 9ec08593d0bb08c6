"""A run belongs to its cluster: the next attempt needs nothing of the project on the laptop."""

import shutil

JOB = """
import os, sys, helper
if os.path.exists("last.json"):
    print("resumed with", helper.WORD, os.path.exists("made"), sys.argv[1:])
elif os.environ["RANK"] == "0":
    open("last.json", "w").write("{}")
    sys.exit(3)
"""


def test_a_run_is_resumed_with_its_project_gone(two_nodes):
    project = two_nodes.project
    (project / "job.py").write_text(JOB)
    (project / "helper.py").write_text("WORD = 'its own code'")
    flags = ["--project", project, "--checkpoint", "last.json", "--setup", "touch made", "--resume-args=-r"]
    assert two_nodes.direct(project / "job.py", *flags, check=False).returncode == 3
    [run] = two_nodes.runs()
    assert str(project) not in two_nodes.work(0, run["id"]).with_name("plan.json").read_text()
    shutil.rmtree(project)
    two_nodes.project = project.parent
    assert two_nodes.ec2ddp("resume").stdout.count("resumed with its own code True ['-r']") == 2


def test_resume_says_that_an_added_node_idles(laptop):
    laptop.ec2ddp("up", "--local")
    laptop.ec2ddp("train", "--command", "[ -e ~/tried ] || { touch ~/tried; exit 3; }", check=False)
    laptop.ec2ddp("up", "--local", "--nodes", 2)
    assert "keeps its 1 node, so node1 will idle" in laptop.ec2ddp("resume").stderr
