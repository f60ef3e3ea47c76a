"""Compares a training step on the fast path with plain torch operations, on randomised weights, before a job starts."""

import copy
import math
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from ..config.schema import Config
from ..data.loader import Batch
from ..distributed.backends.learner import Tensors
from ..distributed.graphs import WARM_CALLS
from ..distributed.ranks import Ranks
from ..networks.build import build_discriminator, build_generator
from ..networks.fastpath import FastPath, check_errors, randomised, relative_error, verified
from ..networks.kernel_check import check_kernels
from ..networks.pretrained import FrozenEncoders
from .gan import Gan
from .trainer import compute_dtype, wanted_path

# A gradient may be off by SLACK plus MARGIN times what the same precision costs plain operations.
SLACK, MARGIN = 0.05, 2.5
FEW = 32  # values. A smaller tensor's error is a matter of luck, so those are compared as one
PENALTY = 10.0  # at which it and the hinge loss both show in the gradient
UNCHECKED = {"steps", "lr_g", "lr_d", "log_every", "start_from", "ema_ramp", "ema_half_life", "reseed", "rescues"}
# With these, Adam's first moment is the last gradient as it was computed.
PLAIN_ADAM: dict[str, Any] = {"beta1": 0.0, "beta2": 0.9, "max_grad_norm_g": None, "max_grad_norm_d": None}
PLAIN_ADAM |= {"warmup_steps": 0, "decay": "cosine", "decay_start": 0, "decay_steps": 0, "decay_to": 0.0}


def checked_path(config: Config, frozen: FrozenEncoders, ranks: Ranks) -> tuple[FastPath, str | None]:
    """The path to train on, and a message if it is not the one wanted. All ranks call it together."""
    check = StepCheck(config, frozen, ranks)
    parts: Any = dict.fromkeys(("model", "towers", "pixels", "heads", "losses"), True)
    subject = config.model_dump(mode="json", include=parts | {"parallel": {"backend", "zero_stage", "hybrid"}})
    subject |= {
        "train": config.train.model_dump(mode="json", exclude=UNCHECKED | set(PLAIN_ADAM)),
        "text": config.text_name,
    }
    # First alone, where a rank that cannot compile leaves no other waiting in a collective.
    checks = [check.alone, check.together] if ranks.joined else [check.alone]
    return verified(wanted_path(config, ranks.device), checks, [subject, ranks.size], ranks)


class StepCheck:
    """Every rank takes the same made-up batch, so the mean of their gradients is one rank's."""

    def __init__(self, config: Config, frozen: FrozenEncoders, ranks: Ranks) -> None:
        self.config, self.frozen, self.ranks = config, frozen, ranks
        passes = config.train.grad_accum_steps(ranks.size)
        self.micro_batch = config.train.batch_size // ranks.size // passes
        self.share = self.micro_batch * min(passes, 2)

    def alone(self, path: FastPath) -> None:
        check_kernels(path, compute_dtype(self.config, self.ranks.device), self.ranks.device)
        self._compare(path, Ranks(self.ranks.device))

    def together(self, path: FastPath) -> None:
        self._compare(path, self.ranks)

    def _compare(self, path: FastPath, ranks: Ranks) -> None:
        exact, limits = self._expected
        if found := self._step(path, ranks, self._state, self.frozen, micro_batch=self.micro_batch):
            check_errors({name: (relative_error(found[name], exact[name]), limits[name]) for name in exact})

    @cached_property
    def _expected(self) -> tuple[Tensors, dict[str, float]]:
        exact, rounded = (self._plain(self._state, name) for name in ("fp32", self.config.train.precision))
        return exact, {name: SLACK + MARGIN * relative_error(rounded[name], exact[name]) for name in exact}

    @cached_property
    def _state(self) -> dict[str, Tensors]:
        generator = randomised(build_generator(self.config, self.frozen.text.dim)).state_dict()
        heads = randomised(build_discriminator(self.config, self.frozen)).state_dict()
        state = {"generator": generator, "ema": generator, "heads": heads}
        metrics = self._plain(state, "fp32")
        for name, weight in heads.items():  # a score is linear in these, and the penalty is its slope's sixth power
            if name.endswith((".score.weight", ".projection")):
                weight *= (PENALTY / metrics[f"{name.split('.')[1]}/penalty"]) ** (1 / 6)
        return state

    def _plain(self, state: dict[str, Tensors], precision: str) -> Tensors:
        """A group at a time, since plain operations take several times the memory."""
        alone, frozen = Ranks(self.ranks.device), copy.deepcopy(self.frozen)
        return self._step(
            FastPath(), alone, state, frozen, precision=precision, micro_batch=self.config.train.group_size
        )

    def _step(
        self, path: FastPath, ranks: Ranks, state: dict[str, Tensors], frozen: FrozenEncoders, **train: Any
    ) -> Tensors:
        """The last step's gradients and penalties, on rank 0. The weights hardly move in the steps before it."""
        train |= PLAIN_ADAM | {"batch_size": self.share * ranks.size, "lr_g": 1e-12, "lr_d": 1e-12}
        changes = {"train": self.config.train.model_copy(update=train), "changes": ()}
        config = self.config.model_copy(update=changes if ranks.joined else changes | {"parallel": Config().parallel})
        gan = Gan(config, frozen, ranks, state, path)
        torch.backends.cudnn.benchmark = train["micro_batch"] == self.micro_batch  # other shapes are not met again
        for learner in gan.learners.values():  # dropout and batch statistics differ with the path and the micro-batch
            learner.module.eval()
        with_all_terms = math.lcm(*(loss.every for loss in config.used_losses.values()))
        for seed in reversed(range(1 + WARM_CALLS * path.graphs)):
            metrics = gan.step(made_up_batch(config, self.share, frozen.text, seed), with_all_terms)
        after = gan.state()
        gan.close()
        if not after:
            return {}
        found = {name: value.cpu() for name, value in metrics.items() if name.endswith("/penalty")}
        for network in ("generator", "heads"):
            gradients = {
                k.removesuffix(".exp_avg"): v for k, v in after[f"{network}_adam"].items() if k.endswith(".exp_avg")
            }
            found |= {f"the gradient of {name}": value for name, value in gradients.items() if value.numel() >= FEW}
            small = [value.flatten() for value in gradients.values() if value.numel() < FEW]
            found[f"the gradient of the smallest weights of the {network}"] = torch.cat([*small, torch.zeros(1)])
        return found


def made_up_batch(config: Config, count: int, text: Any, seed: int = 0) -> Batch:
    """Smooth random images, laid out as the loader's are."""
    rng = torch.Generator().manual_seed(seed)
    images = F.interpolate(255 * torch.rand(count, 3, 8, 8, generator=rng), config.model.size, mode="bilinear")
    tokens = text.tokenize([f"a {'small red bird and a ' * ((seed + i) % 5)}train {i}" for i in range(count)])
    noise = torch.randn(count, config.model.noise_dim, generator=rng)
    crops = torch.tensor([config.train.crop, 0.0, 0.0]).repeat(count, 1)
    return Batch(images.to(torch.uint8, memory_format=torch.channels_last), tokens, noise, crops, crops)
