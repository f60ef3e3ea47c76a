"""What the fork server does once, so that the processes forked from it need not."""

import gc
import tempfile
from importlib import import_module

import numpy as np
import s3fs  # noqa: F401
import torch

import tests.shortcuts  # noqa: F401
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.grid import PER_PROMPT, captioned_grid, png
from tiger_gan.pipeline.data.tokens import tokenize
from tiger_gan.pipeline.distributed.backends import fsdp, zero  # noqa: F401
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.jobs import training  # noqa: F401
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.tracking import mirror
from tiger_gan.pipeline.train import loop  # noqa: F401
from tiger_gan.pipeline.train.gan import Gan
from tiger_gan.pipeline.train.step_check import made_up_batch

torch.set_num_threads(1)
import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # as its first engine would, and with it torch's compiler
tokenize(["a red bird"])
png(captioned_grid(["a red bird"], [np.zeros((64, 64, 3), np.uint8)] * PER_PROMPT))
with tempfile.TemporaryDirectory(prefix="tiger-test-") as folder:
    mirror.MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
frozen = load_frozen(config := load_config("tiny", ["--train.batch_size=8"]))
with torch.no_grad():  # after a backward pass, autograd refuses to run in a forked process
    Gan(config, frozen, Ranks(torch.device("cpu"))).encode(made_up_batch(config, 8, frozen.text))
gc.collect()
gc.freeze()
