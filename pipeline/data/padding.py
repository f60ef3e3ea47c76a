"""Finds the bars with which a downloader such as img2dataset pads an image to a square."""

from typing import cast

import numpy as np
from PIL import Image

from .sources.rows import Box

NOISE = 12  # grey levels by which JPEG leaves a bar uneven, on average along a line
BLEED = 2  # pixels of the image that a bar's colour runs into
LEAST_BAR = 4  # pixels, where only the image itself shows the bars
SHARP_EDGE = 0.7  # the share of the image's first and last lines that must then differ from the bars


def content_box(image: Image.Image, original: tuple[int, int] | None, by_sight: bool) -> Box | None:
    """The part between two bars of one flat colour, or None.

    The bars must be where the `original` size puts them. With `by_sight`, they may also be any equal black or white
    ones that end at a straight edge, which an object on a plain background does not have.
    """
    side = image.width
    if side != image.height or side < 16 or not (original or by_sight) or image.has_transparency_data:
        return None
    corners = [cast(tuple[int, ...], image.getpixel((x, y)))[1] for x in (0, side - 1) for y in (0, side - 1)]
    darkest, lightest = min(corners), max(corners)  # in green. Most images are ruled out by these alone
    recorded = original and original[0] != original[1] and lightest - darkest <= 4 * NOISE
    if not (recorded or lightest <= 2 * NOISE or darkest >= 255 - 2 * NOISE):
        return None
    grey = np.asarray(image.convert("L")).astype(np.int16)
    for across, lines in ((True, grey), (False, grey.T)):
        bar = _known_bar(lines, original) if original and (original[0] > original[1]) == across else 0
        bar = bar or (_seen_bar(lines) if by_sight else 0)
        if bar:
            start, end = bar + BLEED, side - bar - BLEED
            return None if start >= end else (0, start, side, end) if across else (start, 0, end, side)
    return None


def _known_bar(lines: np.ndarray, original: tuple[int, int]) -> int:
    """0 if the image was cropped or stretched to a square, and not padded."""
    bar = (len(lines) - round(len(lines) * min(original) / max(original))) // 2
    bars = np.concatenate([lines[:bar], lines[len(lines) - bar :]])
    return bar if bar and np.abs(bars - np.median(bars)).mean() < NOISE / 2 else 0


def _seen_bar(lines: np.ndarray) -> int:
    colour = np.median(lines[0])
    if NOISE < colour < 255 - NOISE or np.abs(lines[[LEAST_BAR - 1, -LEAST_BAR]] - colour).mean() >= NOISE / 2:
        return 0
    distance = np.abs(lines - colour)
    flat = distance.mean(axis=1) < NOISE / 2
    first, last = int(flat.argmin()), int(flat[::-1].argmin())
    if not LEAST_BAR <= first < len(lines) // 2 - BLEED or abs(first - last) > 1:
        return 0
    edges = distance[[first + 1, -last - 2]] > NOISE
    return min(first, last) if edges.mean(axis=1).min() > SHARP_EDGE else 0
