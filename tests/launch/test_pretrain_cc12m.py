import os
import re

import pytest

from tests.making import BIN, PLUGIN, ROOT, SHORT, coco_folder, contents, logged, run_process, sample_tar, tiger
from tests.servers import ray_head
from tests.tracked import history, only_run
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.tracking.store import Store

PROBES = [f"--losses.{name}.function=tests.troubled:{name}" for name in ("niceness", "spinning")]


@pytest.mark.long
def test_a_submitted_job_on_s3_shards_trains_with_plugins_on_two_workers_scores_and_fills_mlflow(bucket, tmp_path):
    files = {f"cc12m/cc12m-train-000{i}.tar": sample_tar(range(i * 20, i * 20 + 20)) for i in range(2)}
    coco_folder(tmp_path / "coco", "val2014", range(100, 110))
    for name, data in (files | contents(tmp_path)).items():
        storage.write(f"{bucket}/{name}", data)
    run = f"{bucket}/run"
    flags = [*SHORT, PLUGIN, *PROBES, "--source", f"{bucket}/cc12m", "--eval_source", f"{bucket}/coco", "--run", run]
    flags += ["--parallel.workers", 2, "--parallel.backend", "deepspeed"]
    own = [
        "--runtime-env-json",
        '{"env_vars": {"OMP_WAIT_POLICY": "ACTIVE", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "1"}}',
    ]
    with ray_head(tmp_path, cpus=2, jobs=True) as (environment, _):
        submit = [BIN / "ray", "job", "submit", *own, "--working-dir", ".", "--", "launch/pretrain_cc12m.py"]
        output = run_process(*submit, *flags, env=environment, cwd=ROOT).stdout
    assert "Starting 2 CPU worker(s)" in output
    assert re.search(r"step 6 +fd_dinov2 .* parameters \d+ +data 40 +seconds_per_picture 0\.\d", output)
    client, tracked = only_run(Store.cached(run).uri)
    assert tracked.info.status == "FINISHED"
    # The workers have the node's priority, and the job's own variable.
    assert [tracked.data.metrics[f"loss/{name}"] for name in ("niceness", "spinning")] == [os.nice(0), 1]
    for key in ("eval/fd_dinov2", "eval/clip_score"):
        assert [step for step, _ in history(client, tracked, key)] == [0, 3, 6]
    tiger("train", *SHORT, PLUGIN, "--data", f"{run}/shards", "--run", tmp_path / "alone")
    for key in ("loss/d", "loss/adversarial", "loss/smooth", "grad_norm/d", "grad_norm/g"):
        alone = [record[key] for record in logged(tmp_path / "alone")]
        assert [value for _, value in history(client, tracked, key)] == pytest.approx(alone, rel=2e-3)
