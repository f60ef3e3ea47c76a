"""Makes the tests' inputs, and runs the product on them."""

import io
import json
import subprocess
import sys
import tarfile
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from tiger_gan.pipeline import cli
from tiger_gan.pipeline.data.loader import Batch
from tiger_gan.pipeline.data.shards import Shards
from tiger_gan.pipeline.data.tokens import tokenize
from tiger_gan.pipeline.networks.build import build_discriminator, build_generator
from tiger_gan.pipeline.networks.fastpath import randomised

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
# For tests of what surrounds a step: it takes less than half of `tiny`'s, and has two groups as well.
SMALLER = ("--model.deep_fusions=1", "--train.batch_size=4", "--train.group_size=2")
LEAST = ("--config", "tiny", *SMALLER)
SHORT = (*LEAST, "--train.steps", "6", "--checkpoint.every", "3")
PLUGIN = "--losses.smooth.function=tests.examples.loss:total_variation"
DFGAN = ("--model.global_fusion=[]", "--model.tanh=true", "--towers.clip.weight=0", "--towers.dino=null")
DFGAN += ("--pixels.width=3", "--train.clip_weight=0")


def image(number, size=(96, 72)):
    """Smooth, and different for each number."""
    coarse = np.random.default_rng(number).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def image_folder(root, count, first=0):
    numbers = range(first, first + count)
    rows = [{"file_name": f"{n}.png", "text": [f"image {n}", f"the image with number {n}"]} for n in numbers]
    files = {f"{n}.png": encoded(image(n)) for n in numbers}
    return put(root, {**files, "metadata.jsonl": "".join(json.dumps(row) + "\n" for row in rows)})


def tar_of(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, content in files.items():
            content = content if isinstance(content, bytes) else content.encode()
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


def sample_tar(numbers):
    pairs = ({f"{n}.jpg": encoded(image(n), "JPEG"), f"{n}.txt": f"image {n}"} for n in numbers)
    return tar_of({name: content for pair in pairs for name, content in pair.items()})


def coco_folder(root, split, numbers):
    document = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in numbers],
        "annotations": [{"image_id": n, "caption": f"caption {k} of {n}"} for n in numbers for k in range(2)],
    }
    files = {f"{split}/{n}.jpg": encoded(image(n), "JPEG") for n in numbers}
    return put(root, {**files, f"annotations/captions_{split}.json": json.dumps(document)})


def random_batch(config, seed, dtype=torch.float32):
    count, size, rng = config.train.batch_size, config.model.size, torch.Generator().manual_seed(seed)
    images = torch.randint(256, (count, 3, size, size), dtype=torch.uint8, generator=rng)
    noise = torch.randn(count, config.model.noise_dim, generator=rng).to(dtype)
    crops = (torch.rand(2, count, 3, generator=rng) / 10 + torch.tensor([0.8, 0, 0])).to(dtype)
    return Batch(images, tokenize([f"caption {seed} and {i * 7}" for i in range(count)]), noise, *crops)


def random_state(config, frozen):
    generator = randomised(build_generator(config, frozen.text.dim)).state_dict()
    heads = randomised(build_discriminator(config, frozen)).state_dict()
    return {"generator": generator, "ema": generator, "heads": heads}


def tiger(*arguments):
    """A command in this process. A test in which it starts a private Ray is marked `ray`."""
    cli.main([str(argument) for argument in arguments])


def refusal(*arguments):
    with pytest.raises(SystemExit) as ended:
        tiger(*arguments)
    assert isinstance(ended.value.code, str)
    return ended.value.code


def shard(source, out, *flags):
    tiger("shard", source, out, "--size", 64, *flags)
    return out


def run_process(*command, timeout=600, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def wait_until(condition, seconds=120, every=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)
    return result


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def manifest(root):
    return json.loads((root / "manifest.json").read_text())


def reasons(root):
    """Each rejected row's source and reason, once the rows are seen to add up."""
    rows = [json.loads(line) for line in (root / "rejected.jsonl").read_text().splitlines()]
    found = manifest(root)
    assert found["rejected"] == Counter(row["reason"] for row in rows)
    assert found["rows"] == len(stored(root)) + len(rows)
    return {row["source"]: row["reason"] for row in rows}


def stored(root):
    """Each sample's source and captions, in order."""
    shards = Shards(str(root))
    return [(sample.source, sample.captions) for _, sample in sorted(shards.read(range(shards.samples)).items())]


def parquet_of(columns, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


def evaluate(*arguments):
    with redirect_stdout(io.StringIO()) as out:
        tiger("eval", *arguments)
    return json.loads(out.getvalue())
