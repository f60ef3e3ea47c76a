"""Loads a job's pretrained networks as the job will, to find missing weights early."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from ..config.metrics import METRICS
from ..config.schema import Config
from ..runs.run import Run


def tower_names(config: Config) -> set[str]:
    """The names include the CLIP that only encodes the captions."""
    return {tower.name for tower in config.used_towers.values()} | (set() if config.text else {config.text_name})


def scoring_roles(config: Config) -> list[str]:
    return list(dict.fromkeys(str(METRICS[name].network) for name in config.eval.metrics if name in METRICS))


def weight_sources(config: Config, scoring: bool) -> frozenset[str]:
    """What names the weights that come from files. Random ones cannot be missing."""
    names = tower_names(config) | ({repr(config.text)} if config.text else set())
    if config.vq and config.vq.tokenizer not in (None, "random"):
        names.add(f"{config.vq.tokenizer} {config.vq.subfolder}")
    for role in scoring_roles(config) if scoring else ():
        inception = f"inception {config.eval.protocol} {config.eval.inception}"
        names.add(inception if role == "inception" else getattr(config.eval, role).name)
    return frozenset(name for name in names if not name.endswith(".random"))


def load_towers(config: Config, run: Run) -> str:
    """Loads the towers and the text encoder, holds them to the run's checkpoint, and returns names and digests."""
    from ..networks.vq import load_tokenizer, tokenizer_identity
    from ..train.loop import frozen_and_state, starting_point

    frozen, state = frozen_and_state(config, *starting_point(config, run))
    if config.vq and config.vq.tokenizer and not state:
        frozen.identities["tokenizer"] = tokenizer_identity(load_tokenizer(config.vq))
    return ", ".join(f"{role} {known['name']} ({known['sha256'][:8]})" for role, known in frozen.identities.items())


def load_scoring_network(config: Config, role: str) -> str:
    import torch

    from ..evaluate.extractors import load_extractor

    known = load_extractor(role, config.eval, torch.device("cpu")).identity
    return f"{known['name']} ({known['sha256'][:8]})"


@contextmanager
def cache_only() -> Iterator[None]:
    """Downloads fail in this block. The hub's client has read its variable already, when it was imported."""
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
