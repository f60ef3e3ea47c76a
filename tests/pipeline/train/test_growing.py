import numpy as np
import torch

from tests.making import SHORT, image_folder, refusal, tiger
from tiger_gan import Tiger
from tiger_gan.pipeline.runs.run import find_checkpoint


def image_of(model):
    return Tiger.load(model).generate("a red bird")[0]


def test_a_grown_model_starts_from_the_smaller_ones_images_and_trains_its_new_blocks(trained, shards, tmp_path):
    photos, run = image_folder(tmp_path / "photos", 8), tmp_path / "run"
    tiger(
        "finetune",
        trained,
        photos,
        "--min_size",
        64,
        "--run",
        run,
        "--model.size",
        256,
        "--train.steps",
        1,
    )
    first, old = find_checkpoint(run / "checkpoints/00000000"), find_checkpoint(trained)
    small, large = np.asarray(image_of(trained), float), np.asarray(image_of(first.path).reduce(4), float)
    assert large.shape == small.shape
    assert np.abs(large - small)[1:-1, 1:-1].mean() < 0.5 * small.std(axis=(0, 1)).mean()
    assert first.record["sha256"]["heads"] == old.record["sha256"]["heads"]
    new = "blocks.5.deep.0.conv.weight"
    assert not first.tensors("generator")[new].any() and torch.any(find_checkpoint(run).tensors("generator")[new])
    larger = ("--data", shards, "--run", tmp_path / "other", "--train.start_from", trained, "--model.size", 128)
    assert "add --model.grown_from 64" in refusal("train", *SHORT, *larger)
