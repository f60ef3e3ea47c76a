"""Does the parts of an evaluation that need a device. It keeps nothing that a replacement could not load again."""

import hashlib
import json
import timeit
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from .. import storage
from ..chance import Purpose, generator
from ..config import METRICS, Config
from ..data.pictures import square
from ..data.sources.rows import Part, Rejected, Row, batched
from ..drawing import Tiger, load_text
from ..launching import WARM_CALLS
from ..train.checkpoint import Checkpoint
from ..train.ranks import best_device
from .extractors import Judge, load_judge
from .formulas import Evidence, Features, joined, measure

T = TypeVar("T")
BATCH = {"cpu": 16, "cuda": 64}
RECIPE = 1  # of how a file becomes features; raising it leaves the cached ones unused


@dataclass
class Embedded:
    """What is kept of a part's pictures."""

    sha256: str
    rejected: int
    sources: list[str]
    captions: list[tuple[str, ...]]
    features: Features


class Worker:
    def __init__(self, config: Config, number: int = 0) -> None:
        self.config, self.settings, self.device = config, config.eval, best_device()
        if self.device.type == "cuda":  # workers that share a node take different GPUs
            self.device = torch.device("cuda", number % torch.cuda.device_count())
        self._pool = ThreadPoolExecutor(8)  # Pillow and hashlib release the GIL
        self._text: Any = None
        self._model: tuple[Any, Tiger] | None = None

    @cached_property
    def judges(self) -> dict[str, Judge]:
        roles = dict.fromkeys(METRICS[metric] for metric in self.settings.metrics)
        return {role: load_judge(role, self.settings, self.device) for role in roles}

    def identities(self) -> dict[str, dict[str, Any]]:
        return {role: judge.identity for role, judge in self.judges.items()}

    def drawn(self, checkpoint: Checkpoint, prompts: Sequence[str], first: int, again: bool) -> Features:
        """Each picture is drawn once, for all the judges. Those drawn `again` have other noise, for diversity."""
        tiger, purpose = self._tiger(checkpoint), Purpose.SCORE_AGAIN if again else Purpose.SCORE_NOISE

        def batches() -> Iterator[Tensor]:
            for numbers in self._batched(range(len(prompts))):
                chances = [generator(self.settings.seed, purpose, first + number) for number in numbers]
                pictures = tiger.draw([prompts[number] for number in numbers], chances, self.settings.truncation)
                yield pictures.permute(0, 3, 1, 2)

        return self._embed(batches(), ["dino"] if again else self.judges)

    def seconds_per_picture(self, checkpoint: Checkpoint, prompt: str) -> float:
        tiger = self._tiger(checkpoint)
        return min(timeit.repeat(lambda: tiger.generate(prompt), number=1, repeat=WARM_CALLS + 3))

    def _tiger(self, checkpoint: Checkpoint) -> Tiger:
        if not self._model or self._model[0] != checkpoint.record["sha256"]:
            self._text = self._text or load_text(checkpoint)
            weights = checkpoint.tensors("ema" if self.settings.weights == "ema" else "generator")
            self._model = (
                checkpoint.record["sha256"],
                Tiger.from_weights(checkpoint.config, weights, self._text, self.device),
            )
        return self._model[1]

    @torch.no_grad()
    def sentences(self, captions: Sequence[str]) -> Features:
        texts = {role: judge.text for role, judge in self.judges.items() if judge.text}
        return joined(
            {role: text(text.tokenize(batch).to(self.device)).cpu() for role, text in texts.items()}
            for batch in self._batched(captions)
        )

    def pictures(self, part: Part, roles: Sequence[str], cache: str | None, captioned: bool) -> Embedded:
        """A part of a source. Its files are always read, so that the cache is found by their content."""

        def rows() -> Iterator[list[Row]]:
            return self._batched(
                row if captioned else replace(row, captions=row.captions or ("",)) for row in part.rows()
            )

        content, listed = hashlib.sha256(), []
        for batch in rows():
            content.update(b"".join(self._pool.map(_digest, batch)))
            listed += [(row.source, row.captions) for row in batch]
        paths = {}
        for role in ["kept", *roles] if cache else ():
            judge = self.judges[role].identity if role in roles else None
            facts = json.dumps([RECIPE, content.hexdigest(), self.config.model.size, judge])
            paths[role] = f"{cache}/features/{hashlib.sha256(facts.encode()).hexdigest()}.safetensors"
        found = {role: tensor for role, path in paths.items() if (tensor := _cached(path)) is not None}
        if missing := [role for role in ["kept", *roles] if role not in found]:
            kept: list[bool] = []
            fresh = self._embed(self._decoded(rows(), kept), [role for role in missing if role != "kept"])
            found |= {**fresh, "kept": torch.tensor(kept, dtype=torch.bool)}
            for role in paths.keys() & found.keys() & set(missing):
                with suppress(OSError):  # without a cache, it is only slower
                    storage.write(paths[role], save({"rows": found[role].contiguous()}))
        good = [entry for entry, keep in zip(listed, found.pop("kept"), strict=True) if keep]
        return Embedded(content.hexdigest(), len(listed) - len(good), [s for s, _ in good], [c for _, c in good], found)

    def measure(self, evidence: Evidence) -> dict[str, float]:
        logits = self.judges["inception"].logits if "inception" in self.judges else None
        with torch.no_grad():
            return {
                name: measure(name, evidence, self.settings.seed, logits, self.device) for name in self.settings.metrics
            }

    def _decoded(self, batches: Iterable[list[Row]], kept: list[bool]) -> Iterator[Tensor]:
        def read(row: Row) -> np.ndarray | None:
            with suppress(Rejected):
                return square(row, self.config.model.size)
            return None

        for rows in batches:
            pictures = list(self._pool.map(read, rows))
            kept += [picture is not None for picture in pictures]
            if good := [picture for picture in pictures if picture is not None]:
                yield torch.from_numpy(np.stack(good)).to(self.device).permute(0, 3, 1, 2)

    @torch.no_grad()
    def _embed(self, batches: Iterable[Tensor], roles: Iterable[str]) -> Features:
        features = joined({role: self.judges[role](pictures) for role in roles} for pictures in batches)
        return {role: rows.cpu() for role, rows in features.items()}

    def _batched(self, items: Iterable[T]) -> Iterator[list[T]]:
        return batched(items, BATCH[self.device.type])


def _digest(row: Row) -> bytes:
    try:
        return hashlib.sha256(row.read()).digest() + repr(row.box).encode()
    except Rejected as reason:
        return str(reason).encode()


def _cached(path: str) -> Tensor | None:
    with suppress(SafetensorError):
        if storage.is_file(path):
            return load(storage.read(path))["rows"]
    return None
