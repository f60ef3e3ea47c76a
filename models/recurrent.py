"""AttnGAN's text encoder: a bidirectional LSTM over a dataset's own vocabulary."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class RecurrentText(nn.Module):
    """A bidirectional LSTM as two separate ones, so that padding needs no lengths on the host."""

    context = 18  # words

    def __init__(self, words: Sequence[str], word_dim: int, hidden: int) -> None:
        super().__init__()
        self.words, self.dim = list(words), 2 * hidden
        self.numbers = {word: number for number, word in enumerate(words)}
        self.embedding = nn.Embedding(len(words), word_dim)
        self.ahead, self.back = (nn.LSTM(word_dim, hidden, batch_first=True) for _ in range(2))

    def tokenize(self, captions: Sequence[str]) -> Tensor:
        """The first 18 known words, padded with word 0."""
        tokens = torch.zeros(len(captions), self.context, dtype=torch.long)
        for row, caption in zip(tokens, captions, strict=True):
            words = (word.encode("ascii", "ignore").decode() for word in re.findall(r"\w+", caption.lower()))
            known = [self.numbers[word] for word in words if word in self.numbers][: self.context]
            row[: len(known)] = torch.tensor(known)
        return tokens

    def forward(self, tokens: Tensor) -> Tensor:
        last = ((tokens > 0).sum(1, keepdim=True) - 1).clamp(min=0)
        backwards = tokens.gather(1, (last - torch.arange(tokens.shape[1], device=tokens.device)).clamp(min=0))
        states = torch.cat([self.ahead(self.embedding(tokens))[0], self.back(self.embedding(backwards))[0]], dim=2)
        return states.gather(1, last[:, :, None].expand(-1, 1, self.dim))[:, 0]
