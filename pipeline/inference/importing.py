"""Turns a generator that DF-GAN's own code saved into an export."""

from safetensors.torch import save

from ..config.recipes import load_config
from ..errors import TigerError
from ..networks.attngan import generator_weights, load_recurrent, packed, read_weights
from ..networks.build import build_generator
from ..networks.pretrained import text_identity
from .export import write_export


def import_dfgan(path: str, out: str, text_encoder: str, vocabulary: str) -> None:
    """Converts the checkpoint at `path`. The generator's size and width are read off its weights."""
    weights = generator_weights(read_weights(path, "model", "netG"))
    if not {"stem.weight", "to_rgb.weight"} <= weights.keys():
        raise TigerError(f"{path} holds no generator of DF-GAN's. Name a state_epoch_*.pth.")
    blocks = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    shape = {
        "size": 4 << blocks,
        "width": weights["to_rgb.weight"].shape[1],
        "noise_dim": weights["stem.weight"].shape[1],
    }
    flags = [f"--model.{key}={value}" for key, value in shape.items()]
    config = load_config("dfgan_coco", [*flags, f"--text.weights={text_encoder}", f"--text.vocabulary={vocabulary}"])
    assert config.text
    text = load_recurrent(config.text)
    try:
        build_generator(config, text.dim).load_state_dict(weights)
    except RuntimeError as error:
        raise TigerError(f"{path} is not DF-GAN's generator for this text encoder: {str(error)[:300]}") from None
    facts = {"step": 0, "towers": {"clip.text": text_identity(text, config)}, "data": None, "scores": []}
    write_export(out, config, {"ema": save(weights), "text": save(packed(text))}, facts)
