import io

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from tests.making import encoded, image
from tiger_gan.pipeline.data.images import decode, for_shard, square
from tiger_gan.pipeline.data.sources.rows import Rejected, Row

RED = Image.new("RGB", (80, 80), (200, 30, 30))


def row(data, **options):
    return Row("name", ("a caption",), data, **options)


def stored(data, size=64):
    return Image.open(io.BytesIO(for_shard(row(data), size, 64)))


def difference(a, b):
    return np.abs(np.asarray(a).astype(int) - np.asarray(b)).mean()


def swapped_primaries():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes().replace(b"sRGB", b"odd ")
    return profile.replace(b"rXYZ", b"TEMP").replace(b"bXYZ", b"rXYZ").replace(b"TEMP", b"bXYZ")


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(RED.convert("CMYK"), "JPEG"), (200, 30, 30)),
        (encoded(RED.quantize(), "GIF", save_all=True, append_images=[Image.new("RGB", (80, 80))]), (200, 30, 30)),
        (encoded(RED, "WEBP"), (200, 30, 30)),
        (encoded(RED, icc_profile=swapped_primaries()), (30, 30, 200)),
        (encoded(RED, icc_profile=b"damaged"), (200, 30, 30)),
        (encoded(Image.new("I;16", (80, 80), 100 * 257)), (100, 100, 100)),
        (encoded(Image.new("RGBA", (80, 80), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("LA", (80, 80), (0, 128))), (127, 127, 127)),
        (encoded(RED.quantize(), transparency=0), (255, 255, 255)),
    ],
    ids=["cmyk", "animated", "webp", "profile", "bad profile", "16-bit", "clear", "grey alpha", "clear palette"],
)
def test_colours_are_true_and_transparency_is_white(data, colour):
    assert difference(stored(data), Image.new("RGB", (64, 64), colour)) < 2


def test_exif_rotation_is_applied_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = image(1, (600, 400))
    result = stored(encoded(upright.rotate(90, expand=True), "JPEG", exif=exif))
    assert difference(result, upright.resize((96, 64))) < 3
    assert not result.getexif()


def test_shrinking_is_antialiased():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (500, 250)))
    assert np.asarray(stored(encoded(stripes))).std() < 3


@pytest.mark.parametrize("size", [(300, 200), (70, 100), (64, 64), (500, 90)])
def test_the_fast_resize_is_pillows_bicubic(size, monkeypatch):
    noise = Image.fromarray(np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8))
    data = encoded(noise)
    monkeypatch.setattr(
        Image.Image, "save", lambda self, file, *_, real=Image.Image.save, **__: real(self, file, "PNG")
    )
    found = np.asarray(stored(data))
    assert abs(found.astype(int) - ImageOps.fit(noise, found.shape[1::-1], Image.Resampling.BICUBIC)).max() <= 2


def test_a_panorama_is_cropped_about_its_centre_and_never_padded():
    wide = image(2, (640, 64))
    assert difference(stored(encoded(wide)), wide.crop((272, 0, 368, 64))) < 2


def test_a_reference_image_meets_no_lossy_encoding():
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    assert np.array_equal(square(row(encoded(Image.fromarray(noise))), 64), noise[:, 16:80])


def test_a_box_is_cut_at_the_images_edge():
    assert decode(row(encoded(image(0)), box=(-10, 20, 50, 200))).size == (50, 52)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"<html>Not found</html>", "broken picture"),
        (b"", "broken picture"),
        (encoded(image(0, (400, 400)), "JPEG")[:3000], "broken picture"),
        (encoded(image(0, (63, 400))), "too small"),
        (encoded(Image.new("1", (10_001, 10_000))), "too large"),
        (None, "missing picture"),
    ],
    ids=["html", "empty", "cut", "small", "large", "missing"],
)
def test_unusable_images_are_rejected_with_the_reason(data, reason):
    with pytest.raises(Rejected, match=reason):
        stored(data)
