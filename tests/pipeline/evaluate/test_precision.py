import pytest
import torch
from torch.jit._trace import trace
from torch.utils._python_dispatch import TorchDispatchMode

from tests.making import evaluate, refusal
from tiger_gan.pipeline.config.evaluation import Eval
from tiger_gan.pipeline.evaluate import extractors, formulas
from tiger_gan.pipeline.evaluate.extractors import FeatureExtractor
from tiger_gan.pipeline.evaluate.precision import precision_on


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(extractors, "precision_on", lambda _, settings: precision_on(torch.device("cuda"), settings))


@pytest.fixture
def tf32_allowed():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def test_a_cpu_scores_in_fp32(trained, images):
    protocol = evaluate(trained, "--data", images, "--samples", 4, "--eval.precision", "fp16")["protocol"]
    assert set(protocol) == {
        *("name", "samples", "captions_sha256", "reference", "picture_size", "resize", "networks", "seed"),
        *("truncation", "weights", "checkpoint", "step"),
    }
    assert ["precision" in network for network in protocol["networks"].values()] == [False] * 2
    assert precision_on(torch.device("cuda"), Eval()) == "fp16"


def test_a_fast_precision_is_used_recorded_and_cached_apart(trained, images, tmp_path, as_on_a_gpu):
    def score(precision, cache):
        flags = ("--samples", 8, "--eval.precision", precision, "--eval.cache", tmp_path / cache)
        return evaluate(trained, "--data", images, *flags)

    exact, fast = score("fp32", "shared"), score("auto", "shared")
    assert [network["precision"] for network in fast["protocol"]["networks"].values()] == ["fp16"] * 2
    assert exact["scores"] != fast["scores"] == pytest.approx(exact["scores"], rel=0.02, abs=1e-3)
    assert fast == score("fp16", "own")


def test_features_that_overflow_are_an_error_and_are_not_cached(trained, images, tmp_path, as_on_a_gpu, monkeypatch):
    def large(name, real=extractors.load_network):
        (network := real(name)).patch_embed.proj.weight.mul_(1e5)
        return network

    monkeypatch.setattr(extractors, "load_network", large)
    flags = ("--data", images, "--samples", 4, "--metrics", "fd_dinov2", "--eval.cache", tmp_path)
    for _ in range(2):
        assert "not finite. Set --eval.precision fp32" in refusal("eval", trained, *flags)
    assert evaluate(trained, *flags, "--eval.precision", "fp32")["scores"]["fd_dinov2"] > 0


class Tf32Seen(TorchDispatchMode):
    """Whether each convolution and matrix product would be allowed TF32 on a GPU."""

    def __init__(self):
        super().__init__()
        self.allowed = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._convolution.default:
            self.allowed.append(args[12])
        elif func is torch.ops.aten.convolution.default:
            self.allowed.append(torch.backends.cudnn.allow_tf32)
        elif func is torch.ops.aten.mm.default:
            self.allowed.append(torch.backends.cuda.matmul.fp32_precision == "tf32")
        return func(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("traced", [False, True])
def test_fp32_is_never_tf32_and_a_trainers_flags_stay(traced, tf32_allowed):
    images, weight = torch.rand(2, 3, 4, 4), torch.rand(5, 3)
    convolution = torch.nn.Conv2d(3, 5, 4)
    convolution = trace(convolution, images) if traced else convolution

    def network(x):
        assert torch.backends.cudnn.allow_tf32
        return convolution(x).flatten(1) @ weight

    with Tf32Seen() as seen:
        features = FeatureExtractor({"name": "a"}, network)(images)
        assert torch.equal(features, network(images))
    assert seen.allowed == [False, False, True, True]


def test_formulas_are_computed_without_tf32(trained, images, tf32_allowed, monkeypatch):
    matmul = torch.backends.cuda.matmul
    monkeypatch.setattr(formulas, "recall", lambda _: matmul.fp32_precision == "ieee")
    assert evaluate(trained, "--data", images, "--samples", 4, "--metrics", "recall")["scores"] == {"recall": 1}
