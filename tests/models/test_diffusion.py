"""The closed forms and the samplers, against explicit transition matrices."""

import pytest
import torch
import torch.nn.functional as F

from tests.checks import assert_near
from tiger_gan.models.diffusion import MaskAndReplace, sample_truncated
from tiger_gan.models.transformer import Block, Caption, Transformer
from tiger_gan.models.vq_diffusion import VqDiffusion
from tiger_gan.pipeline.networks.fastpath import randomised

CODES, STEPS, SAMPLES = 4, 5, 40_000
RATES = pytest.mark.parametrize("mask_rate", [0.99999, 0.6, 0])


@pytest.fixture(autouse=True)
def seeded_and_in_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def matrix(alpha, beta, gamma):
    """The paper's Q, from a row's token to a column's."""
    q = alpha * torch.eye(CODES + 1) + beta
    q[:, CODES], q[CODES] = gamma, torch.eye(CODES + 1)[CODES]
    return q


def product(process, s, t):
    q = torch.eye(CODES + 1)
    for step in range(s + 1, t + 1):
        q = q @ matrix(*process.rates[step, 1])
    return q


def bayes(process, clean, noisy, s, t):
    joint = product(process, 0, s)[:CODES] * product(process, s, t)[:, noisy]
    return clean @ (joint / joint.sum(1, keepdim=True))


def shares(tokens):
    return tokens.flatten().bincount(minlength=CODES + 1) / tokens.numel()


def model(causal=False, timesteps=STEPS):
    blocks = [Block(8, 2, 16, not causal, 6, timesteps) for _ in range(2)]
    transformer = Transformer(CODES, 3, 8, blocks, causal, bf16=False)
    return randomised(VqDiffusion(transformer, MaskAndReplace(CODES, timesteps, 0.6), 0.1))


def caption(count):
    return Caption(torch.randn(count, 5, 6), torch.ones(count, 5, dtype=torch.bool))


@RATES
def test_the_transitions_are_products_of_the_single_steps(mask_rate):
    process = MaskAndReplace(CODES, STEPS, mask_rate)
    assert product(process, 0, STEPS)[0, CODES] == pytest.approx(mask_rate)
    assert_near(shares(process.prior(torch.rand(SAMPLES, 2))), product(process, 0, STEPS)[0], 0.02)
    for t in range(1, STEPS + 1):
        assert_near(product(process, 0, t).sum(1), torch.ones(CODES + 1), 1e-12)
        assert_near(matrix(*process.rates[t, 0]), product(process, 0, t), 1e-12)
        noisy = process.corrupt(torch.full((1, SAMPLES), 2), torch.tensor([t]), torch.rand(1, SAMPLES, 2))
        assert_near(shares(noisy), product(process, 0, t)[2], 0.02)


@RATES
def test_the_posterior_and_the_loss_are_those_of_bayes_rule(mask_rate):
    process, logits = MaskAndReplace(CODES, STEPS, mask_rate), torch.randn(1, 1, CODES)
    for t, noisy in torch.cartesian_prod(torch.arange(1, STEPS + 1), torch.arange(CODES + bool(mask_rate))):
        predicted, true = (bayes(process, p, noisy, t - 1, t) for p in (logits.softmax(2)[0, 0], torch.eye(CODES)[1]))
        assert_near(process.posterior(logits.softmax(2), noisy.view(1, 1), t[None])[0, 0], predicted, 1e-9)
        kl, _ = process.losses(logits, torch.tensor([[1]]), noisy.view(1, 1), t[None])
        assert float(kl) == pytest.approx(float((true.xlogy(true) - true.xlogy(predicted)).sum()), abs=1e-9)


@RATES
@pytest.mark.parametrize(("t", "s"), [(5, 4), (3, 2), (4, 1), (3, 0)])
def test_a_reverse_step_of_any_length_samples_the_posterior(mask_rate, t, s):
    process, clean = MaskAndReplace(CODES, STEPS, mask_rate), torch.tensor([0.1, 0.4, 0.3, 0.2])
    for token in (1, CODES)[: 1 + bool(mask_rate)]:
        noisy = torch.full((1, SAMPLES), token)
        found = process.reverse(
            noisy, noisy >= 0, t, s, lambda at: clean.multinomial(int(at.sum()), True), torch.rand(1, SAMPLES, 3)
        )
        assert_near(shares(found), bayes(process, clean, token, s, t), 0.02)


@pytest.mark.parametrize(("truncation", "kept"), [(1, [1, 1, 1, 1]), (0.86, [0, 1, 1, 1]), (0.01, [0, 1, 0, 0])])
def test_truncation_keeps_the_likeliest_codes(truncation, kept):
    p = torch.tensor([0.1, 0.4, 0.2, 0.3])
    found = sample_truncated(p.log().expand(SAMPLES, -1), truncation, torch.rand(SAMPLES))
    assert_near(shares(found)[:CODES], F.normalize(p * torch.tensor(kept), 1, 0), 0.02)


def test_timesteps_are_uniform_until_all_are_known_and_then_weighted_without_bias():
    network, evenly = model(), (torch.arange(SAMPLES) + 0.5) / SAMPLES
    squares = torch.tensor([99, 1, 4, 4, 16.0])
    network.observe(10 * squares, torch.full((STEPS,), 10.0))
    assert_near(network.timesteps(evenly)[0].bincount()[1:] / SAMPLES, torch.full((STEPS,), 0.2), 1e-3)
    network.observe(squares, torch.ones(STEPS))
    t, weights = network.timesteps(evenly)
    assert_near(t.bincount()[1:] / SAMPLES, torch.tensor([1, 1, 2, 2, 4]) / 10, 1e-3)
    assert_near(t.bincount(weights)[1:] / SAMPLES, torch.ones(STEPS), 1e-3)


def test_sampling_with_the_cache_and_few_logits_equals_whole_passes(monkeypatch):
    def sample():
        torch.manual_seed(1)
        return network.denoise(text, lambda *shape: torch.rand(8, *shape), 0.9, 4)

    network, text = model(), caption(8)
    fast, whole = sample(), network.transformer.forward
    monkeypatch.setattr(network.transformer, "forward", lambda x, t, c, _, at: whole(x, t.expand(8), c, {})[at])
    assert torch.equal(fast, sample())
    assert fast.max() < CODES


def test_the_autoregressive_sampler_follows_the_distribution_that_is_trained():
    network, text, numbers = model(causal=True), caption(8), torch.rand(8, 9)
    tokens, seen = network.continue_in_order(text, lambda _: numbers, 1), []
    network.transformer.register_forward_hook(lambda _, __, logits: seen.append(logits))
    network(torch.ones(8), torch.ones(8, dtype=torch.long), tokens, text, None)
    assert torch.equal(sample_truncated(seen[0].flatten(0, 1), 1, numbers.flatten()), tokens.flatten())
