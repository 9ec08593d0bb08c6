#!/bin/bash
#SBATCH --job-name=steps-1231-062639-1ed7
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --no-requeue
# shellcheck disable=SC2016

run="$HOME"/ec2ddp-jobs/steps-1231-062639-1ed7
ec2ddp="$HOME"/ec2ddp-jobs/.ec2ddp/agent/14f33b197028
environment=''
find_python() {
  for python in /home/ana/venv/bin/python3 python3 python3.{14..8} ~/miniforge3/bin/python3; do
    "$python" -ISc 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null && return
  done
}
find_python || { eval "$environment" >&2 </dev/null && find_python; } ||
  { echo 'No Python is new enough. Use --modules, or: ec2ddp prepare' >&2; exit 127; }

# This starts a runner on each node, and each of those its node's part of the job below.
exec "$python" -I -S -c 'import sys; sys.path.insert(0, sys.argv.pop(1)); from ec2ddp.node.batch.head import main; main()' \
  "$ec2ddp" "$run" "$environment" <<'JOB'
{"format": 1,
 "about": {"id": "steps-1231-062639-1ed7", "name": "steps", "cluster": "hpc", "state": "queued", "nodes": 1, "nproc": 1, "created": 0, "args": ["--fail", "2"], "lineage": "40c16b21363912b0", "batch": {"scheduler": "slurm", "job_id": "", "login": null, "folder": "", "launcher": "direct", "in_allocation": false}, "attempts": 0},
 "job": {"entry": ["steps.py"], "launch_with": "direct", "args": ["--fail", "2"], "python": "/home/ana/venv/bin/python3", "checkpoint_path": "last.json"},
 "project": "d891b0f51a72",
 "source": "/home/ana/project"}
JOB
