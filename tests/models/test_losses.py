import pytest
import torch

from tiger_gan.models.losses import clip_cosine, generator_loss, gradient_penalty, hinge, mutual_information


def test_hinge_halves_the_fake_and_mismatched_terms():
    real, fake, mismatched = torch.tensor([[2.0, 0.0], [-3.0, 1.0], [3.0, 5.0]])
    assert hinge(real, fake, mismatched).tolist() == [0 + 0 / 2 + 4 / 2, 1 + 2 / 2 + 6 / 2]


def test_penalty_is_on_each_pictures_joint_norm():
    by_map, by_sentence = torch.tensor([3.0, 0.0]).view(2, 1, 1, 1), torch.tensor([[4.0], [1.0]])
    assert gradient_penalty([by_map, by_sentence]).tolist() == [2 * 5**6, 2]


def test_penalty_sums_bf16_gradients_in_fp32():
    gradient = torch.rand(2, 5000, generator=torch.Generator().manual_seed(0)).bfloat16() / 40
    assert gradient_penalty([gradient]).tolist() == pytest.approx(gradient_penalty([gradient.double()]).tolist(), 1e-5)


def test_generator_loss_falls_as_picture_and_text_agree():
    cosine = clip_cosine(torch.tensor([[3.0, 4.0], [0.0, 2.0]]), torch.tensor([[8.0, 0.0], [0.0, 8.0]]))
    assert float(cosine) == pytest.approx(0.8)
    assert float(generator_loss(torch.tensor([1.0, 2.0]), cosine, 4.0)) == pytest.approx(-1.5 - 3.2)


def test_infonce_is_the_cross_entropy_of_each_group_in_both_directions():
    pictures, sentences = torch.randn(2, 8, 5, generator=torch.Generator().manual_seed(0))
    entropies = []
    for a, b in zip(pictures.split(4), sentences.split(4), strict=True):
        logits = torch.cosine_similarity(a[:, None], b[None], dim=2) / 0.5
        entropies += [torch.nn.functional.cross_entropy(side, torch.arange(4)) for side in (logits, logits.T)]
    expected = torch.tensor(4).log() - sum(entropies) / 4
    assert float(mutual_information(pictures, sentences, 4, 0.5)) == pytest.approx(float(expected), abs=1e-6)
