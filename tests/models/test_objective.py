import pytest
import torch

from tiger_gan.models import objective
from tiger_gan.models.objective import Generated, Scores, generator_terms, hinge, mutual_information, weighted_sum


def gradient_penalty(gradients):
    return objective.gradient_penalty(Scores(None, None, None, lambda: gradients))


def generated(embedding, sentence, score=None):
    return Generated(None, None, sentence, {}, embedding, score)


def test_hinge_halves_the_fake_and_mismatched_terms():
    real, fake, mismatched = torch.tensor([[2.0, 0.0], [-3.0, 1.0], [3.0, 5.0]])
    assert hinge(Scores(real, fake, mismatched, None)).tolist() == [0 + 0 / 2 + 4 / 2, 1 + 2 / 2 + 6 / 2]
    assert hinge(Scores(real, fake, mismatched, None, (real, fake))).tolist() == [2 + 0 + 0, 5 + 1 + 2]


def test_penalty_is_on_each_images_joint_norm():
    by_map, by_sentence = torch.tensor([3.0, 0.0]).view(2, 1, 1, 1), torch.tensor([[4.0], [1.0]])
    assert gradient_penalty([by_map, by_sentence]).tolist() == [2 * 5**6, 2]


def test_penalty_sums_bf16_gradients_in_fp32():
    gradient = torch.rand(2, 5000, generator=torch.Generator().manual_seed(0)).bfloat16() / 40
    assert gradient_penalty([gradient]).tolist() == pytest.approx(gradient_penalty([gradient.double()]).tolist(), 1e-5)


def test_generator_loss_falls_as_image_and_text_agree():
    embedding, sentence = torch.tensor([[[3.0, 4.0], [0.0, 2.0]], [[8.0, 0.0], [0.0, 8.0]]])
    loss, values = weighted_sum(generator_terms(4.0, None), generated(embedding, sentence, torch.tensor([1.0, 2.0])))
    assert float(values["clip_cosine"].mean()) == pytest.approx(0.8)
    assert float(loss.mean()) == pytest.approx(-1.5 - 3.2)


def test_infonce_is_the_cross_entropy_of_each_group_in_both_directions():
    images, sentences = torch.randn(2, 8, 5, generator=torch.Generator().manual_seed(0))
    entropies = []
    for a, b in zip(images.split(4), sentences.split(4), strict=True):
        logits = torch.cosine_similarity(a[:, None], b[None], dim=2) / 0.5
        entropies += [torch.nn.functional.cross_entropy(side, torch.arange(4)) for side in (logits, logits.T)]
    expected = torch.tensor(4).log() - sum(entropies) / 4
    assert float(mutual_information(generated(images, sentences), 4, 0.5).mean()) == pytest.approx(
        float(expected), abs=1e-6
    )
