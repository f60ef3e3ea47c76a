import numpy as np
import pytest
import scipy.linalg
import torch

from tiger_gan.pipeline.evaluate.metrics import clip_score, frechet_distance


def rows(count, width, seed):
    chance = np.random.default_rng(seed)
    return chance.normal(size=(count, width)) @ chance.normal(size=(width, width)) + chance.normal(size=width)


def test_frechet_distance_equals_the_textbook_formula():
    a, b = rows(300, 20, 0), rows(200, 20, 1)
    x, y = np.cov(a.T), np.cov(b.T)
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(x + y - 2 * scipy.linalg.sqrtm(x @ y).real)
    assert frechet_distance(torch.tensor(a), torch.tensor(b)) == pytest.approx(expected, rel=1e-9)


def test_frechet_distance_is_right_with_fewer_rows_than_columns():
    a = torch.tensor(rows(10, 200, 0))
    a = a - a.mean(0)
    assert frechet_distance(a, a) == pytest.approx(0, abs=1e-8)
    assert frechet_distance(a, 3 * a + 1) == pytest.approx(200 + 4 * float(a.var(0).sum()), rel=1e-10)


def test_clip_score_is_the_mean_cosine_of_the_pairs():
    assert clip_score(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.tensor([[5.0, 0.0], [0.0, -2.0]])) == pytest.approx(
        -0.2
    )
