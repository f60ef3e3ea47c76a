#!/usr/bin/env bash
# Trains on every GPU of the allocation. Near the time limit it checkpoints and requeues itself.
# From a checkout, or with `tiger` on the PATH:
#   sbatch --nodes 2 --gpus-per-node 8 launch/train.sbatch [the flags of tiger train]
#SBATCH --job-name=tiger
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# All of each node's memory, which --exclusive does not grant:
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail
export PATH="$PWD/.venv/bin:$PATH"

# USR1 sent on through srun would kill the launcher. Rank 0 runs on this node, and watches for the file instead.
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export TIGER_STOP_FILE="$scratch/stop"
trap 'touch "$TIGER_STOP_FILE"' USR1
trap : TERM # the ranks get it too, and need this script to outlive their checkpoint

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
TIGER_HOSTS=$(for host in $hosts; do echo "$host slots=${SLURM_GPUS_ON_NODE:-1}"; done)
MASTER_ADDR=$(scontrol show node "${hosts%%$'\n'*}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export TIGER_HOSTS MASTER_ADDR MASTER_PORT

# Each node needs the hostfile, and only one that it writes itself is sure to be within its reach.
srun --kill-on-bad-exit --cpu-bind=none bash -c '
  hostfile=${TMPDIR:-/tmp}/tiger-hosts-$SLURM_JOB_ID-$SLURM_NODEID
  echo "$TIGER_HOSTS" >"$hostfile"
  exec deepspeed --hostfile "$hostfile" --no_ssh --node_rank "$SLURM_NODEID" \
    --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" "$(command -v tiger)" train "$@"' - "$@" &
step=$!

# A trapped signal ends `wait`, but not the step.
while kill -0 $step 2>/dev/null; do wait $step || true; done
status=0
wait $step || status=$?
# Not only on 75: srun reports the highest status, and ends the other nodes once one has exited.
if [ $status != 0 ] && [ -e "$TIGER_STOP_FILE" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
