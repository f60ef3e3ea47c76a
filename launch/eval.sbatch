#!/usr/bin/env bash
# Scores a run's checkpoints as they appear, and ends with the last. Near the time limit it requeues itself.
# From a checkout, or with `tiger` on the PATH:
#   sbatch --gpus 1 --dependency after:TRAINING_JOB launch/eval.sbatch RUN --data COCO
#SBATCH --job-name=tiger-eval
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
set -euo pipefail
export PATH="$PWD/.venv/bin:$PATH"
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
tiger eval --watch "$@" &
wait $!
