"""Generates an image from the export that this file is in, without torch.

pip install onnxruntime "tokenizers==1.*" ftfy pillow
python generate.py "a red bird" bird.png [SEED]
"""

import html
import json
import sys
from pathlib import Path

import ftfy
import numpy as np
import onnxruntime
from PIL import Image
from tokenizers import Tokenizer


class Model:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text("utf-8"))["config"]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")

    def tokens(self, prompt: str) -> list[int]:
        if not self.config["text"]:  # CLIP mends its text first
            prompt = html.unescape(html.unescape(ftfy.fix_text(prompt.replace("<PERSON>", "person")))).lower()
        tokens = self.tokenizer.encode(prompt).ids
        if len(self.tokenizer.encode(prompt, truncation=None, padding=None)) > len(tokens):
            print("The prompt is cut: the model reads only its start.", file=sys.stderr)
        return tokens

    def noise(self, seed: int, truncation: float | None) -> np.ndarray:
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[3]))
        noise = rng.standard_normal(self.config["model"]["noise_dim"])
        while truncation and (far := np.abs(noise) > 2).any():
            noise[far] = rng.standard_normal(far.sum())
        return (noise * (truncation or 1)).astype(np.float32)

    def generate(self, prompt: str, seed: int = 0, truncation: float | None = None) -> Image.Image:
        noise = self.noise(seed, truncation or self.config["eval"]["truncation"])
        (images,) = self.session.run(None, {"tokens": np.array([self.tokens(prompt)], np.int64), "noise": noise[None]})
        return Image.fromarray(images[0])


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    Model(Path(__file__).parent).generate(sys.argv[1], int(sys.argv[3]) if sys.argv[3:] else 0).save(sys.argv[2])
