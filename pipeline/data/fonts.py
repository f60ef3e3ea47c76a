"""Draws text in any script, with DejaVu Sans from matplotlib and the system's fonts for the letters that it lacks."""

import logging
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution
from itertools import groupby

from fontTools.ttLib import TTFont, TTLibError
from PIL import ImageDraw, ImageFont

log = logging.getLogger(__name__)
# Found without importing matplotlib, which would write into the home folder.
MAIN = str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"))


def legible(text: str) -> str:
    """Spells out the code point of a letter that no font has, which would otherwise be an empty box."""
    if lacking := {letter for letter in text if not _file_for(letter)}:
        _warn_once()
    return "".join(f"[U+{ord(letter):04X}]" if letter in lacking else letter for letter in text)


def width(line: str, size: int) -> float:
    return sum(font.getlength(run) for font, run in _runs(line, size))


def draw(canvas: ImageDraw.ImageDraw, left: float, top: int, line: str, size: int) -> None:
    for font, run in _runs(line, size):
        canvas.text((left, top + size), run, "black", font, anchor="ls")
        left += font.getlength(run)


def _runs(line: str, size: int) -> list[tuple[ImageFont.FreeTypeFont, str]]:
    return [(_font(file or MAIN, size), "".join(run)) for file, run in groupby(line, _file_for)]


@cache
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@cache
def _file_for(letter: str) -> str | None:
    if letter.isspace() or ord(letter) in _letters(MAIN):
        return MAIN
    return next((file for file in _system_fonts() if ord(letter) in _letters(file)), None)


@cache
def _system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    return sorted(findSystemFonts(), key=lambda file: ("Sans" not in file, "Regular" not in file, file))


@cache
def _letters(file: str) -> frozenset[int]:
    """None of a font that cannot be read, or that has only fixed sizes, as colour emoji fonts do."""
    with suppress(TTLibError, OSError, KeyError), open(file, "rb") as stream:
        ImageFont.truetype(file, 17)
        return frozenset(TTFont(stream, fontNumber=0, lazy=True).getBestCmap() or ())
    return frozenset()


@cache
def _warn_once() -> None:
    log.warning(
        "No font here has all of the captions' letters. Install fonts-noto-core and fonts-noto-cjk to see them."
    )
