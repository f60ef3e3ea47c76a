"""The model that the README opens with."""

import numpy as np

from tests.making import ROOT
from tiger_gan import Tiger

FLOWERS = ROOT / "examples/flowers"


def test_it_is_small_and_follows_its_prompts_and_its_seeds():
    assert sum(path.stat().st_size for path in FLOWERS.iterdir()) < 15e6
    prompts = [f"this flower has {colour} petals" for colour in ("red", "yellow", "purple", "white")]
    images = np.array(Tiger.load(FLOWERS).generate(prompts, count=4)).reshape(4, 4, 64, 64, 3)
    red, yellow, purple, white = images[:, :, 16:48, 16:48].mean((1, 2, 3))
    assert red[0] > 1.5 * max(red[1:])
    assert min(yellow[:2]) > 1.5 * yellow[2]
    assert min(purple[::2]) > 1.2 * purple[1]
    assert min(white) > 120
    assert images.std(1).mean() > 25
