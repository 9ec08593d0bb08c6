#!/opt/pytorch/bin/python -S
"""qsub, qstat, qdel, qsig, pbsnodes and pbsdsh, by the name it is called with. Jobs really run, on lab hosts.

It follows the manuals and sources of OpenPBS and Torque, and keeps their awkward sides: a job gets a bare
environment, its output arrives when it has ended, the node file repeats hosts, chunks are packed unless
scattered, sums for the whole job are refused beside `select` and `place`, signals reach the sessions of a
job's tasks and nothing else, and the pbsdsh of OpenPBS exits with 0 whatever its task did.
"""

import contextlib
import getopt
import getpass
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

SPOOL = Path("/etc/pbs-spool").resolve()
TORQUE = (SPOOL / "dialect").read_text() == "torque"
HOSTS, CPUS, GPUS, QUEUE = ["host0", "host1"], 8, 2, "workq"
KILL_DELAY_S = 5
UNKNOWN_JOB, FINISHED_JOB = 153, 35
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


def shell_on(host):
    """Whatever the account's shell is."""
    return ["ssh", "-T", "-oRemoteCommand=none", "-oClearAllForwardings=yes", host, "sh -s"]


def on(host, script, **options):
    return subprocess.run(shell_on(host), input=os.fsencode(script), **options).returncode


def shape_of(limits):
    """How many chunks, and what each has."""
    sums = {"mem"} if TORQUE else {"nodes", "ncpus", "ngpus", "mem"}
    if unknown := limits.keys() - {*sums, "walltime", *(["nodes"] if TORQUE else ["select", "place"])}:
        refuse(f"Unknown resource: {unknown.pop()}")
    if not TORQUE and limits.keys() & sums and limits.keys() & {"select", "place"}:
        refuse('"-lresource=" cannot be used with "select" or "place"')
    count, *parts = (limits.get("select") or limits.get("nodes") or "1").split(":")
    chunk = dict(part.split("=") for part in parts)
    known = {"ncpus", "ngpus", "mem", "mpiprocs", "ompthreads"} if "select" in limits else {"ppn", "gpus"}
    if unknown := chunk.keys() - known:
        refuse(f"Unknown resource: {unknown.pop()}")
    shares = {key: int(limits[key]) // int(count) for key in ("ncpus", "ngpus") if key in limits}
    return int(count), shares | chunk


def qsub(args):
    script = Path(args[-1]).read_bytes().decode(errors="surrogateescape")
    if "PBS_JOBID" in os.environ and (SPOOL / "no-flatuid").exists():
        refuse("Bad UID for job execution")
    if "\r\n" in script:
        refuse("script contains cr, lf")
    pairs = getopt.getopt([*directives(script), *args], "A:hj:l:N:o:q:r:S:W:")[0]
    options = dict(pairs)
    # Of two values for a resource, OpenPBS keeps the first.
    listed = [value for option, value in pairs[:: 1 if TORQUE else -1] if option == "-l"]
    limits = dict(one.split("=", 1) for value in listed for one in value.split(","))
    count, chunk = shape_of(limits)
    if options.get("-q", QUEUE) != QUEUE:
        refuse("Unknown queue")
    if count > len(HOSTS):
        refuse("Job violates queue and/or server resource limits")
    scattered = "nodes" in limits or "scatter" in limits.get("place", "").split(":")
    hours, minutes, seconds = map(int, limits.get("walltime", "01:00:00").split(":"))
    number = len(list(SPOOL.glob("*.json"))) + 1
    cpus = int(chunk.get("ppn") or chunk.get("ncpus", 1))
    threads = chunk.get("ompthreads", cpus)
    job = {
        "number": number,
        "id": f"{number}.server",
        "name": options["-N"],
        "owner": getpass.getuser(),
        "state": "H" if "-h" in options else "Q",
        "after": options.get("-W", "").partition("depend=afterany:")[2],
        "after_ok": [*filter(None, options.get("-W", "").partition("depend=afterok:")[2].split(":"))],
        "hosts": HOSTS[:count] if scattered else HOSTS[:1] * count,
        "cpus": cpus,
        "gpus": int(chunk.get("gpus") or chunk.get("ngpus", 0)),
        "lines": int(chunk.get("ppn") or chunk.get("mpiprocs", 1)),
        "limits": limits,
        "seconds": hours * 3600 + minutes * 60 + seconds,
        "output": os.path.abspath(options.get("-o", f"{options['-N']}.o{number}")),
        "variables": {"PBS_O_WORKDIR": os.getcwd(), "PBS_O_PATH": os.environ["PATH"]}
        | ({} if TORQUE else {"NCPUS": threads, "OMP_NUM_THREADS": threads}),
    }
    shutil.copy(args[-1], SPOOL / f"{number}.SC")
    save(job)
    if job["state"] == "Q":
        on(
            HOSTS[0],
            f"setsid -f /usr/local/bin/pbs_mom {number} </dev/null >>{SPOOL}/mom.log 2>&1",
            check=True,
        )
    print(job["id"])


def as_task(job, command):
    """Shell text that runs a command in a session of its own, by which the job knows it."""
    file = SPOOL / str(job["number"])
    variables = job["variables"] | {"PBS_JOBID": job["id"], "PBS_NODEFILE": file.with_suffix(".nodes")}
    noted = ["sh", "-c", f'echo "$(uname -n) $$" >>{file}.sessions; exec "$@"', "task"]
    argv = ["setsid", "-w", *noted, *BARE, *(f"{key}={value}" for key, value in variables.items()), *command]
    return f"{shlex.join(map(str, argv))} </dev/null >>{file}.OU 2>&1"


def signal_job(job, name):
    """Host by host. PBS has its connections open already, so no login may come between two signals."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    shells = {host: subprocess.Popen(shell_on(host), **pipes) for host in dict.fromkeys(job["hosts"])}
    for shell in shells.values():
        shell.stdin.write(b"echo ready\n")
        while shell.stdout.readline() not in (b"ready\n", b""):
            pass
    tasks = [line.split() for line in (SPOOL / f"{job['number']}.sessions").read_text().splitlines()]
    for host, shell in shells.items():
        sessions = ",".join(session for where, session in tasks if where == host)
        shell.communicate(f"pkill -{name} -s {sessions}".encode() if sessions else None)


def pbs_mom(args):
    job, file = load(args[0]), SPOOL / args[0]
    while job["after"] and load(job["after"])["state"] != "C":
        time.sleep(0.1)
    while any(load(one)["state"] != "C" for one in job["after_ok"]) and not file.with_suffix(".del").exists():
        time.sleep(0.1)
    # PBS deletes a job whose dependency can no longer be met.
    if file.with_suffix(".del").exists() or any(load(one).get("exit_status") != 0 for one in job["after_ok"]):
        return save(job | {"state": "C"})
    save(job := job | {"state": "R"})
    file.with_suffix(".nodes").write_text("".join(f"{host}\n" * job["lines"] for host in job["hosts"]))
    script = subprocess.Popen(as_task(job, ["bash", file.with_suffix(".SC")]), shell=True)
    deadline = time.monotonic() + job["seconds"]
    while script.poll() is None and time.monotonic() < deadline and not file.with_suffix(".del").exists():
        time.sleep(0.05)
    if script.poll() is None:
        signal_job(job, "TERM")
        with contextlib.suppress(subprocess.TimeoutExpired):
            script.wait(KILL_DELAY_S)
    signal_job(job, "KILL")
    save(job | {"state": "E"})
    shutil.copy(file.with_suffix(".OU"), job["output"])
    return save(job | {"state": "C", "exit_status": script.wait()})


def pbsdsh(args):
    options, command = getopt.getopt(args, "n:")
    host = Path(os.environ["PBS_NODEFILE"]).read_text().split()[int(dict(options)["-n"])]
    # Its own signals do not reach the task, which is the other host's to look after.
    status = on(host, as_task(load(os.environ["PBS_JOBID"]), command), start_new_session=True)
    sys.exit(status if TORQUE else 0)


def qdel(args):
    for job in map(load, args):
        (SPOOL / f"{job['number']}.del").touch()
        if job["state"] == "H":
            save(job | {"state": "C"})


def qsig(args):
    options, ids = getopt.getopt(args, "s:")
    name = dict(options)["-s"]
    signal_job(load(ids[0]), {"suspend": "STOP", "resume": "CONT"}.get(name, name))


def job_attributes(job):
    attributes = {
        "Job_Name": job["name"],
        "Job_Owner": f"{job['owner']}@login",
        "job_state": job["state"],
        "queue": QUEUE,
        "Resource_List": job["limits"] | {"nodect": len(job["hosts"])},
        "Variable_List": ",".join(f"{key}={value}" for key, value in job["variables"].items()),
    }
    if job["state"] not in "HQ":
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
        chosen = [job for job in jobs() if not ids or job["id"] in ids or str(job["number"]) in ids]
        show({job["id"]: job_attributes(job) for job in chosen}, options, "Jobs", "Job Id: ", "Job", "Job_Id")
        if ids and len(chosen) < len(ids):
            sys.exit(UNKNOWN_JOB if TORQUE else FINISHED_JOB)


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


COMMANDS = {command.__name__: command for command in (qsub, qstat, qdel, qsig, pbsnodes, pbsdsh, pbs_mom)}

if __name__ == "__main__":
    try:
        COMMANDS[Path(sys.argv[0]).name](sys.argv[1:])
    except getopt.GetoptError as error:
        refuse(error)
