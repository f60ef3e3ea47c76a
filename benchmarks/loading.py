"""Our loader beside stock webdataset with PIL and torchvision's transforms, on the same shards.

    python benchmarks/loading.py SHARDS [THEIR_COPY_ON_S3] [--mix OTHER_SHARDS]

Both give batches of 64 cropped and flipped 256 px images with CLIP's tokens, in turns, in this process. webdataset
has no reader for S3, so it always has the local files.
"""

import argparse
import json
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import open_clip
import torch
import webdataset
from torchvision import transforms

from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.loader import batches
from tiger_gan.pipeline.data.mixture import Mix, Mixture
from tiger_gan.pipeline.data.shards import Shards, tar_path

BATCH, BATCHES, TURNS = 64, 32, 4


def stock(shards: Shards) -> Iterator[Any]:
    steps = [transforms.RandomCrop(256), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    transform, tokenizer = transforms.Compose([*steps, transforms.Normalize(0.5, 0.5)]), open_clip.SimpleTokenizer()
    tars = [tar_path(shards.root, entry["name"]) for entry in shards.manifest["shards"]]
    samples = webdataset.WebDataset(tars, resampled=True, shardshuffle=False).shuffle(1000).decode("pil")
    return iter(samples.to_tuple("jpg", "txt").map_tuple(transform, lambda text: tokenizer(text)[0]).batched(BATCH))


def main() -> None:
    torch.set_num_threads(1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("on_s3", nargs="?")
    parser.add_argument("--mix")
    args = parser.parse_args()
    shards, config = Shards(args.shards), load_config("cc12m", ["--train.batch_size", str(BATCH)])
    loaders = {"tiger": batches(shards, config, 0), "webdataset": stock(shards)}
    if args.mix:
        loaders["tiger mixed"] = batches(Mixture(Mix((args.shards, args.mix), (3, 1))), config, 0)
    if args.on_s3:
        loaders["tiger from S3"] = batches(Shards(args.on_s3), config, 0)
    seconds = dict.fromkeys(loaders, 0.0)
    for turn in range(TURNS + 1):
        for name, loader in loaders.items():
            began = time.process_time()
            assert sum(len(batch[0]) for batch in islice(loader, BATCHES)) == BATCH * BATCHES
            time.sleep(0.3)  # so that what is read ahead is charged to its own loader
            seconds[name] += (time.process_time() - began) * bool(turn)
    rates = {name: round(BATCH * BATCHES * TURNS / total) for name, total in seconds.items()}
    ratios = {name: round(rate / rates["webdataset"], 2) for name, rate in rates.items() if name != "webdataset"}
    print(json.dumps({"pictures_per_cpu_second": rates, "ratios": ratios}))


if __name__ == "__main__":
    main()
