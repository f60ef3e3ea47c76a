import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import psutil
import pytest
import s3fs
import simplejpeg
import torch
import torch.nn.functional as F
from PIL import Image

from tests.forking import exit_codes, fork
from tests.making import contents, encoded, image, put, sample_tar, shard, wait_until
from tests.web import cutting_proxy
from tiger_gan import TigerError
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data import loader
from tiger_gan.pipeline.data.loader import batches
from tiger_gan.pipeline.data.shards import Shards
from tiger_gan.pipeline.data.tokens import tokenize


def config(*flags):
    return load_config("tiny", ["--train.group_size=4", "--train.crop=0.85", *flags])


def steps(root, start, count, world_size=1, settings=None):
    """Each step's global batch, put together from all the ranks."""
    loaders = [batches(Shards(str(root)), settings or config(), start, rank, world_size) for rank in range(world_size)]
    for parts in islice(zip(*loaders, strict=True), count):
        padded = [p._replace(tokens=torch.nn.functional.pad(p.tokens, (0, 77 - p.tokens.shape[1]))) for p in parts]
        yield type(parts[0])(*(torch.cat(tensors) for tensors in zip(*padded, strict=True)))


def key(tokens):
    return tuple(tokens[tokens > 0].tolist())


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_any_world_size_resumes_on_the_unbroken_runs_batches(shards, world_size):
    for found, expected in zip(steps(shards, 3, 4, world_size), list(steps(shards, 0, 7))[3:], strict=True):
        assert all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))


@pytest.mark.ray
def test_an_index_too_large_to_hold_gives_the_same_samples(tmp_path, monkeypatch):
    tars = {"a.tar": sample_tar(range(3)), "b.tar": sample_tar(range(3, 12))}
    root, numbers = str(shard(put(tmp_path / "in", tars), tmp_path / "out")), [11, 0, 2, 3, 4, 7, 2]
    held = Shards(root).read(numbers)
    assert [held[number].captions[0] for number in numbers] == [f"image {number}" for number in numbers]
    monkeypatch.setattr("tiger_gan.pipeline.data.shards.INDEX_HELD", 0)
    assert Shards(root).read(numbers) == held


def test_noise_and_crops_differ_across_ranks_and_steps(shards):
    all_steps = list(steps(shards, 0, 4, world_size=4))
    noise = torch.cat([batch.noise for batch in all_steps])
    crops = torch.cat([crops for batch in all_steps for crops in (batch.real_crops, batch.fake_crops)])
    assert len(noise.unique(dim=0)) == 64
    assert float(noise.std()) == pytest.approx(1, abs=0.05)
    assert len(crops.unique(dim=0)) == 128
    assert crops[:, 0].min() >= 0.85
    assert crops.min() >= 0
    assert (crops[:, 1:] + crops[:, :1]).max() <= 1


@pytest.mark.ray
def test_uneven_shards_give_each_sample_once_an_epoch(tmp_path):
    tars = {"a.tar": sample_tar([0]), "b.tar": sample_tar(range(1, 8)), "c.tar": sample_tar(range(8, 112))}
    root = shard(put(tmp_path / "in", tars), tmp_path / "out")
    seen = [key(tokens) for batch in steps(root, 7, 7, world_size=4) for tokens in batch.tokens]
    assert sorted(seen) == sorted(key(tokenize([f"image {n}"])[0]) for n in range(112))


def test_each_image_comes_with_one_of_its_own_captions_cropped_and_flipped_at_random(shards):
    texts = {
        key(tokenize([f"{words} {n}"])[0]): (n, words)
        for n in range(40)
        for words in ("image", "the image with number")
    }
    choices = []
    for batch in steps(shards, 0, 2):
        for pixels, tokens in zip(batch.images.permute(0, 2, 3, 1).numpy(), batch.tokens, strict=True):
            number, words = texts[key(tokens)]
            whole = np.asarray(image(number).resize((85, 64))).astype(int)
            errors = {
                (x, way): abs(whole[:, x : x + 64][:, ::way] - pixels).mean() for x in range(22) for way in (1, -1)
            }
            assert min(errors.values()) < 3
            choices.append((words, *min(errors, key=errors.get)))
    wordings, places, ways = (set(column) for column in zip(*choices, strict=True))
    assert (len(wordings), ways) == (2, {1, -1})
    assert len(places) > 8


def test_larger_shards_are_shrunk_to_the_model(images, shards, tmp_path):
    large = shard(images, tmp_path / "large", "--size", 192, "--min_size", 64)
    (found,), (expected,) = steps(large, 0, 1), steps(shards, 0, 1)
    assert (found.images.float() - expected.images).abs().mean() < 4


@pytest.mark.parametrize("shape", [(64, 64), (96, 64), (64, 96), (150, 100), (100, 150), (128, 128)])
def test_an_images_pixels_are_those_of_torchs_crop_resize_and_flip(shape):
    jpg = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)), "JPEG")
    image, side = torch.from_numpy(simplejpeg.decode_jpeg(jpg)).permute(2, 0, 1), min(shape)
    top, left = (int(0.7 * (length - side + 1)) for length in shape)
    expected = image[:, top : top + side, left : left + side]
    if side != 64:
        expected = F.interpolate(expected[None], 64, mode="bicubic", antialias=True)[0]
    assert np.array_equal(loader._square(jpg, 64, 0.7, False), expected.permute(1, 2, 0))
    assert np.array_equal(loader._square(jpg, 64, 0.7, True), expected.flip(-1).permute(1, 2, 0))


def test_batches_are_the_same_on_any_number_of_cores(shards, monkeypatch):
    monkeypatch.setattr(loader, "cores", lambda: 1)
    expected = list(steps(shards, 0, 3))
    monkeypatch.setattr(loader, "cores", lambda: 3)
    for found, batch in zip(steps(shards, 0, 3), expected, strict=True):
        assert all(torch.equal(a, b) for a, b in zip(found, batch, strict=True))


def _load_beside_a_wide_team(root):
    torch.set_num_threads(32)  # as on a large node, under a launcher that sets no OMP_NUM_THREADS
    before = psutil.Process().num_threads()
    running = batches(Shards(root), config("--model.size=256"), 0)
    next(running)
    assert psutil.Process().num_threads() - before <= 2 + loader.MAX_DECODERS
    with ThreadPoolExecutor(1) as later:
        assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (32, 32)


def test_the_loader_opens_no_openmp_team_and_leaves_the_trainers_alone(images, tmp_path):
    root = shard(images, tmp_path / "large", "--size", 288, "--min_size", 64)
    assert exit_codes([fork(_load_beside_a_wide_team, str(root))]) == [0]


def test_a_dropped_loader_leaves_no_threads(shards):
    before = set(threading.enumerate())
    next(batches(Shards(str(shards)), config(), 0))
    wait_until(lambda: set(threading.enumerate()) <= before, 20)


def test_a_flipped_bit_stops_the_run_and_names_the_shard(shards, tmp_path):
    root = shutil.copytree(shards, tmp_path / "copy")
    data = bytearray((root / "000000.tar").read_bytes())
    data[1500] ^= 1
    (root / "000000.tar").write_bytes(data)
    with pytest.raises(TigerError, match=r"000000\.tar is damaged"):
        list(steps(root, 0, 8))


def test_many_streams_on_one_rank_cross_windows_as_they_do_on_many(shards, monkeypatch):
    monkeypatch.setattr("tiger_gan.pipeline.data.order.WINDOW", 4)
    settings = config("--train.group_size=2", "--train.batch_size=12")
    for found, expected in zip(steps(shards, 1, 7, 1, settings), steps(shards, 1, 7, 6, settings), strict=True):
        assert all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))


def test_s3_streams_that_end_early_are_read_again(shards, s3_server, bucket, monkeypatch):
    for name, data in contents(shards).items():
        storage.write(f"{bucket}/{name}", data)
    cuts, settings = [20_000, 10_000], config()
    with cutting_proxy(s3_server.ports[0], cuts) as url:
        through = s3fs.S3FileSystem(endpoint_url=url, use_listings_cache=False)
        monkeypatch.setattr(storage, "filesystem", lambda *_: through)
        (found,) = steps(bucket, 0, 1, settings=settings)
    monkeypatch.undo()
    assert cuts == []
    assert torch.equal(found.images, next(steps(shards, 0, 1)).images)
