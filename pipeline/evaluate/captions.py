"""Which captions images are generated for, and which others compete with each in retrieval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..config.evaluation import Eval
from ..errors import TigerError
from ..rng import Purpose, make_rng
from .metrics import CANDIDATES

DEFAULT_SAMPLES = 30_000


@dataclass(frozen=True)
class Captions:
    texts: list[str]
    owners: np.ndarray  # for each, the image that it describes

    @classmethod
    def choose(cls, groups: Sequence[Sequence[str]], settings: Eval) -> Self:
        """Samples from each image's captions, and starts over if there are more samples than captions."""
        rng = make_rng(settings.seed, Purpose.SCORE_CAPTIONS)
        if settings.protocol == "clean":
            known = [(owner, text) for owner, texts in enumerate(groups) for text in texts]
            count = settings.samples or min(DEFAULT_SAMPLES, len(known))
            chosen = [known[i] for i in np.resize(rng.permutation(len(known)), count)]
        else:  # one caption of every image, in each pass
            owners = np.resize(rng.permutation(len(groups)), settings.samples or settings.passes * len(groups))
            chosen = [(owner, groups[owner][int(rng.integers(len(groups[owner])))]) for owner in owners.tolist()]
        return cls([text for _, text in chosen], np.array([owner for owner, _ in chosen]))

    def _first_of_its_text(self) -> np.ndarray:
        first: dict[str, int] = {}
        return np.array([first.setdefault(" ".join(text.lower().split()), i) for i, text in enumerate(self.texts)])

    def distractors(self, seed: int) -> np.ndarray:
        """For each caption, 99 different ones of other images."""
        first, rng = self._first_of_its_text(), make_rng(seed, Purpose.SCORE_DISTRACTORS)
        distinct = np.unique(first)
        enough = min(len(distinct), CANDIDATES + int(np.bincount(self.owners[distinct]).max()))
        distractors = np.empty((len(first), CANDIDATES - 1), np.int64)
        for row, own, owner in zip(distractors, first, self.owners, strict=True):
            candidates = distinct[rng.choice(len(distinct), enough, replace=False)]
            if len(others := candidates[(candidates != own) & (self.owners[candidates] != owner)]) < len(row):
                raise TigerError(
                    f"r_precision sets each caption against {len(row)} of other images, and the samples have only "
                    f"{len(others)}. Score more samples, or leave it out of --eval.metrics."
                )
            row[:] = others[: len(row)]
        return distractors

    def repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of places with the same caption."""
        first = self._first_of_its_text()
        later = np.flatnonzero(first != np.arange(len(first)))
        return first[later], later
