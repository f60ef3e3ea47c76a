"""Lays images out under their captions."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

PER_PROMPT = 4
GAP = 12
LINES = 2


def captioned_grid(captions: Sequence[str], images: Sequence[np.ndarray], columns: int = 3) -> Image.Image:
    """One strip of images for each caption."""
    per_caption, side = len(images) // len(captions), min(256, max(128, len(images[0])))
    letter = min(side // 7, per_caption * side // 18)
    font = ImageFont.load_default(letter)
    width, height = per_caption * side + GAP, side + LINES * (letter + 4) + GAP
    sheet = Image.new(
        "RGB", (min(columns, len(captions)) * width + GAP, -(-len(captions) // columns) * height + GAP), "#e8e8e8"
    )
    for i, caption in enumerate(captions):
        left, top = GAP + i % columns * width, GAP + i // columns * height
        for j in range(per_caption):
            sheet.paste(Image.fromarray(images[i * per_caption + j]).resize((side, side)), (left + j * side, top))
        ImageDraw.Draw(sheet).text((left, top + side + 2), _wrap(caption, font, width - GAP), "black", font)
    return sheet


def png(image: Image.Image, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def _wrap(caption: str, font: ImageFont.ImageFont | ImageFont.FreeTypeFont, width: int) -> str:
    """The most characters a line that still fit."""
    for characters in range(width // 6, 4, -1):
        lines = textwrap.wrap(caption[:400], characters, max_lines=LINES, placeholder=" ...")
        if all(font.getlength(line) <= width for line in lines):
            break
    return "\n".join(lines)
