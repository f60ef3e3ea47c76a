"""Scores checkpoints, or another model's pictures, against a source of real ones."""

import hashlib
import io
import zipfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import storage
from ..config import METRICS, Config
from ..data.sources.rows import Source
from ..errors import TigerError
from ..progress import Progress
from ..prompts import read_prompts
from ..train.checkpoint import Checkpoint
from .captions import Captions
from .formulas import ON_CAPTIONS, ON_REFERENCE, Evidence, Features, joined
from .metrics import NEIGHBOURS
from .pool import Pool
from .worker import Embedded

CHUNK = 256  # pictures of one job: whole batches, so that the batches are the same for any number of workers
DIVERSITY_PROMPTS = 1000
RESIZES = {
    "clean": "reference: centre crop, Lanczos; then all: clean-fid's bicubic",
    "galip": "reference: centre crop, Lanczos; then Inception: bilinear; others: clean-fid's bicubic",
}


class Scorer:
    """Reads the reference once, when it is made. Whatever cannot be had is an error then."""

    def __init__(self, config: Config, source: Source, pool: Pool, cache: str) -> None:
        self.config, self.settings, self.source, self.pool = config, config.eval, source, pool
        self.prompts = read_prompts(self.settings.prompts) if self.settings.prompts else None
        self.moments, self.moments_sha256 = _moments(self.settings.statistics)
        self.identities, *others = pool.everyone("identities")
        if any(other != self.identities for other in others):
            raise TigerError("The scoring workers' networks differ. Give all the nodes the same weights.")
        names = [
            name for name in self.settings.metrics if name in ON_REFERENCE and not (name == "fid" and self.moments)
        ]
        roles = sorted({METRICS[name] for name in names})
        self.reference = self._read(
            "Reference", source, roles, self.settings.cache or cache, captioned=not self.prompts
        )
        self._check_count(len(self.reference.sources), "real pictures" if self.prompts else "captioned pictures")

    @cached_property
    def captions(self) -> Captions:
        captions = Captions.choose(
            [(p,) for p in self.prompts] if self.prompts else self.reference.captions, self.settings
        )
        self._check_count(len(captions.texts), "samples")
        return captions

    @cached_property
    def protocol(self) -> dict[str, Any]:
        """All that a score depends on besides the checkpoint. Scores are comparable only if this is equal."""
        if "r_precision" in self.settings.metrics:
            self._rivals  # noqa: B018
        return {
            **self._protocol(self.captions),
            "truncation": self.settings.truncation,
            "weights": self.settings.weights,
        }

    def score(self, checkpoint: Checkpoint, quiet: bool = False) -> dict[str, Any]:
        protocol, texts = self.protocol, self.captions.texts
        twice = texts[: min(DIVERSITY_PROMPTS, max(2, len(texts) // 4))] if "diversity" in self.settings.metrics else []
        with Progress(f"Scoring step {checkpoint.step}", "picture", len(texts) + len(twice), quiet=quiet) as progress:
            jobs = [(checkpoint, chunk, first, False) for first, chunk in _chunks(texts)]
            jobs += [(checkpoint, chunk, first, True) for first, chunk in _chunks(twice)]
            parts, done = [], 0
            for part, job in zip(self.pool.each("drawn", jobs), jobs, strict=True):
                parts.append(part)
                progress.show(done := done + len(job[1]))
        drawn = joined(parts)
        del parts
        pairs = (drawn["dino"][: len(twice)], drawn["dino"][len(texts) :]) if twice else None
        drawn = {role: rows[: len(texts)] for role, rows in drawn.items()}
        rivals = self._rivals if "r_precision" in self.settings.metrics else None
        scores = self._measure(drawn, self._sentences, rivals, pairs)
        return {"scores": scores, "protocol": {**protocol, "checkpoint": checkpoint.path, "step": checkpoint.step}}

    def cost(self, checkpoint: Checkpoint) -> dict[str, float]:
        """The other columns of the paper's Table 2."""
        (seconds,) = self.pool.each("seconds_per_picture", [(checkpoint, self.captions.texts[0])])
        known = {"parameters": checkpoint.record.get("parameters"), "data": checkpoint.record["data"]["samples"]}
        return {**{key: value for key, value in known.items() if value}, "seconds_per_picture": seconds}

    def score_pictures(self, source: Source, name: str) -> dict[str, Any]:
        """Another model's, which are read as the reference is."""
        found = self._read("Pictures", source, list(self.identities), None, captioned=False)
        texts = self._by_number(found.sources, self.prompts) if self.prompts else [texts[0] for texts in found.captions]
        if (count := self.settings.samples or len(texts)) > len(texts):
            raise TigerError(f"{name} has {len(texts):,} readable pictures, not {count:,}. Lower --samples.")
        self._check_count(count, "pictures to score")
        captions, metrics = Captions(texts[:count], np.arange(count)), self.settings.metrics
        drawn = {role: rows[:count] for role, rows in found.features.items()}
        if not all(captions.texts) and (needy := [metric for metric in metrics if metric in ON_CAPTIONS]):
            raise TigerError(
                f"{needy[0]} needs each picture's prompt. Caption them all, or give --prompts or --metrics."
            )
        pairs = None
        if "diversity" in metrics:
            if not len((repeats := captions.repeats())[0]):
                raise TigerError(f"diversity needs several pictures of one prompt, and {name} has none. Leave it out.")
            pairs = drawn["dino"][repeats[0]], drawn["dino"][repeats[1]]
        rivals = captions.rivals(self.settings.seed) if "r_precision" in metrics else None
        scores = self._measure(drawn, self._encode(captions.texts), rivals, pairs)
        pictures = {"path": name, "sha256": found.sha256, "rejected": found.rejected}
        return {"scores": scores, "protocol": {**self._protocol(captions), "pictures": pictures}}

    def _measure(
        self, drawn: Features, sentences: Features, rivals: np.ndarray | None, pairs: tuple[Tensor, Tensor] | None
    ) -> dict[str, float]:
        evidence = Evidence(self.reference.features, drawn, sentences, self.moments, rivals, pairs)
        (scores,) = self.pool.each("measure", [(evidence,)])
        return scores

    def _protocol(self, captions: Captions) -> dict[str, Any]:
        return {
            "name": self.settings.protocol,
            "samples": len(captions.texts),
            "captions_sha256": hashlib.sha256(repr(captions.texts).encode()).hexdigest(),
            "reference": {
                "layout": self.source.layout,
                "split": self.source.split,
                "pictures": len(self.reference.sources),
                "rejected": self.reference.rejected,
                "sha256": self.reference.sha256,
                "statistics_sha256": self.moments_sha256,
            },
            "picture_size": self.config.model.size,
            "resize": RESIZES[self.settings.protocol],
            "networks": {metric: self.identities[METRICS[metric]] for metric in self.settings.metrics},
            "seed": self.settings.seed,
        }

    @cached_property
    def _sentences(self) -> Features:
        return self._encode(self.captions.texts)

    @cached_property
    def _rivals(self) -> np.ndarray:
        return self.captions.rivals(self.settings.seed)

    def _encode(self, texts: list[str]) -> Features:
        return joined(self.pool.each("sentences", [(chunk,) for _, chunk in _chunks(texts)]))

    def _read(self, title: str, source: Source, roles: list[str], cache: str | None, captioned: bool) -> Embedded:
        jobs, parts = [(part, roles, cache, captioned) for part in source.parts], list[Embedded]()
        with Progress(title, "part", len(jobs)) as progress:
            for part in self.pool.each("pictures", jobs):
                parts.append(part)
                progress.show(len(parts))
        return Embedded(
            hashlib.sha256("".join(part.sha256 for part in parts).encode()).hexdigest(),
            sum(part.rejected for part in parts),
            [name for part in parts for name in part.sources],
            [texts for part in parts for texts in part.captions],
            joined(part.features for part in parts),
        )

    def _check_count(self, count: int, what: str) -> None:
        least = NEIGHBOURS + 1 if {"precision", "recall"} & set(self.settings.metrics) else 2
        if count < least:
            raise TigerError(f"These scores need {least} or more {what}, and there are {count}. Give more.")

    def _by_number(self, names: list[str], prompts: list[str]) -> list[str]:
        """Any other pairing would be a guess."""
        stems = [PurePosixPath(name).stem for name in names]
        numbers = [int(stem) for stem in stems if stem.isdecimal()]
        first = min(1, *numbers) if numbers else 0
        if len(numbers) < len(names) or sorted(numbers) != list(range(first, first + len(prompts))):
            raise TigerError(
                f"{self.settings.prompts} has {len(prompts):,} prompts, so the {len(names):,} readable pictures should "
                "be as many, and be named by their prompts' numbers: 0.png, 1.png and so on."
            )
        return [prompts[number - first] for number in numbers]


def _chunks(texts: Sequence[str]) -> Iterable[tuple[int, Sequence[str]]]:
    return ((first, texts[first : first + CHUNK]) for first in range(0, len(texts), CHUNK))


def _moments(path: str | None) -> tuple[tuple[Tensor, Tensor] | None, str | None]:
    if not path:
        return None, None
    data = storage.read(path)
    try:
        arrays = np.load(io.BytesIO(data))
        mean, covariance = (torch.from_numpy(arrays[key]) for key in ("mu", "sigma"))
        if covariance.shape != (2048, 2048) or mean.shape != (2048,):
            raise ValueError("they have other shapes")
    except (ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise TigerError(
            f"{path} should be an .npz with Inception's `mu` and `sigma` ({error}). Name another."
        ) from None
    return (mean, covariance), hashlib.sha256(data).hexdigest()
