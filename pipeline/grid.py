"""Lays pictures out under their captions."""

import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

PER_PROMPT = 4
COLUMNS = 3
GAP = 12
LINES = 2


def captioned_grid(captions: Sequence[str], pictures: Sequence[np.ndarray]) -> Image.Image:
    """One strip of pictures for each caption."""
    per_caption, side = len(pictures) // len(captions), min(256, max(128, len(pictures[0])))
    font = ImageFont.load_default(side // 7)
    width, height = per_caption * side + GAP, side + LINES * (side // 7 + 4) + GAP
    sheet = Image.new(
        "RGB", (min(COLUMNS, len(captions)) * width + GAP, -(-len(captions) // COLUMNS) * height + GAP), "#e8e8e8"
    )
    for i, caption in enumerate(captions):
        left, top = GAP + i % COLUMNS * width, GAP + i // COLUMNS * height
        for j in range(per_caption):
            sheet.paste(Image.fromarray(pictures[i * per_caption + j]).resize((side, side)), (left + j * side, top))
        ImageDraw.Draw(sheet).text((left, top + side + 2), _wrap(caption, font, width - GAP), "black", font)
    return sheet


def _wrap(caption: str, font: ImageFont.ImageFont | ImageFont.FreeTypeFont, width: int) -> str:
    """The most characters a line that still fit."""
    for characters in range(width // 6, 4, -1):
        lines = textwrap.wrap(caption[:400], characters, max_lines=LINES, placeholder=" ...")
        if all(font.getlength(line) <= width for line in lines):
            break
    return "\n".join(lines)
