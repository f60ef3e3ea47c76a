"""Captions as CLIP's tokens."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import chain

import numpy as np
import open_clip
import torch
from torch import Tensor

CONTEXT = 77
MAX_CHARACTERS = 2500  # more than that many tokens can spell. The tokenizer's time is quadratic in a word's length
clip_tokenizer = cache(open_clip.SimpleTokenizer)


def tokenize(captions: Sequence[str]) -> Tensor:
    """At most 77 tokens each, cut after the longest."""
    start, end = clip_tokenizer().sot_token_id, clip_tokenizer().eot_token_id
    rows = [[start, *token_numbers(caption)[: CONTEXT - 2], end] for caption in captions]
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return torch.from_numpy(tokens)


def is_cut(caption: str) -> bool:
    return len(token_numbers(caption)) > CONTEXT - 2


def padded(tokens: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(tokens, (0, length - tokens.shape[1]))


def token_numbers(caption: str) -> list[int]:
    """CC12M's `<PERSON>`, which stands for a name, becomes a word."""
    if len(caption) > MAX_CHARACTERS:
        caption = " ".join(caption[: 100 * MAX_CHARACTERS].split())[:MAX_CHARACTERS]
    caption = caption.replace("<PERSON>", "person")
    # Mending the text takes most of the tokenizer's time. Plain text needs none, and no token spans a space.
    if caption.isascii() and caption.isprintable() and "&" not in caption:
        return list(chain.from_iterable(map(_word, caption.split())))
    return clip_tokenizer().encode(caption)


@lru_cache(2**17)
def _word(word: str) -> list[int]:
    return clip_tokenizer().encode(word)
