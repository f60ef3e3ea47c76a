#!/usr/bin/env bash
# Checks and times the GPU path on one GPU, in two runs that are each meant to end within 10 minutes.
# From the project's folder, with its environment active:
#   benchmarks/gpu.sh check OUT IMAGES    the GPU tests, `cc12m` under each backend, and `small` on IMAGES for 2,000 steps
#   benchmarks/gpu.sh time OUT            the table of docs/measurements.md, and scoring
# Each part writes a log into OUT. One that fails does not hold up the others.
set -uo pipefail
mkdir -p "${2:?give check or time, and a folder}"
out=$2 failures=$(mktemp)
trap 'rm "$failures"' EXIT

part() { # NAME COMMAND...
  timeout $((590 - SECONDS)) "${@:2}" >"$out/$1.log" 2>&1 || echo "$1" >>"$failures"
  echo "== $1, after $SECONDS s" && tail -n 5 "$out/$1.log"
}

if [ "$1" = check ]; then
  images=${3:?give a folder of captioned images}
  # These overlap, so their speeds mean nothing. The backends share one compiler cache, which the first fills.
  part tests env TIGER_TEST_GPU=1 python -m pytest --numprocesses 4 tests/models/test_kernels.py tests/test_gpu.py &
  {
    part shard python -m tiger_gan shard "$images" "$out/shards"
    part small python -m tiger_gan train --config small --data "$out/shards" --run "$out/small"
  } &
  step=(python -m tiger_gan bench --only training --train.batch_size 16)
  part ddp "${step[@]}"
  part fsdp "${step[@]}" --parallel.backend fsdp &
  for stage in 1 2; do part "zero$stage" "${step[@]}" --parallel.backend deepspeed --parallel.zero_stage $stage & done
  wait
else
  part table python -m tiger_gan bench --table
  part scoring python -m benchmarks.scoring speed
fi
[ ! -s "$failures" ] || { echo "Failed: $(xargs <"$failures")" && exit 1; }
