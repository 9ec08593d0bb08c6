#!/bin/bash
#SBATCH --job-name=steps-1226-065151-1b23-1
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --no-requeue
# shellcheck disable=SC1003,SC1090,SC1091,SC2004,SC2015,SC2016,SC2088,SC2317,SC2329

run="$HOME"/ec2ddp-jobs/steps-1226-065151-1b23-1
work=$run/work; mkdir -p "$run" || exit
rm -f "$run/ended"; date +%s >"$run/started"
trap 'echo "$? $(date +%s)" >"$run/ended"; rm -f "$run"/secrets*' EXIT
trap 'echo 143 signal >>"$run/failed"; wait; exit 143' TERM INT HUP
[[ -d $work ]] || work=/home/ana/project  # When submitted by hand.

# `task LABEL COMMAND...` logs a command, and ends it with all its children once any task has failed.
fail() { echo "$? $1" >>"$run/failed" || rm -f "$run/failed"; }
failure() { cat "$run/failed" 2>/dev/null || echo 1 the disk; }
signal() { grep -lsxzF "EC2DDP_TASK=$run $2" /proc/[0-9]*/environ | cut -d/ -f3 | xargs -r kill "-$1"; }
task() {
  trap : TERM
  {
    trap : TERM
    (until [[ $(failure) ]]; do sleep 1; done; signal TERM "$1"; sleep 5; signal KILL "$1") &>/dev/null &
    EC2DDP_TASK="$run $1" "${@:2}" </dev/null || fail "$1"
    { kill $!; signal KILL "$1"; } 2>/dev/null
  } 2>&1 | (trap '' TERM PIPE; stdbuf -oL sed -e "s/^/[$1] /" | tee -a "$run/node$NODE_RANK.log")
}

environment() {
  cd "$work" || return
  export PYTHONUNBUFFERED=1
}

node() {
  NODE_RANK=$1
  task "node${NODE_RANK} rank$(($NODE_RANK * 1 + 0))" env RANK="$(($NODE_RANK * 1 + 0))" LOCAL_RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 NODE_RANK="$NODE_RANK" MASTER_ADDR="$MASTER_ADDR" MASTER_PORT="$MASTER_PORT" /home/ana/venv/bin/python steps.py --fail 0 &
  trap wait TERM; wait
}

checkpoint=last.json lineage="$run/../.lineage-hpc-78b00a628f367a07"
touch "$lineage"
while read -r past; do [[ -e $past/$checkpoint ]] && latest=$past; done <"$lineage"
if [[ -n $latest && $work = "$run/work" && $latest != "$work" ]]; then
  echo "[node0] Continuing from $latest/$checkpoint" | tee -a "$run/node0.log"
  rm -rf "${work:?}/$checkpoint" &&
    cp -a "$latest/$checkpoint" "$work/$checkpoint" || exit
fi
echo "$work" >>"$lineage"
environment || { echo "The environment could not be activated on $HOSTNAME." >&2; exit 1; }
: >"$run/failed" || exit
MASTER_ADDR=127.0.0.1
MASTER_PORT=$(/home/ana/venv/bin/python -c 'import socket; s = socket.socket(); s.bind((str(), 0)); print(s.getsockname()[1])') || exit
node 0 &
wait
read -r status culprit < <(failure) || exit 0
echo "$culprit was the first to exit, with status $status." >&2
exit "$status"
