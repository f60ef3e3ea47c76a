import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision
from cleanfid import fid
from cleanfid.inception_torchscript import InceptionV3W
from PIL import Image

from tests.inception import clean_fids_distance, write_clean, write_galip
from tests.making import SHORT, encoded, evaluate, image, put, refusal
from tiger_gan import Tiger, TigerError
from tiger_gan.pipeline.evaluate import inception


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_clean(tmp_path_factory.mktemp("inception") / "inception-2015-12-05.pt")


@pytest.fixture
def real(tmp_path):
    files = {f"{n}.png": encoded(image(n, (64, 64))) for n in range(6)}
    return put(tmp_path / "real", files | {f"{n}.txt": f"image {n}" for n in range(6)})


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    """The folder into which every image that is drawn is also saved."""
    (folder := tmp_path / "drawn").mkdir()

    def generate_batch(*arguments, real=Tiger.generate_batch):
        for pixels in (images := real(*arguments)).numpy():
            Image.fromarray(pixels).save(folder / f"{len(list(folder.iterdir()))}.png")
        return images

    monkeypatch.setattr(Tiger, "generate_batch", generate_batch)
    return folder


def test_fid_and_kid_are_clean_fids_own_on_the_saved_images(trained, weights, real, drawn):
    flags = (
        "--data",
        real,
        "--samples",
        6,
        "--eval.inception",
        weights,
        "--metrics",
        "fid,kid,inception_score,clip_score",
    )
    result = evaluate(trained, *flags)
    assert len(list(drawn.iterdir())) == 6
    with warnings.catch_warnings(action="ignore"):
        network = InceptionV3W(str(weights.parent), download=False)
        options = {"num_workers": 0, "device": torch.device("cpu"), "verbose": False}
        theirs = [fid.get_folder_features(str(folder), network, **options) for folder in (real, drawn)]
        # The distance is the same within the features' span, where its square root is of 12 rows and not 2,048.
        span = np.linalg.qr(np.concatenate(theirs).astype(float).T)[0]
        expected = {
            "fid": clean_fids_distance(*(rows @ span for rows in theirs)),
            "kid": fid.kernel_distance(*theirs, 1),
        }
    assert {name: result["scores"][name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert expected["fid"] > 1 and 1 <= result["scores"]["inception_score"] <= 2
    assert result["protocol"]["networks"]["fid"]["name"] == "inception-2015-12-05.pt"


def test_the_galip_protocol_feeds_torchvisions_network_as_galip_does(trained, real, drawn, tmp_path):
    file, statistics = write_galip(tmp_path / "v3.pth"), tmp_path / "val.npz"
    np.savez(statistics, mu=np.full(2048, 0.5), sigma=np.zeros((2048, 2048)))
    flags = ("--protocol", "galip", "--eval.inception", file, "--eval.statistics", statistics, "--eval.samples", "null")
    result = evaluate(trained, "--data", real, "--metrics", "fid", *flags)
    network = torchvision.models.inception_v3(init_weights=False).eval()
    network.load_state_dict(torch.load(file))
    network.fc = torch.nn.Identity()
    x = torch.stack([torchvision.transforms.ToTensor()(Image.open(path)) for path in drawn.iterdir()])
    mean, std = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    with torch.no_grad():
        features = network(torchvision.transforms.Resize((299, 299))(x) * std / 0.5 + (mean - 0.5) / 0.5)
    expected = (features.mean(0) - 0.5).square().sum() + features.var(0).sum()
    assert result["scores"]["fid"] == pytest.approx(float(expected), rel=1e-3)
    assert (result["protocol"]["name"], result["protocol"]["samples"]) == ("galip", 6)
    assert "not the Inception network of the protocol `clean`" in refusal(
        "eval", trained, "--data", real, "--metrics", "fid", "--eval.inception", file
    )


def test_weights_are_fetched_once_and_only_whole_ones_are_kept(weights, web, tmp_path, monkeypatch):
    monkeypatch.setenv("TIGER_CACHE", str(tmp_path))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setitem(inception.SOURCES, "clean", f"{web.url}/net.pt")
    data = weights.read_bytes()
    for page in (404, b"<html>Sign in</html>", lambda request: request.answer(data, sent=1000)):
        web.pages["/net.pt"] = page
        with pytest.raises(TigerError, match=r"--eval\.inception"):
            inception.load_inception("clean", None)
        assert not (tmp_path / "weights/net.pt").exists()
    web.pages["/net.pt"], web.asked = data, []
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: inception.load_inception("clean", None)[1], range(2))
    assert (first, web.asked) == (second, ["/net.pt"])


def test_a_file_other_than_the_published_one_is_never_opened(weights, monkeypatch):
    monkeypatch.setitem(inception.SHA256, "clean", "f" * 64)
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("it was opened"))
    with pytest.raises(TigerError, match="its SHA-256 begins"):
        inception.load_inception("clean", str(weights))


@pytest.mark.ray
def test_a_network_that_cannot_be_had_is_an_error_before_training(shards, images, tmp_path):
    file = io.BytesIO()
    torch.save({}, file)
    flags = ("--eval.metrics", "fid", "--eval.inception", put(tmp_path, {"other.pt": file.getvalue()}) / "other.pt")
    message = refusal(
        "pretrain", *SHORT, "--source", shards, "--eval_source", images, "--run", tmp_path / "run", *flags
    )
    assert "is not the Inception network" in message
    assert not (tmp_path / "run/checkpoints").exists()
