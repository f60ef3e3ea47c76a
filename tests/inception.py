"""The two Inception networks on random weights, as files of their published forms.

In the process that wrote it, such a file passes for the published one.
"""

import hashlib
import warnings
from unittest import mock

import torch
import torchvision
from cleanfid import fid, inception_pytorch
from scipy import linalg
from torch import nn
from torch.jit._trace import trace

from tiger_gan.pipeline.evaluate.inception import SHA256


def clean_fids_distance(a, b):
    """clean-fid's own formula, which still passes `disp` to a `sqrtm` that has lost it."""
    with mock.patch.object(fid, "linalg", mock.Mock(sqrtm=lambda matrix, disp: (linalg.sqrtm(matrix), None))):
        return fid.fid_from_feats(a, b)


def settled(network):
    """With the batch norms' statistics of some images, so that features neither vanish nor explode."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        network.train()(nn.functional.interpolate(torch.rand(4, 3, 6, 6) * 2 - 1, 299, mode="bilinear"))
    return network.eval()


class Ported(nn.Module):
    def __init__(self):
        super().__init__()
        with (
            mock.patch.object(inception_pytorch, "load_state_dict_from_url"),
            mock.patch.object(nn.Module, "load_state_dict"),
        ):
            self.layers = settled(nn.Sequential(*inception_pytorch.InceptionV3().blocks))
        self.output = nn.Linear(2048, 1008)

    def forward(self, x):
        return self.output(self.layers(x).flatten(1))


def write_clean(path):
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        trace(Ported().eval(), torch.zeros(1, 3, 299, 299), check_trace=False).save(str(path))
    SHA256["clean"] = hashlib.sha256(path.read_bytes()).hexdigest()
    return path


def write_galip(path):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        torch.save(settled(torchvision.models.inception_v3(init_weights=False)).state_dict(), path)
    SHA256["galip"] = hashlib.sha256(path.read_bytes()).hexdigest()
    return path
