"""Lays images out under their captions."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from . import fonts

PER_PROMPT = 4
GAP = 12
LINES = 2


def captioned_grid(captions: Sequence[str], images: Sequence[np.ndarray], columns: int = 3) -> Image.Image:
    """One strip of images for each caption."""
    per_caption, side = len(images) // len(captions), min(256, max(128, len(images[0])))
    letter = min(side // 7, per_caption * side // 18)
    width, height = per_caption * side + GAP, side + LINES * (letter + 4) + GAP
    sheet = Image.new(
        "RGB", (min(columns, len(captions)) * width + GAP, -(-len(captions) // columns) * height + GAP), "#e8e8e8"
    )
    for i, caption in enumerate(captions):
        left, top = GAP + i % columns * width, GAP + i // columns * height
        for j in range(per_caption):
            sheet.paste(Image.fromarray(images[i * per_caption + j]).resize((side, side)), (left + j * side, top))
        for number, line in enumerate(_wrap(caption, letter, width - GAP)):
            fonts.draw(ImageDraw.Draw(sheet), left, top + side + 2 + number * (letter + 4), line, letter)
    return sheet


def png(image: Image.Image, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def _wrap(caption: str, size: int, width: int) -> list[str]:
    """Breaks a caption into lines, with the most characters a line that still fit."""
    caption, lines = fonts.legible(caption[:400]), []
    for characters in range(width // 6, 4, -1):
        lines = textwrap.wrap(caption, characters)
        lines = lines[: LINES - 1] + [f"{line[:-2]}..." if lines[LINES:] else line for line in lines[LINES - 1 : LINES]]
        if all(fonts.width(line, size) <= width for line in lines):
            break
    return lines
