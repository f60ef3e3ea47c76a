"""Times scoring, and measures how far the fast precisions move the scores. Each command prints lines of JSON.

python -m benchmarks.scoring speed [--samples 30000] [--reference 2000] [--compared 2000] [--config cc12m]
python -m benchmarks.scoring precision MODEL DATA [--eval.KEY VALUE ...]

`speed` needs no download: its networks have random weights, and its reference is made up.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cleanfid import fid
from cleanfid.inception_torchscript import InceptionV3W
from PIL import Image
from safetensors.torch import save

from tests.inception import write_clean
from tiger_gan import Tiger
from tiger_gan.pipeline.bench.timing import with_random_networks, write_photographs
from tiger_gan.pipeline.config.metrics import METRICS
from tiger_gan.pipeline.config.recipes import load_config, with_flags
from tiger_gan.pipeline.config.schema import Config
from tiger_gan.pipeline.data.sources import open_source
from tiger_gan.pipeline.distributed.ranks import best_device
from tiger_gan.pipeline.evaluate.metrics import Gaussian, frechet_distance
from tiger_gan.pipeline.evaluate.pool import Pool
from tiger_gan.pipeline.evaluate.reference import held_out
from tiger_gan.pipeline.evaluate.scorer import Scorer
from tiger_gan.pipeline.evaluate.worker import BATCH
from tiger_gan.pipeline.networks.build import build_generator
from tiger_gan.pipeline.networks.pretrained import load_text_encoder, text_identity
from tiger_gan.pipeline.rng import Purpose, make_rng
from tiger_gan.pipeline.runs.checkpoint import MARKER, Checkpoint, save_parts
from tiger_gan.pipeline.runs.run import find_checkpoint

COCO_IMAGES = 40_504  # of its validation split, against which `cc12m` is scored
WORDS = "a red blue small old train bird man woman dog leaves sits on near the station table street with two"


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The work must end on the host."""
    began = time.perf_counter()
    return work(), round(time.perf_counter() - began, 3)


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def write_model(config: Config, path: str) -> tuple[Checkpoint, Tiger]:
    text = load_text_encoder(config)
    first = build_generator(config, text.dim).state_dict()
    weights = {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in first.items()}  # some start at zero
    towers = {"clip.text": text_identity(text, config)}
    data = save({name: tensor.contiguous() for name, tensor in weights.items()})
    save_parts(path, [("ema", data)], {"step": 0, "config": config.model_dump(mode="json"), "towers": towers}, MARKER)
    return Checkpoint(path), Tiger.from_weights(config, weights, text, best_device())


def speed(args: argparse.Namespace, flags: list[str], folder: Path) -> None:
    rng, words = np.random.default_rng(0), WORDS.split()
    prompts = (" ".join(rng.choice(words, rng.integers(8, 20))) for _ in range(30_000))
    (folder / "prompts.txt").write_text("\n".join(prompts))
    write_photographs(folder / "real", args.reference)
    inception = write_clean(folder / "inception-2015-12-05.pt")
    flags = [f"--eval.prompts={folder}/prompts.txt", f"--eval.inception={inception}", *flags]
    config = with_random_networks(load_config(args.config, [f"--eval.samples={args.samples}", *flags]))
    checkpoint, tiger = write_model(config, str(folder / "model"))
    source = open_source(str(folder / "real"), held_out=True)

    def scorer_of(*flags: str, pool: Pool | None = None) -> Scorer:
        chosen = with_flags(config, flags)
        scorer = Scorer(chosen, source, pool or Pool(chosen), str(folder / "cache"))
        scorer.quiet = True
        return scorer

    scorer, loading = timed(lambda: scorer_of("--eval.metrics=fid"))
    _, reading = timed(lambda: scorer.reference)
    _, cached = timed(lambda: scorer_of("--eval.metrics=fid", pool=scorer.pool).reference)
    _, seconds = timed(lambda: scorer.score(checkpoint))
    report(
        device=torch.cuda.get_device_name() if tiger.device.type == "cuda" else "cpu",
        samples=args.samples,
        fid_seconds=seconds,
        seconds_to_load_inception=loading,
        reference_images_per_second={"new": round(args.reference / reading), "cached": round(args.reference / cached)},
    )
    fewer = scorer_of("--eval.metrics=fid", f"--eval.samples={args.compared}", pool=scorer.pool)
    against_clean_fid(fewer, checkpoint, tiger, folder)
    (light := scorer_of().lighter()).pool.worker._text = tiger.text  # a run loads it once
    interim(light, checkpoint, args.scaled_to)


def against_clean_fid(scorer: Scorer, checkpoint: Checkpoint, tiger: Tiger, folder: Path) -> None:
    """Our FID beside saving the same images as PNGs for clean-fid's features. Its formula's time is left out."""
    settings, batch, prompts = scorer.settings, BATCH[tiger.device.type], scorer.captions.texts
    ours, seconds = timed(lambda: scorer.score(checkpoint)["scores"]["fid"])
    network = InceptionV3W(str(folder), download=False).to(tiger.device)
    (saved := folder / "generated").mkdir()

    def save_images() -> None:
        with ThreadPoolExecutor() as threads:
            for first in range(0, len(prompts), batch):
                numbers = range(first, min(first + batch, len(prompts)))
                rngs = [make_rng(settings.seed, Purpose.SCORE_NOISE, number) for number in numbers]
                images = tiger.generate_batch(prompts[first : first + batch], rngs, settings.truncation).cpu().numpy()
                list(threads.map(lambda n, image: Image.fromarray(image).save(saved / f"{n}.png"), numbers, images))

    _, saving = timed(save_images)
    options = {"batch_size": batch, "device": tiger.device, "verbose": False}
    workers = min(12, os.cpu_count() or 1)
    features, extracting = timed(lambda: fid.get_folder_features(str(saved), network, workers, **options))
    real = Gaussian.fit(scorer.reference.features["inception"].to(tiger.device))
    theirs = frechet_distance(real, Gaussian.fit(torch.from_numpy(features).to(tiger.device)))
    report(
        samples=len(prompts),
        fid={"tiger": ours, "on clean-fid's features": theirs},
        seconds={"tiger": seconds, "generating and saving PNGs": saving, "clean-fid's features": extracting},
        times_as_fast_as_clean_fid=round((saving + extracting) / seconds, 2),
    )


def interim(scorer: Scorer, checkpoint: Checkpoint, reference_images: int) -> None:
    """One scoring as a run does it on the way, against as many reference features as the real reference gives."""
    worker, size, rates = scorer.pool.worker, scorer.config.model.size, {}
    shape = (BATCH[worker.device.type], size, size, 3)
    images = torch.randint(256, shape, dtype=torch.uint8, device=worker.device).permute(0, 3, 1, 2)
    for key, extractor in worker.extractors.items():
        repeats = 8 if images.is_cuda else 1
        work = partial(lambda extract, n: torch.cat([extract(images) for _ in range(n)]).cpu(), extractor, repeats)
        work()
        rates[f"{key} in {extractor.identity.get('precision', 'fp32')}"] = round(repeats * len(images) / timed(work)[1])
    report(images_per_second=rates)
    for key, rows in (features := scorer.reference.features).items():
        features[key] = rows.mean(0) + rows.std(0) * torch.randn(reference_images, rows.shape[1])
    _, first = timed(lambda: scorer.score(checkpoint))
    worker._model = None  # as for a new checkpoint
    _, later = timed(lambda: scorer.score(checkpoint))
    report(samples=len(scorer.captions.texts), interim_scoring_seconds={"first": first, "later": later})


def precision(args: argparse.Namespace, flags: list[str], folder: Path) -> None:
    """Every score that `eval.precision` bears on. The last column shows what another seed does to it in fp32."""
    checkpoint, columns = find_checkpoint(args.model), {}
    names = [name for name, metric in METRICS.items() if metric.network in ("dino", "clip")]
    flags = [f"--eval.metrics={','.join(names)}", "--eval.cache=null", *flags]
    for chosen, seed in (("fp32", 0), ("fp16", 0), ("bf16", 0), ("fp32", 1)):
        config = with_flags(checkpoint.config, [*flags, f"--eval.precision={chosen}", f"--eval.seed={seed}"])
        scorer = Scorer(config, held_out(config, args.data, None), Pool(config), str(folder))
        scorer.quiet = True
        result = scorer.score(checkpoint)
        columns[f"{chosen}, another seed" if seed else chosen] = result["scores"]
    report(device=best_device().type, samples=result["protocol"]["samples"])
    for name in result["scores"]:
        report(metric=name, **{column: round(scores[name], 6) for column, scores in columns.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("speed")).set_defaults(work=speed)
    command.add_argument("--config", default="cc12m")
    for name, default in {"samples": 30_000, "reference": 2000, "compared": 2000, "scaled_to": COCO_IMAGES}.items():
        command.add_argument(f"--{name}", type=int, default=default)
    (command := commands.add_parser("precision")).set_defaults(work=precision)
    command.add_argument("model")
    command.add_argument("data")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="tiger-") as folder:
        args.work(args, flags, Path(folder))


if __name__ == "__main__":
    main()
