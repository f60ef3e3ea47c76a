"""Scores checkpoints, or another model's images, against a source of real ones."""

import hashlib
import io
import logging
import zipfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import storage
from ..config.schema import Config
from ..data import overlap
from ..data.prompts import read_prompts
from ..data.sources.rows import Part, Source
from ..data.tokens import CONTEXT, is_cut
from ..errors import TigerError
from ..progress import Progress
from ..runs.checkpoint import Checkpoint
from .captions import Captions
from .extractors import Features, joined
from .formulas import MetricInputs
from .metrics import NEIGHBOURS
from .pool import Pool
from .selection import declaration
from .worker import Embedded

log = logging.getLogger(__name__)
CHUNK = 256  # images of one job: whole batches, so that the batches are the same for any number of workers
PAIRED_PROMPTS = 1000
RESIZES = {
    "clean": "reference: centre crop in whole pixels, Lanczos; then Inception: clean-fid's bicubic",
    "galip": "reference: centre crop in whole pixels, Lanczos; then Inception: bilinear",
}
Pairs = dict[str, tuple[Tensor, Tensor]]  # by the extractor's key


class Scorer:
    """Loads the feature extractors when it is made, and reads the reference once, when that is first needed."""

    def __init__(self, config: Config, source: Source, pool: Pool, cache: str) -> None:
        self.config, self.settings, self.source, self.pool = config, config.eval, source, pool
        self.metrics, self.cache = pool.metrics, self.settings.cache or cache
        self._overlaps: dict[str, int | None] = {}  # by the training data's fingerprint
        self.quiet = False  # whether progress is hidden, as it is beside training
        self.prompts = read_prompts(self.settings.prompts) if self.settings.prompts else None
        self.moments, self.moments_sha256 = _moments(self.settings.statistics)
        self.identities = pool.identities()
        self.networks = {
            name: self.identities[self.metrics.extractor(name)] | declaration(name, metric)
            for name, metric in self.metrics.items()
        }

    def check(self) -> None:
        """Raises what scoring would raise later, from the reference's first part and the captions of the others."""
        parts = list(self.source.parts)
        listed = [row.captions for part in parts[1:] for row in part.rows() if row.captions or self.prompts]
        groups = self._read_reference(parts[:1]).captions + listed
        self._check_reference(len(groups))
        captions = self._choose(groups)
        fewest = slice(self.settings.interim_samples)
        self._distractors_for(Captions(captions.texts[fewest], captions.owners[fewest]))

    def lighter(self) -> "Scorer":
        """The scorer of `eval.interim_samples` samples, which is this one if it takes no more."""
        if not (samples := self.settings.interim_samples) or samples >= len(self.captions.texts):
            return self
        config = self.config.model_copy(update={"eval": self.settings.model_copy(update={"samples": samples})})
        light = Scorer(config, self.source, self.pool, self.cache)
        light.reference, light.quiet, light._overlaps = self.reference, self.quiet, self._overlaps
        return light

    @cached_property
    def reference(self) -> Embedded:
        reference = self._read_reference(self.source.parts)
        self._check_reference(len(reference.sources))
        return reference

    @cached_property
    def captions(self) -> Captions:
        captions = self._choose(self.reference.captions)
        if not self.config.text and (count := sum(map(is_cut, set(captions.texts)))):
            log.warning("CLIP reads only the first %s tokens, so %s of the prompts are cut.", CONTEXT - 2, f"{count:,}")
        return captions

    @cached_property
    def protocol(self) -> dict[str, Any]:
        """All that a score depends on besides the checkpoint. Scores are comparable only if this is equal."""
        self._distractors  # noqa: B018
        return {
            **self._protocol(self.captions),
            "truncation": self.settings.truncation,
            **({"sampling_steps": self.settings.sampling_steps} if self.settings.sampling_steps else {}),
            "weights": self.settings.weights,
        }

    def score(self, checkpoint: Checkpoint) -> dict[str, Any]:
        protocol, texts = self.protocol, self.captions.texts
        twice = texts[: min(PAIRED_PROMPTS, max(2, len(texts) // 4))] if self.metrics.needing("pairs") else []
        jobs = [(checkpoint, chunk, first, False) for first, chunk in _chunks(texts)]
        jobs += [(checkpoint, chunk, first, True) for first, chunk in _chunks(twice)]
        with Progress(
            f"Scoring step {checkpoint.step}", "image", len(texts) + len(twice), quiet=self.quiet
        ) as progress:
            parts, done = [], 0
            for part, job in zip(self.pool.each("generated", jobs), jobs, strict=True):
                parts.append(part)
                progress.show(done := done + len(job[1]))
        features = joined(parts)
        del parts
        pairs = {key: (rows[: len(twice)], rows[len(texts) :]) for key, rows in features.items()}
        generated = {key: rows[: len(texts)] for key, rows in features.items()}
        scores = self._measure(generated, self._text, self._distractors, pairs)
        protocol = {**protocol, "checkpoint": checkpoint.path, "step": checkpoint.step}
        result: dict[str, Any] = {"scores": scores, "protocol": protocol}
        result["weights_sha256"] = checkpoint.record["sha256"][self.settings.part]
        return result | ({"overlap": count} if (count := self._overlap(checkpoint)) else {})

    def _overlap(self, checkpoint: Checkpoint) -> int | None:
        """How many of the reference's images the checkpoint's run was trained on. None if that is not known."""
        run, inside, _ = checkpoint.path.rpartition("/checkpoints/")
        if not inside:
            return None
        if (data := checkpoint.record["data"]["fingerprint"]) not in self._overlaps:
            self._overlaps[data] = overlap.count(self.reference.hashes, run, data)
            if count := self._overlaps[data]:
                log.warning(
                    "%s of the %s reference images are in the training data, so the scores reward copying them.",
                    f"{count:,}",
                    f"{len(self.reference.hashes):,}",
                )
        return self._overlaps[data]

    def cost(self, checkpoint: Checkpoint) -> dict[str, float]:
        """The other columns of the paper's Table 2."""
        (seconds,) = self.pool.each("seconds_per_image", [(checkpoint, self.captions.texts[0])])
        known = {"parameters": checkpoint.record.get("parameters"), "data": checkpoint.record["data"]["samples"]}
        return {**{key: value for key, value in known.items() if value}, "seconds_per_picture": seconds}

    def score_images(self, source: Source, name: str) -> dict[str, Any]:
        """Scores another model's images, which are read as the reference is."""
        found = self._read("Images", source.parts, list(self.identities), None, captioned=False)
        texts = self._by_number(found.sources, self.prompts) if self.prompts else [texts[0] for texts in found.captions]
        if (count := self.settings.samples or len(texts)) > len(texts):
            raise TigerError(f"{name} has {len(texts):,} readable images, not {count:,}. Lower --samples.")
        self._check_count(count, "images to score")
        captions = Captions(texts[:count], np.arange(count))
        generated = {key: rows[:count] for key, rows in found.features.items()}
        if not all(captions.texts) and (needy := self.metrics.needing("text", "distractors", "pairs")):
            raise TigerError(f"{needy[0]} needs each image's prompt. Caption them all, or give --prompts or --metrics.")
        first, later = captions.repeats()
        if not len(first) and (needy := self.metrics.needing("pairs")):
            raise TigerError(f"{needy[0]} needs several images of one prompt, and {name} has none. Leave it out.")
        pairs = {key: (generated[key][first], generated[key][later]) for key in self.metrics.extractors("pairs")}
        scores = self._measure(generated, self._encode(captions.texts), self._distractors_for(captions), pairs)
        images = {"path": name, "sha256": found.sha256, "rejected": found.rejected}
        return {"scores": scores, "protocol": {**self._protocol(captions), "pictures": images}}

    def _measure(
        self, generated: Features, text: Features, distractors: np.ndarray | None, pairs: Pairs
    ) -> dict[str, float]:
        inputs = {}
        for name, metric in self.metrics.items():
            key = self.metrics.extractor(name)
            known = {"real": self.reference.features.get(key), "text": text.get(key), "pairs": pairs.get(key)}
            needed: dict[str, Any] = {
                need: value if need in metric.needs else None
                for need, value in {**known, "distractors": distractors}.items()
            }
            moments = self.moments if name == "fid" else None
            inputs[name] = MetricInputs(generated[key], **needed, seed=self.settings.seed, moments=moments)
        (scores,) = self.pool.each("measure", [(inputs,)])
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
            "networks": self.networks,
            "seed": self.settings.seed,
        }

    @cached_property
    def _text(self) -> Features:
        return self._encode(self.captions.texts)

    @cached_property
    def _distractors(self) -> np.ndarray | None:
        return self._distractors_for(self.captions)

    def _distractors_for(self, captions: Captions) -> np.ndarray | None:
        return captions.distractors(self.settings.seed) if self.metrics.needing("distractors") else None

    def _choose(self, groups: Sequence[Sequence[str]]) -> Captions:
        captions = Captions.choose([(prompt,) for prompt in self.prompts] if self.prompts else groups, self.settings)
        self._check_count(len(captions.texts), "samples")
        return captions

    def _encode(self, texts: list[str]) -> Features:
        return joined(self.pool.each("text", [(chunk,) for _, chunk in _chunks(texts)]))

    def _read_reference(self, parts: Iterable[Part]) -> Embedded:
        names = [name for name in self.metrics.needing("real") if not (name == "fid" and self.moments)]
        keys = sorted(set(map(self.metrics.extractor, names)))
        return self._read("Reference", parts, keys, self.cache, captioned=not self.prompts)

    def _read(self, title: str, parts: Iterable[Part], keys: list[str], cache: str | None, captioned: bool) -> Embedded:
        jobs, found = [(part, keys, cache, captioned) for part in parts], list[Embedded]()
        with Progress(title, "part", len(jobs), quiet=self.quiet) as progress:
            for part in self.pool.each("images", jobs):
                found.append(part)
                progress.show(len(found))
        return Embedded(
            hashlib.sha256("".join(part.sha256 for part in found).encode()).hexdigest(),
            sum(part.rejected for part in found),
            [name for part in found for name in part.sources],
            [texts for part in found for texts in part.captions],
            joined(part.features for part in found),
            [image for part in found for image in part.hashes],
        )

    def _check_reference(self, count: int) -> None:
        self._check_count(count, "real images" if self.prompts else "captioned images")

    def _check_count(self, count: int, what: str) -> None:
        least = NEIGHBOURS + 1 if {"precision", "recall"} & set(self.metrics) else 2
        if count < least:
            raise TigerError(f"These scores need {least} or more {what}, and there are {count}. Give more.")

    def _by_number(self, names: list[str], prompts: list[str]) -> list[str]:
        """Any other pairing would be a guess."""
        stems = [PurePosixPath(name).stem for name in names]
        numbers = [int(stem) for stem in stems if stem.isdecimal()]
        first = min(1, *numbers) if numbers else 0
        if len(numbers) < len(names) or sorted(numbers) != list(range(first, first + len(prompts))):
            raise TigerError(
                f"{self.settings.prompts} has {len(prompts):,} prompts, so the {len(names):,} readable images should "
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
