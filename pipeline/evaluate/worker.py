"""Does the parts of an evaluation that need a device. It keeps nothing that a replacement could not load again."""

import hashlib
import math
import timeit
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from .. import plugins
from ..config.schema import Config
from ..data.sources.rows import Part
from ..distributed.graphs import WARM_CALLS
from ..distributed.ranks import best_device
from ..errors import TigerError
from ..inference.sampler import Tiger, load_text
from ..rng import Purpose, make_rng
from ..runs.checkpoint import Checkpoint
from ..train.family import family_of
from .extractors import FeatureExtractor, Features, joined, load_extractor
from .formulas import MetricInputs
from .precision import true_fp32
from .reading import Reader
from .selection import Selection

BATCH = {"cpu": 16, "cuda": 64}
Identities = dict[str, dict[str, Any]]  # by the extractor's key


@dataclass
class Embedded:
    """What is kept of a source's images."""

    sha256: str = ""
    rejected: int = 0
    sources: list[str] = field(default_factory=list)
    captions: list[tuple[str, ...]] = field(default_factory=list)
    features: Features = field(default_factory=dict)
    hashes: list[int] = field(default_factory=list)  # of the images' files


def check_same(found: Identities, expected: Identities) -> None:
    if found != expected:
        raise TigerError("The scoring workers' networks differ. Give all the nodes the same weights.")


class Worker:
    """One that replaces a lost worker is told the `expected` identities, which its own networks must have."""

    def __init__(
        self,
        config: Config,
        metrics: Selection,
        number: int = 0,
        expected: Identities | None = None,
        modules: Iterable[str] = (),
    ) -> None:
        plugins.allow(modules)
        self.config, self.settings, self.metrics, self.expected = config, config.eval, metrics, expected
        self.device = best_device()
        if self.device.type == "cuda":  # workers that share a node take different GPUs
            self.device = torch.device("cuda", number % torch.cuda.device_count())
        self._batch = BATCH[self.device.type]
        self._text: Any = None
        self._model: tuple[Any, Tiger] | None = None

    @cached_property
    def extractors(self) -> dict[str, FeatureExtractor]:
        networks = {self.metrics.extractor(name): metric.network for name, metric in self.metrics.items()}
        extractors = {
            key: FeatureExtractor({"name": key}, net)
            if callable(net)
            else load_extractor(key, self.settings, self.device)
            for key, net in networks.items()
        }
        if self.expected:
            check_same({key: extractor.identity for key, extractor in extractors.items()}, self.expected)
        return extractors

    def identities(self) -> Identities:
        return {key: extractor.identity for key, extractor in self.extractors.items()}

    def generated(self, checkpoint: Checkpoint, prompts: Sequence[str], first: int, again: bool) -> Features:
        """Each image is generated once, for all the extractors. Those made `again` have other noise, to form pairs."""
        tiger, purpose = self._tiger(checkpoint), Purpose.SCORE_AGAIN if again else Purpose.SCORE_NOISE

        def batches() -> Iterator[Tensor]:
            for numbers in batched(range(len(prompts)), self._batch):
                rngs = [make_rng(self.settings.seed, purpose, first + number) for number in numbers]
                yield tiger.generate_batch([prompts[number] for number in numbers], rngs, self.settings.truncation)

        return self._embed(batches(), self.metrics.extractors("pairs" if again else None))

    def seconds_per_image(self, checkpoint: Checkpoint, prompt: str) -> float:
        tiger = self._tiger(checkpoint)
        return min(timeit.repeat(lambda: tiger.generate(prompt), number=1, repeat=WARM_CALLS + 3))

    def _tiger(self, checkpoint: Checkpoint) -> Tiger:
        if not self._model or self._model[0] != checkpoint.record["sha256"]:
            self._text = self._text or load_text(checkpoint)
            weights = checkpoint.tensors(self.settings.part)
            config = checkpoint.config.model_copy(update={"eval": self.settings})
            self._model = (
                checkpoint.record["sha256"],
                family_of(config).sampler(config, weights, self._text, self.device),
            )
        return self._model[1]

    @torch.no_grad()
    def text(self, captions: Sequence[str]) -> Features:
        """In fp32 whatever the precision: captions are encoded once for all checkpoints."""
        features = {}
        for key in self.metrics.extractors("text"):
            encoder, texts = self.extractors[key].text, [self.extractors[key].prefix + text for text in captions]
            tokens = [encoder.tokenize(batch).to(self.device) for batch in batched(texts, self._batch)]
            with true_fp32():
                features[key] = self.extractors[key].checked(torch.cat(list(map(encoder, tokens))).cpu())
        return features

    def images(self, part: Part, keys: Sequence[str], cache: str | None, captioned: bool) -> Embedded:
        """A part of a source. A user's own network is not cached, since no digest covers all that it may read."""
        identities = {key: None if key in self.metrics else self.extractors[key].identity for key in keys}
        reader, content = Reader(self.config.model.size, identities, cache), hashlib.sha256()
        rows = (row if captioned else replace(row, captions=row.captions or ("",)) for row in part.rows())
        found, features = Embedded(), []
        for block in reader.blocks(rows):
            content.update(block.digests)
            found.rejected += block.rejected
            found.sources += [row.source for row in block.rows]
            found.captions += [row.captions for row in block.rows]
            found.hashes += block.hashes
            fresh = {}
            if block.images is not None:
                missing = [key for key in keys if key not in block.features]
                fresh = self._embed(block.images.to(self.device).split(self._batch), missing)
            for key, tensor in fresh.items():
                reader.store(block.digests, key, tensor)
            features.append(block.features | fresh)
        return replace(found, sha256=content.hexdigest(), features=joined(features))

    @torch.no_grad()
    def measure(self, inputs: dict[str, MetricInputs]) -> dict[str, float]:
        scores = {}
        for name, metric in self.metrics.items():
            assert metric.formula
            logits = self.extractors[self.metrics.extractor(name)].logits
            with true_fp32():
                scores[name] = float(metric.formula(replace(inputs[name].to(self.device), logits=logits)))
            if not math.isfinite(scores[name]):
                raise TigerError(f"{name} is {scores[name]}. Correct its formula, or leave it out of --eval.metrics.")
        return scores

    def _embed(self, batches: Iterable[Tensor], keys: Sequence[str]) -> Features:
        """From batches of (batch, size, size, 3) bytes. It waits for the device only at the end."""
        features = joined({key: self.extractors[key](images.permute(0, 3, 1, 2)) for key in keys} for images in batches)
        return {key: self.extractors[key].checked(rows.cpu()) for key, rows in features.items()}
