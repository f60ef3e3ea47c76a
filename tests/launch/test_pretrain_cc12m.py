import os
import re
import sys

import pytest

from tests.making import BIN, ROOT, SHORT, coco_folder, logged, put, run_process, sample_tar, tiger
from tests.servers import ray_head
from tests.tracked import history, only_run

PRIORITY = """
import os
from tiger_gan.pipeline.distributed import cluster
ray = cluster.connect()
print("worker:", *ray.get(ray.remote(lambda: (os.nice(0), os.environ["OMP_WAIT_POLICY"])).remote()))
"""


@pytest.mark.long
def test_a_submitted_job_shards_trains_on_two_workers_scores_and_fills_mlflow(tmp_path):
    tars = put(
        tmp_path / "cc12m", {f"cc12m-train-000{i}.tar": sample_tar(range(i * 20, i * 20 + 20)) for i in range(2)}
    )
    coco, run = coco_folder(tmp_path / "coco", "val2014", range(100, 110)), tmp_path / "run"
    flags = [*SHORT, "--source", tars, "--eval_source", coco, "--run", run, "--parallel.workers", 2]
    flags += ["--parallel.backend", "deepspeed"]
    with ray_head(tmp_path, cpus=2) as (environment, _):
        submit = [BIN / "ray", "job", "submit", "--working-dir", ".", "--", "launch/pretrain_cc12m.py"]
        output = run_process(*submit, *flags, env=environment, cwd=ROOT).stdout
        own = ["--runtime-env-json", '{"env_vars": {"OMP_WAIT_POLICY": "ACTIVE"}}']
        probe = run_process(*submit[:3], *own, "--", sys.executable, "-c", PRIORITY, env=environment).stdout
    assert f"worker: {os.nice(0)} ACTIVE" in probe  # the node's priority, and the job's own variable
    assert "Starting 2 CPU worker(s)" in output
    assert re.search(r"step 6 +fd_dinov2 .* parameters \d+ +data 40 +seconds_per_picture 0\.\d", output)
    client, tracked = only_run(run)
    assert tracked.info.status == "FINISHED"
    for key in ("eval/fd_dinov2", "eval/clip_score"):
        assert [step for step, _ in history(client, tracked, key)] == [0, 3, 6]
    tiger("train", *SHORT, "--data", run / "shards", "--run", tmp_path / "alone")
    for key in ("loss/d", "loss/g", "grad_norm/d", "grad_norm/g"):
        alone = [record[key] for record in logged(tmp_path / "alone")]
        assert [value for _, value in history(client, tracked, key)] == pytest.approx(alone, rel=2e-3)
