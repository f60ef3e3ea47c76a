"""The GPU path's host side, on a mock H100."""

import json
import sys

import pytest
import torch

from tests.making import ROOT, run_process
from tests.mock_gpu.probe import BACKENDS, TIMEOUT


@pytest.mark.long
@pytest.mark.skipif(not torch.version.cuda, reason="the mock needs a CUDA build of torch")
def test_every_backend_steps_on_a_mock_gpu_with_few_launches_and_no_waiting():
    flags = ("--train.compile=false", "--model.width=1", "--model.deep_fusions=1", "--heads.width=7")
    flags += ("--train.warmup_steps=9", "--train.max_grad_norm_g=1", "--train.beta1=0.5")
    report = json.loads(
        run_process(sys.executable, "-m", "tests.mock_gpu.probe", *flags, cwd=ROOT).stdout.splitlines()[-1]
    )
    assert report["ddp"]["launches"] < 50 < 1000 < report["fsdp"]["launches"]
    assert (report["ddp"]["collectives"], report["captured_collectives"]) == (2, 0)
    assert {name: report[name]["syncs"] for name in BACKENDS} == {**dict.fromkeys(BACKENDS, 0), "zero3": 3}
    assert max(report[name]["collectives"] for name in BACKENDS) < 10
    assert not any(report[name]["reads_the_encoders_own_output"] for name in BACKENDS)  # the next batch overwrites it
    assert [name for backend in BACKENDS for name in report[backend]["unaligned"]] == []
    assert len(report["timeouts"]) > 1 and min(report["timeouts"]) >= TIMEOUT
    assert report["cudnn_attention_lengths"] == [17]  # the vision towers' one length, and no caption's
    assert report["launches_for_an_image"] < 10
    assert report["handles_made_in_capture"] == 0
