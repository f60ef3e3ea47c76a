import pytest
import torch
import torch.nn.functional as F

from tests.checks import assert_near
from tiger_gan.models.light import LightGenerator
from tiger_gan.models.statistics import Statistics
from tiger_gan.models.token_heads import spectral_norm
from tiger_gan.pipeline.networks.fastpath import randomised
from tiger_gan.pipeline.train.calibration import align, fit

CODE, NOISE = 6, 10


def world(count, seed, distinct=None):
    """Features that depend on the caption and on 6 hidden factors. Returns the sentences, features and factors."""
    fixed, rng = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    on_caption, on_factors = torch.randn(8, 320, generator=fixed), torch.randn(CODE, 320, generator=fixed)
    captions, factors = torch.randn(count, 8, generator=rng), torch.randn(count, CODE, generator=rng)
    level = (
        torch.linspace(0, 900, 320) % 20
        + 3 * captions @ on_caption
        + factors @ on_factors
        + 0.1 * torch.randn(count, 320, generator=rng)
    )
    rows = torch.arange(count) % (distinct or count)
    return F.pad(captions, (0, 32))[rows] + 2, {"tower": [level.view(-1, 20, 4, 4)[rows]]}, factors


def fitted(distinct=None):
    statistics, (sentences, features, _) = Statistics({"tower": [20]}, 40, NOISE, CODE), world(1000, 1, distinct)
    fit(statistics, sentences, [features])
    return statistics


def noise_for(statistics, sentences, features):
    code = statistics.code(statistics.standardised(features), statistics.topics(sentences))
    return statistics.coupled(torch.randn(len(code), NOISE, generator=torch.Generator().manual_seed(9)), code, 0.9)


def test_coupled_noise_of_unseen_images_is_standard_tells_the_image_and_not_the_caption():
    """Or the generator would be sampled with other noise than it learned on, or learn to ignore its captions."""
    sentences, features, factors = world(4000, 2)
    noise = noise_for(fitted(), sentences, features)
    assert (torch.cov(noise.T) - torch.eye(NOISE)).abs().max() < 0.25 and noise.mean(0).abs().max() < 0.15
    assert (noise.T @ (sentences - 2) / 4000).abs().max() < 0.15
    assert torch.linalg.svdvals(noise.T @ factors / 4000).min() > 0.75


@pytest.mark.parametrize("distinct", [1, 3])
def test_a_few_images_leave_the_noise_standard(distinct):
    statistics, (sentences, features, _) = fitted(distinct), world(1000, 1, distinct)
    assert (noise_for(statistics, sentences, features).std(0) - 1).abs().max() < 0.15


def test_aligning_gives_an_image_the_noise_that_a_trained_generator_makes_it_from():
    statistics, (sentences, features, factors) = fitted(), world(1000, 3)
    theirs = torch.cat([torch.randn(1000, NOISE - CODE, generator=torch.Generator().manual_seed(4)), factors], dim=1)
    align(statistics, sentences, theirs, [features])
    sentences, features, factors = world(1000, 5)
    assert F.cosine_similarity(noise_for(statistics, sentences, features)[:, -CODE:], factors, dim=0).min() > 0.8


def test_the_spectral_norm_is_a_close_bound():
    weight = torch.randn(64, 64, 3, 3, generator=torch.Generator().manual_seed(0))
    assert 1 <= spectral_norm(weight) / torch.linalg.matrix_norm(weight.flatten(1), 2) < 1.2


def test_the_light_generator_equals_its_plain_formula():
    generator, rng = randomised(LightGenerator(64, 3, 5, 4)).double(), torch.Generator().manual_seed(0)
    noise, sentence = (torch.randn(2, width, generator=rng).double() for width in (5, 4))
    generator.sentence_mean += 0.3
    generator.sentence_std *= 2

    def convolved(layer, x):
        return F.conv2d(F.interpolate(x, scale_factor=1 + layer.upsample), layer.conv.weight, padding=1)

    condition = torch.cat([noise, 0.2 * (sentence - generator.sentence_mean) / 2], 1)
    style, x = F.leaky_relu(generator.mapping(condition), 0.2), 2 * generator.first_map(noise)
    for block in generator.blocks:
        h = x
        for affine, layer in zip(block.affines, block.layers, strict=True):
            scale, shift = affine(style)[..., None, None].chunk(2, 1)
            h = (h - h.mean(1, keepdim=True)) / (h.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
            h = convolved(layer, F.leaky_relu(h * (1 + scale) + shift, 0.2))
        x = h + block.shortcut(F.interpolate(x, scale_factor=2))
    expected = convolved(generator.to_rgb, F.leaky_relu(x, 0.2)) + generator.rgb_bias[:, None, None]
    assert_near(generator(noise, sentence), expected, 1e-12)
    assert_near(generator.for_inference()(noise, sentence), expected, 1e-12)
