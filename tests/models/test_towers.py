"""Against the libraries' own outputs, on the real weights."""

import copy

import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
from torchvision.transforms.functional import normalize

from tests.checks import assert_near
from tiger_gan.models.towers import crop
from tiger_gan.pipeline.config.schema import Config
from tiger_gan.pipeline.config.sections import Network
from tiger_gan.pipeline.data.tokens import tokenize
from tiger_gan.pipeline.networks.build import build_discriminator, build_generator
from tiger_gan.pipeline.networks.pretrained import load_frozen, load_network, vision_tower

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPENAI = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD


@pytest.fixture(scope="module")
def frozen():
    return load_frozen(Config())


@pytest.fixture(scope="module")
def clip():
    return open_clip.create_model("ViT-B-32-quickgelu", pretrained="openai").eval().requires_grad_(False)


def images(size):
    coarse = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return (F.interpolate(coarse, size, mode="bilinear") * 2 - 1).requires_grad_()


def prepared(x, size, statistics):
    return normalize(F.interpolate(x, size, mode="bilinear") / 2 + 0.5, *statistics)


def assert_same_with_gradient(found, expected, x):
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, 1e-4)
    ours, theirs = (torch.autograd.grad(sum(y.sin().sum() for y in ys), x)[0] for ys in (found, expected))
    assert_near(ours, theirs, 2e-3)


def test_clip_gives_open_clips_blocks_2_5_9_and_embedding(frozen, clip):
    x = images(256)
    features, embedding = frozen.towers(x, None, True)
    theirs = clip.visual.forward_intermediates(prepared(x, 224, OPENAI), indices=[1, 4, 8])
    assert features["clip"][0].shape == (2, 768, 7, 7)
    assert_same_with_gradient(
        [*features["clip"], embedding], [*theirs["image_intermediates"], theirs["image_features"]], x
    )


def test_dino_gives_timms_blocks_1_5_9(frozen):
    x, dino = images(256), timm.create_model("vit_base_patch16_224.dino", pretrained=True).eval()
    theirs = dino.forward_intermediates(prepared(x, 224, IMAGENET), [0, 4, 8], intermediates_only=True)
    assert theirs[0].shape == (2, 768, 14, 14)
    assert_same_with_gradient(frozen.towers(x, None, False)[0]["dino"], theirs, x)


def test_captions_cut_to_the_longest_give_open_clips_sentence(frozen, clip):
    for captions in (["a red bird", "two dogs run on a beach!"], ["word " * 200, "a"]):
        assert_near(frozen.text(tokenize(captions)), clip.encode_text(open_clip.tokenize(captions)), 1e-5)
    assert tokenize(["a red bird"]).shape == (1, 5)
    assert torch.equal(tokenize(["<PERSON> walks"]), tokenize(["person walks"]))


def test_openais_weights_get_quickgelu_under_either_name(clip):
    x = images(224).detach()
    assert torch.equal(load_network("ViT-B-32.openai").encode_image(x), clip.encode_image(x))


def test_other_sizes_interpolate_positions_as_the_libraries_do():
    x, name = images(64).detach(), "ViT-B-32-quickgelu.openai"
    theirs = open_clip.create_model("ViT-B-32-quickgelu", pretrained="openai", force_image_size=96).eval()
    ours = vision_tower(load_network(name), Network(name=name, size=96))
    assert_near(ours(x, pooled=True)[1], theirs.encode_image(prepared(x, 96, OPENAI)), 1e-4)
    name = "vit_small_patch14_dinov2.lvd142m"
    theirs = timm.create_model(name, pretrained=True, img_size=112).eval()
    ours = vision_tower(load_network(name), Network(name=name, size=112))
    assert_near(ours(x, pooled=True)[1], theirs(prepared(x, 112, IMAGENET)), 1e-4)


def test_bf16_weights_keep_the_real_sentence(frozen):
    tokens = tokenize(["a red bird"])
    assert_near(copy.deepcopy(frozen.text).bfloat16()(tokens), frozen.text(tokens), 0.03)


def test_the_papers_model_has_84_million_trained_parameters(frozen):
    with torch.device("meta"):
        networks = build_generator(Config(), frozen.text.dim), build_discriminator(Config(), frozen)
    assert round(sum(p.numel() for network in networks for p in network.parameters()) / 1e6) == 84


def test_every_pixel_of_a_large_image_is_judged():
    x, name = images(512), "toy-vit.random"
    maps, _ = vision_tower(load_network(name), Network(name=name), [1])(x)
    assert torch.autograd.grad(maps[0].square().sum(), x)[0].abs().sum(1).min() > 0


def test_crop_stretches_the_named_square():
    x = images(64).detach()
    assert_near(crop(x, torch.tensor([[1.0, 0, 0]] * 2)), x, 1e-5)
    expected = F.interpolate(x[:, :, 32:, 8:40], 64, mode="bilinear")
    assert_near(crop(x, torch.tensor([[0.5, 0.125, 0.5]] * 2))[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], 1e-5)


def test_a_resnets_stages_equal_timms_with_batch_norm_folded_in():
    network, images = load_network("resnet18.a1_in1k"), torch.rand(2, 3, 64, 64) * 2 - 1
    normalised = prepared(images, 64, IMAGENET)
    expected = network.forward_intermediates(normalised, indices=[1, 3], intermediates_only=True)
    tower = vision_tower(network, Network(name="resnet", size=64), (1, 3))
    assert tower.shapes == [(64, 16), (256, 4)]
    for found, level in zip(tower(images)[0], expected, strict=True):
        assert_near(found, level, 1e-5)
