import numpy as np
import pytest
import torch
from cleanfid import fid
from cleanfid.resize import make_resizer
from prdc import compute_prdc

from tests.inception import clean_fids_distance
from tiger_gan import TigerError
from tiger_gan.pipeline.config.evaluation import Eval
from tiger_gan.pipeline.evaluate import metrics
from tiger_gan.pipeline.evaluate.captions import Captions
from tiger_gan.pipeline.evaluate.metrics import Gaussian
from tiger_gan.pipeline.evaluate.preprocessing import resize

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK", 64)


def rows(count, width, seed, rank=None):
    rng, rank = np.random.default_rng(seed), rank or width
    return torch.tensor(rng.normal(size=(count, rank)) @ rng.normal(size=(rank, width)) + rng.normal(size=width))


def frechet(a, b):
    return metrics.frechet_distance(Gaussian.fit(a), Gaussian.fit(b))


def test_frechet_distance_is_clean_fids_from_rows_or_moments():
    a, b = rows(300, 20, 0), rows(200, 20, 1)
    expected = clean_fids_distance(a.numpy(), b.numpy())
    assert frechet(a, b) == pytest.approx(expected, rel=1e-9)
    assert metrics.frechet_distance(Gaussian.of_moments(a.mean(0), a.T.cov()), Gaussian.fit(b)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("count", "rank"), [(10, 200), (500, 7), (500, 200)])
def test_frechet_distance_has_its_closed_forms_at_any_rank(count, rank):
    a = rows(count, 200, 0, rank)
    a, spread = a - a.mean(0), float(a.var(0).sum())
    assert frechet(a, a) == pytest.approx(0, abs=1e-8)
    assert frechet(a, 3 * a + 1) == pytest.approx(200 + 4 * spread, rel=1e-10)
    assert frechet(a, torch.zeros_like(a)) == pytest.approx(spread, rel=1e-10)
    apart = torch.cat([a, 0 * a], 1), torch.cat([0 * a, a], 1)
    assert frechet(*apart) == pytest.approx(2 * spread, rel=1e-10)


def test_kid_is_clean_fids():
    a, b = rows(100, 20, 0), rows(100, 20, 1)
    assert metrics.kernel_distance(a, b, RNG) == pytest.approx(fid.kernel_distance(a.numpy(), b.numpy(), 1), rel=1e-9)
    more = rows(300, 20, 0)
    with pytest.MonkeyPatch.context() as patch:  # the same subsets
        patch.setattr(np.random, "choice", np.random.default_rng(5).choice)
        expected = fid.kernel_distance(more.numpy(), b.numpy())
    assert metrics.kernel_distance(more, b, np.random.default_rng(5)) == pytest.approx(expected, rel=1e-9)


def test_kid_of_two_points_has_its_closed_form():
    a, b = torch.ones(5, 4), torch.zeros(9, 4)
    assert metrics.kernel_distance(a, b, RNG) == pytest.approx(2**3 + 1 - 2)


@pytest.mark.parametrize("rank", [3, 8])
def test_precision_and_recall_are_prdcs(rank):
    a, b = (rows(500, 8, 0, rank) + 1000).float().split([300, 200])
    b = b.mean(0) + (b - b.mean(0)) * 1.5
    expected = compute_prdc(a.double().numpy(), b.double().numpy(), 3)
    assert 0 < expected["precision"] < expected["recall"]
    assert (metrics.coverage(a, b), metrics.coverage(b, a)) == pytest.approx(
        (expected["precision"], expected["recall"])
    )


def test_dropping_a_mode_costs_recall_and_no_precision():
    near, far = rows(50, 30, 0, 2), rows(50, 30, 0, 2) + 1000
    assert (metrics.coverage(torch.cat([near, far]), near), metrics.coverage(near, torch.cat([near, far]))) == (1, 0.5)


def test_inception_score_counts_confident_classes():
    assert metrics.inception_score(100 * torch.eye(7).repeat(10, 1)) == pytest.approx(7)
    assert metrics.inception_score(torch.randn(1, 7).repeat(30, 1)) == pytest.approx(1)


def test_clip_score_is_the_mean_cosine_of_the_pairs():
    images, sentences = torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.tensor([[5.0, 0.0], [0.0, -2.0]])
    assert metrics.mean_cosine(images, sentences) == pytest.approx(-0.2)


def test_retrieval_is_among_100_captions_of_other_images():
    captions = Captions.choose([[f"{n} {k}" for k in range(5)] + ["A bird"] for n in range(500)], Eval())
    distractors, texts = captions.distractors(0), np.array(captions.texts)
    assert all(len({*texts[row], texts[own]}) == 100 for own, row in enumerate(distractors))
    assert (captions.owners[distractors] != captions.owners[:, None]).all()
    sentences = rows(3000, 16, 0) - rows(3000, 16, 0).mean(0)
    assert metrics.r_precision(sentences, sentences * torch.rand(3000, 1), distractors) == 1
    assert metrics.r_precision(sentences.roll(1, 0), sentences, distractors) == pytest.approx(0.01, abs=0.006)
    assert metrics.r_precision(0 * sentences, sentences, distractors) == 0
    with pytest.raises(TigerError, match="have only 98"):
        Captions.choose([[str(n)] for n in range(99)], Eval()).distractors(0)


def test_the_galip_protocol_takes_one_caption_of_each_image_in_each_pass():
    captions = Captions.choose([[f"{n} {k}" for k in range(5)] for n in range(40)], Eval(protocol="galip", passes=3))
    assert sorted(int(text.split()[0]) for text in captions.texts) == sorted([*range(40)] * 3)
    assert len(set(captions.texts)) > 80


@pytest.mark.parametrize("size", [64, 256, 512])
def test_the_resize_is_clean_fids(size):
    image = RNG.integers(0, 2, (size, size, 3), np.uint8) * 255
    found = resize(torch.from_numpy(image).permute(2, 0, 1)[None], 299)[0].permute(1, 2, 0).numpy()
    assert abs(found - make_resizer("PIL", False, "bicubic", (299, 299))(image)).max() < 0.02
