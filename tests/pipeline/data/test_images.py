import io

import numpy as np
import pytest
from cykooz_resizer import Resizer
from PIL import Image, ImageCms, ImageOps

from tests.making import encoded, image
from tiger_gan.pipeline.data.images import BICUBIC, decode, for_shard, square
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


def padded(size, colour="white"):
    photo = Image.fromarray(np.asarray(image(3, size)) // 2 + 60)
    return photo, encoded(ImageOps.pad(photo, (max(size),) * 2, color=colour), "JPEG", quality=95)


@pytest.mark.parametrize("size", [(128, 90), (90, 128), (1024, 700)])
@pytest.mark.parametrize(("colour", "recorded"), [("white", False), ("black", False), ("grey", True)])
def test_padding_is_cut_off(size, colour, recorded):
    photo, data = padded(size, colour)
    found = Image.open(io.BytesIO(for_shard(row(data, original=size if recorded else None), 64, 64)))
    assert found.size != (64, 64)
    assert difference(found, ImageOps.fit(photo, found.size)) < 4


def test_a_square_image_without_bars_is_whole():
    product = Image.new("RGB", (128, 128), "white")
    product.paste(RED, (24, 24))
    assert stored(encoded(product)).size == (64, 64)
    assert decode(row(encoded(image(0, (128, 128))), original=(640, 420))).size == (128, 128)


def test_by_default_no_image_is_enlarged_more_than_twice():
    assert for_shard(row(encoded(image(0, (256, 256)))), 512, None)
    with pytest.raises(Rejected, match="too small"):
        for_shard(row(encoded(image(0, (255, 300)))), 512, None)


@pytest.mark.parametrize("value", [0.4, 102.0])
def test_a_float_tiff_keeps_its_brightness(value):
    assert difference(stored(encoded(Image.new("F", (80, 80), value), "TIFF")), np.full((64, 64, 3), 102)) < 1


def test_a_large_image_is_converted_in_strips_to_the_same_result(monkeypatch):
    clear = image(1, (701, 603)).convert("RGBA")
    clear.putalpha(image(2, clear.size).convert("L"))
    whole = stored(data := encoded(clear, compress_level=0))
    monkeypatch.setattr("tiger_gan.pipeline.data.images.STRIP_PIXELS", 20_000)
    assert decode(row(data), at_least=64).size == (351, 302)
    assert difference(stored(data), whole) < 1.5


@pytest.mark.parametrize("size", [(97, 70), (150, 203), (700, 531)])
@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 2}, {"progressive": True}, {"keep_rgb": True}])
def test_a_jpeg_is_decoded_and_stored_as_pillow_alone_would(size, options):
    noise = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    data = encoded(Image.blend(image(0, size), Image.fromarray(noise), 0.3), "JPEG", **options)
    assert difference(decode(row(data)), Image.open(io.BytesIO(data))) == 0
    (plain := Image.open(io.BytesIO(data))).draft(None, (64, 64))
    Resizer().resize_pil(plain, fitted := Image.new("RGB", stored(data).size), BICUBIC)
    assert difference(stored(data), Image.open(io.BytesIO(encoded(fitted, "JPEG", quality=95)))) == 0
