"""Reads what AttnGAN's and DF-GAN's code saves, and runs none of it."""

import io
import json
import re
from typing import Any

import torch
from torch import Tensor

from ...models.recurrent import RecurrentText
from .. import storage
from ..config.sections import Text
from ..data.sources.cub import read_plain_pickle
from ..errors import TigerError

GENERATOR_NAMES = {
    r"^fc\.": "stem.",
    r"^to_rgb\.1\.": "to_rgb.",
    r"^GBlocks": "blocks",
    r"\.c_sc\.": ".shortcut.",
    r"\.c1\.": ".deep.0.conv.",
    r"\.c2\.": ".deep.1.conv.",
    r"\.fuse1\.affine": ".deep.0.affines.",
    r"\.fuse2\.affine": ".deep.1.affines.",
    r"\.fc_gamma\.": ".scale.",
    r"\.fc_beta\.": ".shift.",
    r"\.linear1\.": ".0.",
    r"\.linear2\.": ".2.",
}


def read_weights(path: str, *keys: str) -> dict[str, Tensor]:
    """A state dict, by itself or under `keys`, as one process or several saved it."""
    try:
        found: Any = torch.load(io.BytesIO(storage.read(path)), "cpu", weights_only=True)
        for key in keys:
            found = found.get(key, found)
        return {name.removeprefix("module."): tensor.float() for name, tensor in found.items()}
    except OSError:
        raise
    except Exception:  # torch raises many kinds
        raise TigerError(f"{path} is not a file of plain weights that torch saved. Check the path.") from None


def load_recurrent(settings: Text) -> RecurrentText:
    if not (settings.weights and settings.vocabulary):
        raise TigerError(
            "AttnGAN's encoder needs both text.weights (text_encoder*.pth) and text.vocabulary (captions.pickle)."
        )
    theirs, pickled = read_weights(settings.weights), read_plain_pickle(settings.vocabulary)
    try:
        words = [pickled[2][number] for number in range(len(pickled[2]))]
        weights = {"embedding.weight": theirs["encoder.weight"]}
        for name in ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"):
            weights |= {f"ahead.{name}": theirs[f"rnn.{name}"], f"back.{name}": theirs[f"rnn.{name}_reverse"]}
        return _recurrent(words, weights)
    except (LookupError, TypeError, RuntimeError):
        raise TigerError(
            f"{settings.weights} and {settings.vocabulary} are not AttnGAN's text encoder and its captions.pickle. "
            "Name the pair of one dataset."
        ) from None


def _recurrent(words: list[str], weights: dict[str, Tensor]) -> RecurrentText:
    text = RecurrentText(words, weights["embedding.weight"].shape[1], weights["ahead.weight_hh_l0"].shape[1])
    text.load_state_dict(weights)
    return text.eval().requires_grad_(False)


def packed(text: RecurrentText) -> dict[str, Tensor]:
    """Returns the encoder's weights and vocabulary as tensors. No hub has them, so checkpoints carry them."""
    words = torch.tensor(list(json.dumps(text.words).encode()), dtype=torch.uint8)
    return {**{name: tensor.clone() for name, tensor in text.state_dict().items()}, "words": words}


def unpacked(weights: dict[str, Tensor]) -> RecurrentText:
    return _recurrent(json.loads(weights.pop("words").numpy().tobytes()), weights)


def generator_weights(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """DF-GAN's generator under our names."""
    ours = {}
    for name, tensor in theirs.items():
        for pattern, replacement in GENERATOR_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.startswith("stem."):  # their first map is channels-first, and ours channels-last
            tensor = tensor.unflatten(0, (-1, 16)).transpose(0, 1).flatten(0, 1)
        ours[name] = tensor.contiguous()
    return ours
