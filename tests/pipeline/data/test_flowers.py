import gzip

import pytest

from tests.making import encoded, image, put, tar_of
from tiger_gan import TigerError
from tiger_gan.pipeline.data.sources import open_source
from tiger_gan.pipeline.data.sources.flowers import TEST

NAMES = [f"image_{number:05}" for number in range(1, 41)]
IMAGES = {f"jpg/{name}.jpg": encoded(image(n), "JPEG") for n, name in enumerate(NAMES)}
CAPTIONS = {f"text_c10/class_{n % 3:05}/{name}.txt": f"{name} a\r\n\r\n{name} b\r\n" for n, name in enumerate(NAMES)}
PACKED = {"102flowers.tgz": gzip.compress(tar_of(IMAGES)), "cvpr2016_flowers.tar.gz": gzip.compress(tar_of(CAPTIONS))}


def samples(root, **options):
    return [(row.source, row.captions, row.read()) for row in open_source(str(root), **options).rows()]


def test_the_archives_give_the_same_samples_packed_or_not_and_the_splits_share_none(tmp_path):
    packed, unpacked = put(tmp_path / "a", PACKED), put(tmp_path / "b", IMAGES | CAPTIONS)
    train, test = samples(packed), samples(packed, held_out=True)
    assert (train, test) == (samples(unpacked), samples(unpacked, split="test"))
    expected = [(f"jpg/{name}.jpg", (f"{name} a", f"{name} b"), IMAGES[f"jpg/{name}.jpg"]) for name in NAMES]
    assert sorted(train + test) == expected
    assert test and {source[4:-4] for source, *_ in test} == TEST & set(NAMES)


def test_a_missing_or_cut_archive_is_named(tmp_path):
    with pytest.raises(TigerError, match=r"Put 102flowers\.tgz"):
        samples(put(tmp_path / "a", CAPTIONS))
    with pytest.raises(TigerError, match=r"102flowers\.tgz"):
        samples(put(tmp_path / "b", PACKED | {"102flowers.tgz": PACKED["102flowers.tgz"][:9000]}))
