"""Fine-tuning: a run that starts from another model's weights, at its size or a larger one."""

import re
from typing import TYPE_CHECKING

from ..config.changes import at
from ..config.recipes import with_flags, with_values
from ..config.schema import Config
from ..config.vq import applies
from ..errors import TigerError
from ..runs.checkpoint import Checkpoint
from ..runs.run import find_checkpoint

if TYPE_CHECKING:
    from ..distributed.backends.learner import Tensors

# For a few thousand images on one device. A model whose own setting is lower keeps that.
AT_MOST = {
    "train.steps": 2000,
    "train.batch_size": 64,
    "train.crop": 0.85,
    "train.calibration": 1024,
    "train.log_every": 20,
    "checkpoint.every": 500,
}
# What gives the weights their meaning.
INHERITED = r"(model|vqvae)\..*|vq\.(?!(tokenizer|subfolder|caption_dropout|aux_weight|weight_decay)$).*"
NOT_INHERITED = [
    f"train.{key}" for key in ("warmup_steps", "decay", "decay_start", "decay_steps", "decay_to", "reseed")
]


def tuning_config(model: str, flags: list[str]) -> Config:
    """The model's own config, without what belonged to its data, its cluster and its own steps."""
    config, new = find_checkpoint(model).config.public(), Config()  # the model may be someone else's
    config = config.model_copy(update={"eval": config.eval.without_plugins(), "losses": {}, "changes": ()})
    # A coupled model's rates need their warm-up, and it would learn the blur of the crop's resampling.
    kept = ("train.warmup_steps", "train.crop") if config.train.coupling else ()
    config = with_values(config, {key: new.flat()[key] for key in NOT_INHERITED if key not in kept})
    if config.vq:  # the model has its tokenizer with it, and must not name a path
        config = with_values(config, {"vq.tokenizer": None, "vq.subfolder": None})
    keys = [key for key in AT_MOST if config.family == "gan" or applies(key, config.family)]
    limits = [f"--{key}={min(config.flat()[key], AT_MOST[key])}" for key in keys if key not in kept]
    tuning = with_flags(config, [*limits, f"--train.start_from={model}", *flags])
    return with_values(tuning, _grown(config, tuning.model.size))


def _grown(start: Config, size: int) -> dict[str, int]:
    """The settings with which a GAN's generator of `size` px takes over the weights of a smaller one."""
    model, grows = start.model, size > start.model.size and start.family == "gan"
    return {"model.size": size, "model.grown_from": model.grown_from or model.size} if grows else {}


def check_start(config: Config) -> Checkpoint:
    assert config.train.start_from
    start = find_checkpoint(config.train.start_from)
    if start.config.family != config.family:
        raise TigerError(f"{start.path} is of another model family than this config. Start from one of the same.")
    grown = _grown(start.config, config.model.size)
    if grown and config.model.grown_from != (size := grown["model.grown_from"]):
        raise TigerError(f"{start.path} is a smaller model. To grow it, add --model.grown_from {size}.")
    theirs, ours = with_values(start.config, grown).flat(), config.flat()
    if keys := [key for key in ours if re.fullmatch(INHERITED, key) and ours[key] != theirs[key]]:
        raise TigerError(f"{keys[0]} is {theirs[keys[0]]} in {start.path} and {ours[keys[0]]} here. Make them equal.")
    return start


def first_state(start: Checkpoint, config: Config, sentence_dim: int) -> "dict[str, Tensors]":
    """The averaged generator and a new optimizer; and the heads, where it has them for the same towers."""
    ema = start.tensors("ema")
    if config.vq and config.vq.tokenizer:
        from ..networks.vq import load_tokenizer, tokenizer_identity

        if tokenizer_identity(load_tokenizer(config.vq)) != start.record["towers"]["tokenizer"]:
            raise TigerError(f"{start.path} was trained with another tokenizer, and has it. Set vq.tokenizer to null.")
    if config.model.size > start.config.model.size:
        ema = _fresh_generator(config, sentence_dim) | ema
    state = {"generator": ema, "ema": ema}
    sides = [
        (one.used_towers, one.pixels and (one.pixels, one.model.size), one.heads) for one in (start.config, config)
    ]
    # Token heads hold their data's statistics, under which other data's coupled noise would not be standard.
    if "heads" in start.record["sha256"] and sides[0] == sides[1] and not config.heads.per_token:
        state["heads"] = start.tensors("heads")
    return state


def _fresh_generator(config: Config, sentence_dim: int) -> "Tensors":
    import torch

    from ..networks.build import build_generator

    with torch.random.fork_rng(devices=[]):  # the same on every rank
        torch.default_generator.manual_seed(at(config, 0).seed)
        return dict(build_generator(config, sentence_dim).state_dict())
