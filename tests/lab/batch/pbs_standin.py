#!/opt/pytorch/bin/python -S
"""qsub, qstat, qdel, pbsnodes and pbsdsh, by the name it is called with. Jobs really run, on lab hosts.

It follows the manuals and sources of OpenPBS and Torque, and keeps their awkward sides: a job gets a bare
environment, its output arrives when it has ended, the node file repeats hosts, chunks are packed unless
scattered, and the pbsdsh of OpenPBS exits with 0 whatever its task did.
"""

import contextlib
import getopt
import getpass
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

SPOOL = Path("/etc/pbs-spool").resolve()
TORQUE = (SPOOL / "dialect").read_text() == "torque"
HOSTS, CPUS, GPUS, QUEUE = ["host0", "host1"], 8, 2, "workq"
BARE = ["env", "-i", "PATH=/usr/local/bin:/usr/bin:/bin", "HOME=/home/ubuntu"]


def refuse(message):
    sys.exit(f"{Path(sys.argv[0]).name}: {message}")


def load(job_id):
    path = SPOOL / f"{job_id.split('.')[0]}.json"
    return json.loads(path.read_text()) if path.exists() else refuse(f"Unknown Job Id {job_id}")


def save(job):
    draft = SPOOL / f"{job['number']}.draft"
    draft.write_text(json.dumps(job))
    draft.replace(draft.with_suffix(".json"))


def jobs():
    """Torque keeps finished jobs in view for a while."""
    every = [json.loads(path.read_text()) for path in sorted(SPOOL.glob("*.json"))]
    return [job for job in every if TORQUE or job["state"] != "C"]


def directives(script):
    for line in script.splitlines():
        if line.startswith("#PBS"):
            yield from shlex.split(line[4:])
        elif line.strip() and not line.startswith("#"):
            return


def qsub(args):
    script = Path(args[-1]).read_bytes().decode(errors="surrogateescape")
    if "\r\n" in script:
        refuse("script contains cr, lf")
    pairs = getopt.getopt([*directives(script), *args], "A:hj:l:N:o:q:r:S:")[0]
    options = dict(pairs)
    # Of two values for a resource, OpenPBS keeps the first.
    limits = dict(value.split("=", 1) for option, value in pairs[:: 1 if TORQUE else -1] if option == "-l")
    shape = "nodes" if TORQUE else "select"
    if unknown := limits.keys() - {shape, "walltime", "mem" if TORQUE else "place"}:
        refuse(f"Unknown resource: {unknown.pop()}")
    count, *parts = limits[shape].split(":")
    chunk = dict(part.split("=") for part in parts)
    if unknown := chunk.keys() - (
        {"ppn", "gpus"} if TORQUE else {"ncpus", "ngpus", "mem", "mpiprocs", "ompthreads"}
    ):
        refuse(f"Unknown resource: {unknown.pop()}")
    if options.get("-q", QUEUE) != QUEUE:
        refuse("Unknown queue")
    if int(count) > len(HOSTS):
        refuse("Job violates queue and/or server resource limits")
    scattered = TORQUE or limits.get("place") == "scatter"
    hours, minutes, seconds = map(int, limits.get("walltime", "01:00:00").split(":"))
    number = len(list(SPOOL.glob("*.json"))) + 1
    job = {
        "number": number,
        "id": f"{number}.server",
        "name": options["-N"],
        "owner": getpass.getuser(),
        "state": "H" if "-h" in options else "R",
        "hosts": HOSTS[: int(count)] if scattered else HOSTS[:1] * int(count),
        "cpus": int(chunk.get("ppn") or chunk["ncpus"]),
        "gpus": int(chunk.get("gpus") or chunk.get("ngpus", 0)),
        "lines": int(chunk.get("ppn") or chunk.get("mpiprocs", 1)),
        "limits": limits,
        "seconds": hours * 3600 + minutes * 60 + seconds,
        "output": os.path.abspath(options.get("-o", f"{options['-N']}.o{number}")),
        "variables": {"PBS_O_WORKDIR": os.getcwd(), "PBS_O_PATH": os.environ["PATH"]},
    }
    shutil.copy(args[-1], SPOOL / f"{number}.SC")
    save(job)
    if job["state"] == "R":
        subprocess.run(["ssh", "-n", HOSTS[0], f"setsid -f pbs_mom {number} &>>{SPOOL}/mom.log"], check=True)
    print(job["id"])


def pbs_mom(args):
    job = load(args[0])
    file = SPOOL / args[0]
    file.with_suffix(".nodes").write_text("".join(f"{host}\n" * job["lines"] for host in job["hosts"]))
    variables = job["variables"] | {"PBS_JOBID": job["id"], "PBS_NODEFILE": file.with_suffix(".nodes")}
    argv = [*BARE, *(f"{key}={value}" for key, value in variables.items()), "bash", file.with_suffix(".SC")]
    with open(file.with_suffix(".OU"), "a") as output:
        script = subprocess.Popen(argv, stdout=output, stderr=output, start_new_session=True)
    deadline = time.monotonic() + job["seconds"]
    while script.poll() is None and time.monotonic() < deadline and not file.with_suffix(".del").exists():
        time.sleep(0.05)
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(script.pid, number)
            script.wait(10)
    save(job | {"state": "E"})
    shutil.copy(file.with_suffix(".OU"), job["output"])
    save(job | {"state": "C", "exit_status": script.returncode})


def pbsdsh(args):
    options, command = getopt.getopt(args, "n:")
    host = Path(os.environ["PBS_NODEFILE"]).read_text().split()[int(dict(options)["-n"])]
    with open(Path(os.environ["PBS_NODEFILE"]).with_suffix(".OU"), "a") as output:
        status = subprocess.call(
            ["ssh", "-n", host, shlex.join(BARE + command)], stdout=output, stderr=output
        )
    sys.exit(status if TORQUE else 0)


def qdel(args):
    for job in map(load, args):
        (SPOOL / f"{job['number']}.del").touch()
        if job["state"] == "H":
            save(job | {"state": "C"})


def job_attributes(job):
    attributes = {
        "Job_Name": job["name"],
        "Job_Owner": f"{job['owner']}@login",
        "job_state": job["state"],
        "queue": QUEUE,
        "Resource_List": job["limits"] | {"nodect": len(job["hosts"])},
        "Variable_List": ",".join(f"{key}={value}" for key, value in job["variables"].items()),
    }
    if job["state"] != "H":
        slots = f"0-{job['cpus'] - 1}" if TORQUE else f"0*{job['cpus']}"
        attributes["exec_host"] = "+".join(f"{host}/{slots}" for host in job["hosts"])
        if TORQUE and job["gpus"]:
            attributes["exec_gpus"] = "+".join(
                f"{h}-gpu/{n}" for h in job["hosts"] for n in range(job["gpus"])
            )
    return attributes


def qstat(args):
    if args == ["--version"]:
        print("Version: 6.1.3" if TORQUE else "pbs_version = 23.06.06", file=sys.stderr if TORQUE else None)
        return
    pairs, ids = getopt.getopt(args, "fQx" if TORQUE else "fF:Q")
    options = dict(pairs)
    if "-Q" in options:
        states = [job["state"] for job in jobs()]
        counts = (
            f"Transit:0 Queued:0 Held:{states.count('H')} Waiting:0 Running:{states.count('R')} Exiting:0"
        )
        queue = {"state_count": counts, "resources_max": {"walltime": "48:00:00"}}
        options.pop("-x", None)  # Torque has no XML for queues.
        show({QUEUE: queue | {"enabled": "True", "started": "True"}}, options, "Queue", "Queue: ")
    else:
        chosen = map(load, ids) if ids else jobs()
        show({job["id"]: job_attributes(job) for job in chosen}, options, "Jobs", "Job Id: ", "Job", "Job_Id")


def pbsnodes(args):
    options = dict(getopt.getopt(args, "ax" if TORQUE else "aF:v")[0])
    nodes = {}
    for host in HOSTS:
        here = [job for job in jobs() if job["state"] == "R" and host in job["hosts"]]
        if TORQUE:
            taken = ",".join(f"0-{job['cpus'] - 1}/{job['id']}" for job in here)
            nodes[host] = {"state": "free", "np": CPUS, "jobs": taken, "gpus": GPUS}
        else:
            taken = {f"n{unit}": sum(job[unit] for job in here) for unit in ("cpus", "gpus")}
            available = {"ncpus": CPUS, "ngpus": GPUS}
            nodes[host] = {"state": "free", "resources_available": available, "resources_assigned": taken}
    show(nodes, options, "nodes", "", "Node", "name")


def show(records, options, json_key, heading, element=None, name_tag=None):
    def xml(tag, value):
        inner = "".join(xml(*pair) for pair in value.items()) if isinstance(value, dict) else value
        return f"<{tag}>{inner}</{tag}>"

    if "-F" in options:
        print(json.dumps({"pbs_version": "23.06.06", **({json_key: records} if records else {})}))
    elif "-x" in options:
        items = "".join(xml(element, {name_tag: name, **record}) for name, record in records.items())
        print(items and xml("Data", items))
    else:
        for name, record in records.items():
            print(heading + name)
            for key, value in record.items():
                for inner, text in value.items() if isinstance(value, dict) else [(None, value)]:
                    line = f"    {key}{f'.{inner}' if inner else ''} = {text}"
                    print("\n\t".join(re.findall(".{1,78}", line)))
            print()


COMMANDS = {command.__name__: command for command in (qsub, qstat, qdel, pbsnodes, pbsdsh, pbs_mom)}

if __name__ == "__main__":
    try:
        COMMANDS[Path(sys.argv[0]).name](sys.argv[1:])
    except getopt.GetoptError as error:
        refuse(error)
