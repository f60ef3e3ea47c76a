"""A row's image as a person sees it: upright, in sRGB, with transparency on white."""

import io
import warnings
from contextlib import suppress

import numpy as np
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image, ImageCms, ImageOps

from .sources.rows import Rejected, Row

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")  # Pillow would hand some others to outside programs
MAX_PIXELS = 100_000_000
MAX_ASPECT = 1.5  # of a stored image; training crops a square from anywhere in it
QUALITY = 95
Image.core.set_blocks_max(4)  # fresh memory for each image would cost a fifth of its time, in page faults
# Pillow's antialiased bicubic about the centre, in vector instructions: five times as fast.
BICUBIC = ResizeOptions(ResizeAlg.convolution(FilterType.catmull_rom), fit_into_destination=True)
# About the size, which is checked here, and odd EXIF. (`catch_warnings` is not safe on threads.)
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")


def decode(row: Row, min_size: int = 1, at_least: int | None = None) -> Image.Image:
    """With `at_least`, a large JPEG may be decoded smaller, which is much faster, but never below that size."""
    data = row.read()
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Rejected("too large")
        if row.box:
            left, top, right, bottom = row.box
            image = image.crop((max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)))
        if min(image.size) < min_size:
            raise Rejected("too small")
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _srgb(image)
    except Image.DecompressionBombError:
        raise Rejected("too large") from None
    except (Rejected, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise many kinds
        raise Rejected("broken picture") from None


def _srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and b"sRGB" not in profile:
        with suppress(ImageCms.PyCMSError):  # a damaged profile, or one for grey: browsers ignore it too
            target = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), target, outputMode="RGB") or image
    if image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def for_shard(row: Row, size: int, min_size: int) -> bytes:
    """A JPEG whose shorter side is `size`."""
    image = decode(row, min_size, at_least=size)
    width, height = (round(size * min(side / min(image.size), MAX_ASPECT)) for side in image.size)
    fitted, file = Image.new("RGB", (width, height), None), io.BytesIO()
    Resizer().resize_pil(image, fitted, BICUBIC)
    fitted.save(file, "JPEG", quality=QUALITY)
    return file.getvalue()


def square(row: Row, size: int) -> np.ndarray:
    """The centre, Lanczos-resized, as (size, size, 3) bytes: a reference image for scoring."""
    return np.asarray(ImageOps.fit(decode(row), (size, size), Image.Resampling.LANCZOS))
