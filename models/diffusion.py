"""VQ-Diffusion's mask-and-replace process over tokens, in closed form. The mask is the token after the last code.

Steps count from 1, and step 0 is the clean image. Randomness comes in as uniform numbers, which the caller has keyed.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST, LEAST = 0.99999, 0.000009  # the ends of the authors' linear schedules
FLOOR = math.exp(-70)  # of a probability, as in their code


class MaskAndReplace(nn.Module):
    """After t steps a token has been kept with `kept[t]`, masked with `masked[t]`, or else replaced with any code."""

    def __init__(self, codes: int, timesteps: int, mask_rate: float) -> None:
        super().__init__()
        self.codes, self.timesteps = codes, timesteps
        shares = [step / (timesteps - 1) for step in range(timesteps)]
        self.kept = [1.0, *(MOST + (LEAST - MOST) * share for share in shares)]
        self.masked = [0.0, *(mask_rate / MOST * (LEAST + (MOST - LEAST) * share) for share in shares)]
        rows = [[self.between(0, t), self.between(max(t - 1, 0), t)] for t in range(timesteps + 1)]
        self.rates = nn.Buffer(torch.tensor(rows), persistent=False)  # (t, from step 0 or from t - 1, 3)

    def between(self, s: int, t: int) -> tuple[float, float, float]:
        """The paper's alpha, beta and gamma from step s to t: to be kept, to become one given code, to be masked."""
        kept, unmasked = self.kept[t] / self.kept[s], (1 - self.masked[t]) / (1 - self.masked[s])
        return kept, max(0, unmasked - kept) / self.codes, 1 - unmasked

    def corrupt(self, clean: Tensor, t: Tensor, uniform: Tensor) -> Tensor:
        """Samples q(x_t | x_0). `clean` is (batch, tokens), `t` is (batch) and `uniform` is (batch, tokens, 2)."""
        kept, _, masked = self.rates[t, 0, :, None].unbind(1)
        unmasked = clean.where(uniform[..., 0] < masked + kept, self._any_code(uniform[..., 1]))
        return unmasked.where(uniform[..., 0] >= masked, self.codes)

    def prior(self, uniform: Tensor) -> Tensor:
        """Samples the last step, at which nothing is left of an image."""
        return self._any_code(uniform[..., 1]).where(uniform[..., 0] >= self.masked[-1], self.codes)

    def posterior(self, clean: Tensor, noisy: Tensor, t: Tensor) -> Tensor:
        """q(x_{t-1} | x_t, x_0) as (batch, tokens, codes + 1), averaged over `clean`, a distribution of x_0."""
        (kept, each, masked), (alpha, beta, gamma), (kept_before, each_before, masked_before) = (
            rates[..., None, None].unbind(1) for rates in (self.rates[t, 0], self.rates[t, 1], self.rates[t - 1, 0])
        )
        same, is_mask = noisy[..., None] == torch.arange(self.codes, device=t.device), noisy[..., None] == self.codes
        weights = clean / torch.where(is_mask, masked, kept * same + each)  # over q(x_t | x_0)
        total = weights.sum(-1, keepdim=True)
        codes = (kept_before * weights + each_before * total) * torch.where(is_mask, gamma, alpha * same + beta)
        return torch.cat([codes, is_mask * masked_before * total], -1)

    def losses(self, logits: Tensor, clean: Tensor, noisy: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's KL between the true and the predicted posterior, and its cross-entropy, in nats a token."""
        true = self.posterior(F.one_hot(clean, self.codes).to(logits.dtype), noisy, t)
        predicted = self.posterior(logits.softmax(-1).clamp(min=FLOOR), noisy, t)
        kl = (true * (true.clamp(min=FLOOR).log() - predicted.clamp(min=FLOOR).log())).sum(-1)
        return kl.mean(1), cross_entropy(logits, clean)

    def reverse(
        self, noisy: Tensor, free: Tensor, t: int, s: int, predict: Callable[[Tensor], Tensor], uniform: Tensor
    ) -> Tensor:
        """Samples the posterior from step t back to s at the `free` tokens. `uniform` is (batch, tokens, 3).

        The posterior is a mixture: a token stays, or is sampled again from q(x_s | x_0). Most stay whatever x_0 is, so
        `predict` is asked to sample x_0 only at the others, which it is given as a boolean mask.
        """
        (kept, each, masked), (kept_s, each_s, masked_s) = self.between(0, t), self.between(0, s)
        alpha = kept / kept_s
        stay_if_wrong, stay_if_right = alpha * each_s / each, alpha * (kept_s + each_s) / (kept + each)
        stay = torch.where(noisy == self.codes, masked and masked_s / masked, stay_if_wrong)
        if not (moving := free & (uniform[..., 0] >= stay)).any():
            return noisy
        old, clean, (first, second, third) = noisy[moving], predict(moving), uniform[moving].unbind(1)
        new = clean.where(second < kept_s / (1 - masked_s), self._any_code(third))
        return noisy.masked_scatter(moving, old.where((clean == old) & (first < stay_if_right), new))

    def _any_code(self, uniform: Tensor) -> Tensor:
        return (uniform * self.codes).long().clamp(max=self.codes - 1)


def cross_entropy(logits: Tensor, clean: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), clean.flatten(), reduction="none").view_as(clean).mean(1)


def sample_truncated(logits: Tensor, truncation: float, uniform: Tensor) -> Tensor:
    """Samples each row from its fewest likeliest codes that hold `truncation` of the probability."""
    probabilities, codes = logits.softmax(-1).sort(descending=True)
    sums = probabilities.cumsum(-1)
    last = (sums[:, :-1] < truncation).sum(-1, keepdim=True)
    return codes.gather(1, (sums < uniform[:, None] * sums.gather(1, last)).sum(-1, keepdim=True))[:, 0]
