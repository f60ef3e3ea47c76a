"""Our FID beside saving the same pictures as PNGs and calling clean-fid on the folder. Both have the reference cached.

python benchmarks/scoring.py MODEL REFERENCE SAMPLES FOLDER/inception-2015-12-05.pt
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cleanfid import fid
from cleanfid.inception_torchscript import InceptionV3W
from PIL import Image

from tiger_gan import Tiger
from tiger_gan.pipeline.chance import Purpose, generator
from tiger_gan.pipeline.data.sources import open_source
from tiger_gan.pipeline.evaluate.pool import Pool
from tiger_gan.pipeline.evaluate.scorer import Scorer
from tiger_gan.pipeline.evaluate.worker import BATCH
from tiger_gan.pipeline.recipes import with_flags
from tiger_gan.pipeline.run import find_checkpoint


def main(model: str, reference: str, samples: str, weights: str) -> None:
    checkpoint, tiger = find_checkpoint(model), Tiger.load(model)
    flags = ["--eval.metrics=fid", "--eval.protocol=clean", f"--eval.samples={samples}", f"--eval.inception={weights}"]
    config, batch = with_flags(checkpoint.config, flags), BATCH[tiger.device.type]
    network = InceptionV3W(str(Path(weights).parent), download=False).to(tiger.device)
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        scorer = Scorer(config, open_source(reference, held_out=True), Pool(config), cache)
        real, prompts = scorer.reference.features["inception"].numpy(), scorer.captions.texts
        moments, times = (real.mean(0), np.cov(real, rowvar=False)), [time.perf_counter()]
        ours = scorer.score(checkpoint)["scores"]["fid"]
        times.append(time.perf_counter())
        for first in range(0, len(prompts), batch):
            numbers = range(first, min(first + batch, len(prompts)))
            chances = [generator(config.eval.seed, Purpose.SCORE_NOISE, number) for number in numbers]
            pictures = tiger.draw(prompts[first : first + batch], chances, config.eval.truncation).cpu().numpy()
            for number, pixels in zip(numbers, pictures, strict=True):
                Image.fromarray(pixels).save(f"{folder}/{number}.png")
        workers = min(12, os.cpu_count() or 1)
        drawn = fid.get_folder_features(folder, network, workers, batch_size=batch, device=tiger.device, verbose=False)
        times.append(time.perf_counter())
        theirs = float(fid.frechet_distance(drawn.mean(0), np.cov(drawn, rowvar=False), *moments))
        times.append(time.perf_counter())
    tiger_seconds, features, formula = np.diff(times).round(1).tolist()
    seconds = {"tiger": tiger_seconds, "clean-fid's features": features, "clean-fid's formula": formula}
    print(
        json.dumps({"fid": [ours, theirs], "seconds": seconds, "ratio": round((features + formula) / tiger_seconds, 2)})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
