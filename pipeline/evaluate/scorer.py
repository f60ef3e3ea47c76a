"""Scores checkpoints against a source of real, captioned pictures."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from cleanfid.resize import make_resizer
from torch import Tensor

from ...models.towers import TextTower, VisionTower
from ..chance import Purpose, generator
from ..config import METRICS, Config
from ..data.pictures import square
from ..data.sources.rows import Rejected, Row, Source
from ..drawing import Tiger, load_text
from ..errors import TigerError
from ..pretrained import identity, load_network, text_tower, vision_tower
from ..progress import Progress
from ..tokens import tokenize
from ..train.checkpoint import Checkpoint
from ..train.ranks import best_device
from .metrics import clip_score, frechet_distance

T = TypeVar("T")
DEFAULT_SAMPLES = 30_000
SEED = 0
BATCH = 32


class Scorer:
    """Loads its networks when it is made, and reads the reference pictures once, when it first needs them."""

    def __init__(self, config: Config, source: Source, metrics: Sequence[str] = METRICS) -> None:
        self.config, self.source, self.device = config, source, best_device()
        self.towers: dict[str, VisionTower] = {}
        self.networks: dict[str, dict[str, Any]] = {}
        self._pool = ThreadPoolExecutor(8)  # Pillow releases the GIL
        self._text: TextTower | None = None
        for metric in metrics:
            settings = config.eval.dino if metric == "fd_dinov2" else config.eval.clip
            network = load_network(settings.name)
            self.networks[metric] = {**identity(network, settings.name), "size": settings.size}
            if metric == "clip_score":
                self.clip_text = text_tower(network, settings.name).to(self.device)
            self.towers[metric] = vision_tower(network, settings).to(self.device)

    def score(self, checkpoint: Checkpoint) -> dict[str, Any]:
        self._text = self._text or load_text(checkpoint)
        tiger = Tiger.from_weights(checkpoint.config, checkpoint.tensors("ema"), self._text, self.device)
        features: dict[str, list[Tensor]] = {metric: [] for metric in self.towers}
        with Progress(f"Scoring step {checkpoint.step}", "picture", len(self.captions)) as progress:
            for numbers in _batched(range(len(self.captions))):
                chances = [generator(SEED, Purpose.SCORE_NOISE, number) for number in numbers]
                pictures = (
                    tiger.draw([self.captions[number] for number in numbers], chances).permute(0, 2, 3, 1).cpu().numpy()
                )
                for metric, rows in features.items():
                    rows.append(self._embed(metric, pictures))
                progress.show(numbers[-1] + 1)
        scores = {}
        if "fd_dinov2" in features:
            scores["fd_dinov2"] = frechet_distance(torch.cat(self.reference.features), torch.cat(features["fd_dinov2"]))
        if "clip_score" in features:
            scores["clip_score"] = clip_score(torch.cat(features["clip_score"]), self._sentences)
        return {"scores": scores, "protocol": {**self.protocol, "checkpoint": checkpoint.path, "step": checkpoint.step}}

    @cached_property
    def protocol(self) -> dict[str, Any]:
        """All that a score depends on besides the checkpoint. Scores are comparable only if this is equal."""
        return {
            "samples": len(self.captions),
            "captions_sha256": hashlib.sha256(repr(self.captions).encode()).hexdigest(),
            "reference": {
                "layout": self.source.layout,
                "split": self.source.split,
                "pictures": self.reference.pictures,
                "rejected": self.reference.rejected,
                "sha256": self.reference.hash.hexdigest(),
            },
            "picture_size": self.config.model.size,
            "resize": "reference: centre crop, Lanczos; then all: clean-fid's bicubic",
            "networks": self.networks,
            "seed": SEED,
            "weights": "ema",
        }

    @cached_property
    def reference(self) -> "Reference":
        reference = Reference()
        for rows in _batched(self.source.rows()):
            read = [(row, p) for row, p in zip(rows, self._pool.map(self._read, rows), strict=True) if p is not None]
            reference.pictures += len(read)
            reference.rejected += len(rows) - len(read)
            for row, picture in read:
                reference.captions += row.captions
                reference.hash.update(picture.tobytes())
            if read and "fd_dinov2" in self.towers:
                reference.features.append(self._embed("fd_dinov2", [picture for _, picture in read]))
        if reference.pictures < 2:
            raise TigerError(
                f"Scoring needs 2 or more captioned pictures, and the source has {reference.pictures}. Name another."
            )
        return reference

    @cached_property
    def captions(self) -> list[str]:
        """A seeded draw without replacement, which starts over if there are more samples than captions."""
        known = self.reference.captions
        samples = self.config.eval.samples or min(DEFAULT_SAMPLES, len(known))
        return [known[i] for i in np.resize(generator(SEED, Purpose.SCORE_CAPTIONS).permutation(len(known)), samples)]

    @cached_property
    def _sentences(self) -> Tensor:
        return torch.cat([self.clip_text(tokenize(batch).to(self.device)).cpu() for batch in _batched(self.captions)])

    def _read(self, row: Row) -> np.ndarray | None:
        try:
            return square(row, self.config.model.size)
        except Rejected:
            return None

    def _embed(self, metric: str, pictures: Iterable[np.ndarray]) -> Tensor:
        """Takes pictures as bytes, real and generated alike, and works in fp32."""
        tower = self.towers[metric]
        resized = np.stack(
            list(self._pool.map(make_resizer("PIL", False, "bicubic", (tower.size, tower.size)), pictures))
        )
        _, embedding = tower(torch.from_numpy(resized).to(self.device).permute(0, 3, 1, 2) / 127.5 - 1, pooled=True)
        return embedding.cpu()


class Reference:
    """What is kept of the real pictures."""

    def __init__(self) -> None:
        self.pictures, self.rejected, self.hash = 0, 0, hashlib.sha256()
        self.captions: list[str] = []
        self.features: list[Tensor] = []


def _batched(items: Iterable[T]) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, BATCH)):
        yield batch
