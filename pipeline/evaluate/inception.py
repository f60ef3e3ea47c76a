"""The two Inception networks that FID is published on. Each takes bytes as floats, at 299 px."""

import hashlib
import io
import os
import posixpath
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torchvision
from cleanfid.downloads_helper import inception_url
from cleanfid.inception_torchscript import InceptionV3W
from filelock import FileLock
from torch import Tensor, nn
from torch.jit._serialization import load as load_torchscript

from .. import storage
from ..errors import TigerError
from ..storage import streams
from .extractors import FeatureExtractor
from .preprocessing import resize

vars(torch.jit).setdefault("load", load_torchscript)  # clean-fid calls it by this name, which torch 2.16 dropped
SIZE = 299
SOURCES = {"clean": inception_url, "galip": torchvision.models.Inception_V3_Weights.IMAGENET1K_V1.url}
# The first is the digest that k-diffusion checks its download against. The second begins as its file's name ends.
SHA256 = {
    "clean": "f58cb9b6ec323ed63459aa4fb441fe750cfe39fafad6da5cb504a16f19e958f4",
    "galip": "0cc3c7bd75056d25e46cba549dc184522069b81e9787eff6df84f397bd52a5ef",
}


class CleanInception(nn.Module):
    """clean-fid's: TensorFlow's network of 2015, as NVIDIA ported it to TorchScript."""

    def __init__(self, data: bytes) -> None:
        super().__init__()
        with tempfile.TemporaryDirectory(prefix="tiger-") as folder, warnings.catch_warnings(action="ignore"):
            Path(folder, posixpath.basename(inception_url)).write_bytes(data)  # it opens a fixed name
            self.network: Any = InceptionV3W(folder, download=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def logits(self, features: Tensor) -> Tensor:
        """Without the bias, as in the Inception Score's first code."""
        return features @ self.network.base.output.weight.T


class GalipInception(nn.Module):
    """torchvision's, as DF-GAN and GALIP feed it: they apply `transform_input` to images in [0, 1]."""

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self.network = torchvision.models.inception_v3(init_weights=False, transform_input=True)
        self.network.load_state_dict(torch.load(io.BytesIO(data), "cpu", weights_only=True))
        self.logits, self.network.fc = self.network.fc, nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x / 255)


def random_inception(device: torch.device) -> FeatureExtractor:
    """For timing alone."""
    network = torchvision.models.inception_v3(init_weights=False).eval().to(device)
    return FeatureExtractor({"name": "inception_v3.random"}, lambda images: network(resize(images, SIZE)))


def load_inception(protocol: str, file: str | None) -> tuple[Any, dict[str, str]]:
    """The network and its identity. Nothing else ever stands in for it."""
    name = posixpath.basename(SOURCES[protocol])
    if file and not storage.is_file(file):
        raise TigerError(f"There is no file {file}. Give {name} as --eval.inception.")
    data = _published(protocol, storage.read(path := file or _fetched(protocol)), path)
    network = (CleanInception if protocol == "clean" else GalipInception)(data)
    return network.eval(), {"name": name, "sha256": SHA256[protocol]}


def _published(protocol: str, data: bytes, origin: str) -> bytes:
    """TorchScript is code, and other weights give another metric, so only the published file is ever opened."""
    if (found := hashlib.sha256(data).hexdigest()) != SHA256[protocol]:
        raise TigerError(
            f"{origin} is not the Inception network of the protocol `{protocol}`: its SHA-256 begins {found[:12]}, "
            f"not {SHA256[protocol][:12]}. Give a copy of {SOURCES[protocol]} as --eval.inception."
        )
    return data


def _fetched(protocol: str) -> str:
    """One process of a machine downloads it, and it is kept only if it is whole."""
    path = f"{storage.user_cache()}/weights/{posixpath.basename(url := SOURCES[protocol])}"
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not os.path.exists(path):
                storage.write(path, _download(protocol, url))
    return path


def _download(protocol: str, url: str) -> bytes:
    try:
        if os.environ.get("HF_HUB_OFFLINE", "0").upper() in ("1", "ON", "YES", "TRUE"):
            raise TigerError("HF_HUB_OFFLINE is set.")
        with streams.reading(url) as file:
            data = file.read()
    except TigerError:
        raise TigerError(
            f"Inception's weights could not be downloaded from {url}. Fetch that file elsewhere and give it as "
            "--eval.inception, or do without FID: --eval.metrics fd_dinov2,clip_score."
        ) from None
    return _published(protocol, data, url)
