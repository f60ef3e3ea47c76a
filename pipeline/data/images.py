"""Decodes a row's image: upright, in sRGB, with transparency on white and padding cut off."""

import io
import threading
import warnings
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
import simplejpeg
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import ExifTags, Image, ImageCms, ImageOps, JpegImagePlugin

from .options import default_min_size
from .padding import content_box
from .sources.rows import Rejected, Row

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")  # Pillow would hand some others to outside programs
MAX_PIXELS = 100_000_000
STRIP_PIXELS = 4_000_000  # a larger image is converted and shrunk in strips of this size, to save memory
MAX_ASPECT = 1.5  # of a stored image; training crops a square from anywhere in it
QUALITY = 95
Image.core.set_blocks_max(4)  # fresh memory for each image would cost a fifth of its time, in page faults
# Pillow's antialiased bicubic about the centre, in vector instructions: five times as fast.
BICUBIC = ResizeOptions(ResizeAlg.convolution(FilterType.catmull_rom), fit_into_destination=True)
# About the size, which is checked here, and odd EXIF. (`catch_warnings` is not safe on threads.)
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.resizer = Resizer()  # which keeps its buffer for the next image


_scratch = _Scratch()


def decode(row: Row, min_size: int = 1, at_least: int | None = None, by_sight: bool = False) -> Image.Image:
    """With `at_least`, a large image may be decoded smaller, which is much faster, but never below that size.
    It may then also keep its colour profile, which costs less to apply after resizing.

    Padding is cut off where the row records it, and with `by_sight` also where only the image shows it.
    """
    data = row.read()
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_formats(data))
        if image.width * image.height > MAX_PIXELS:
            raise Rejected("too large")
        if row.box:
            left, top, right, bottom = row.box
            image = image.crop((max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)))
        if (full := min(image.size)) < min_size:
            raise Rejected("too small")
        if at_least:
            image.draft(None, (at_least, at_least))
        _load(image, data)
        ImageOps.exif_transpose(image, in_place=True)
        by_sight = by_sight and not row.box and not image.has_transparency_data
        image = _shrunk_srgb(_eight_bit(image), at_least)
        if not (box := content_box(image, row.original, by_sight)):
            return image
        if image.width < full:  # what is left needs all of its pixels
            return decode(row, min_size, None, by_sight)
        if min((image := image.crop(box)).size) < min_size:
            raise Rejected("too small")
        return image
    except Image.DecompressionBombError:
        raise Rejected("too large") from None
    except (Rejected, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise many kinds
        raise Rejected("broken picture") from None


def visible_size(row: Row) -> tuple[int, int]:
    """The width and height of the upright image without its padding. Only a square one has to be decoded."""
    data = row.read()
    with suppress(Exception):  # `decode` gives the reason
        image = Image.open(io.BytesIO(data), formats=_formats(data))
        if image.width != image.height and not row.box:
            turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            return (image.height, image.width) if turned else image.size
    return decode(row, by_sight=True).size


def _load(image: Image.Image, data: bytes) -> None:
    """Decodes a colour JPEG straight into the image's memory, which Pillow would first clear and then copy into."""
    if isinstance(image, JpegImagePlugin.JpegImageFile) and image.mode == "RGB":
        with suppress(ValueError):  # Pillow decides about a file with any flaw
            pixels = simplejpeg.decode_jpeg(data, "RGBX", min_width=image.width, min_height=image.height)
            if pixels.shape[1::-1] == image.size:
                image.im, image.tile = Image.core.map_buffer(pixels, image.size, "raw", 0, ("RGB", 0, 1)), []
    image.load()


def _formats(data: bytes) -> tuple[str, ...]:
    return _with_heif() if data[4:8] == b"ftyp" else FORMATS


@cache
def _with_heif() -> tuple[str, ...]:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return (*FORMATS, "HEIF")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales 16-bit and floating-point grey, which `convert` would clip to white or to black."""
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode != "F":
        return image
    values = np.asarray(image)
    if not -0.1 < values.min() <= values.max() < 256:  # a depth map or a measurement, in units of its own
        raise Rejected("unsupported format")
    return Image.fromarray((values * (255 if values.max() < 1.1 else 1)).clip(0, 255).round().astype(np.uint8))


def _shrunk_srgb(image: Image.Image, at_least: int | None) -> Image.Image:
    factor = min(image.size) // (4 * at_least) if at_least else 1
    if factor < 2 or image.width * image.height < 4 * STRIP_PIXELS:
        plain = at_least and image.mode == "RGB" and not image.has_transparency_data
        return image if plain else _srgb(image)
    small = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    lines = factor * max(1, STRIP_PIXELS // image.width // factor)
    for top in range(0, image.height, lines):
        strip = image.crop((0, top, image.width, min(top + lines, image.height)))
        small.paste(_srgb(strip).reduce(factor), (0, top // factor))
    return small


def _srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and b"sRGB" not in profile:
        with suppress(ImageCms.PyCMSError):  # a damaged profile, or one for grey: browsers ignore it too
            image = ImageCms.applyTransform(image, _transform(profile, image.mode)) or image
    if image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


@lru_cache(32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    """Building one takes longer than applying it. Without its own cache of pixels, threads can share it."""
    source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)


def for_shard(row: Row, size: int, min_size: int | None, unpad: bool = True) -> bytes:
    """A JPEG whose shorter side is `size`."""
    image = decode(row, min_size or default_min_size(size), size, by_sight=unpad)
    width, height = (round(size * min(side / min(image.size), MAX_ASPECT)) for side in image.size)
    fitted, file = Image.new("RGB", (width, height), None), io.BytesIO()
    _scratch.resizer.resize_pil(image, fitted, BICUBIC)
    fitted.info["icc_profile"] = image.info.get("icc_profile")
    _srgb(fitted).save(file, "JPEG", quality=QUALITY)
    return file.getvalue()


def square(row: Row, size: int) -> np.ndarray:
    """The centre in whole pixels, as torchvision crops it, and then Lanczos-resized: (size, size, 3) bytes."""
    side = min((image := decode(row)).size)
    left, top = (round((length - side) / 2) for length in image.size)
    return np.asarray(image.crop((left, top, left + side, top + side)).resize((size, size), Image.Resampling.LANCZOS))
