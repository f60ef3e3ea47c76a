"""Applies the user's choices to a row: the caption template, the `--where` filter and the held-out share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from ..errors import TigerError
from . import images, where
from .options import Options
from .sources.columns import Fields, listed, plain
from .sources.rows import FILTERED, Rejected, Row, short_hash

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
BUILT_IN = ("folder", "name", "caption", *where.SIZES)


@dataclass(frozen=True)
class Selection:
    options: Options
    root: str  # of the source; `{folder}` for the images directly in it

    def check(self, rows: Iterable[Row]) -> None:
        """Refuses a column that none of these rows has."""
        named = dict.fromkeys(PLACEHOLDER.findall(self.options.caption_template or ""), "--caption_template")
        named |= dict.fromkeys(where.compiled(self.options.where).names if self.options.where else (), "--where")
        known = dict.fromkeys(BUILT_IN[:3])
        unknown = [
            name for name, flag in named.items() if plain(name) not in (BUILT_IN if flag == "--where" else known)
        ]
        for row in rows if unknown else ():
            known |= row.fields or {}
            if not (unknown := [name for name in unknown if plain(name) not in known]):
                break
        if unknown:
            raise TigerError(
                f"{named[unknown[0]]} names `{unknown[0]}`, and the source has the columns {listed(known)}. "
                "Correct the name. In --where, text goes in 'single quotes'."
            )

    def before_reading(self, row: Row) -> Row:
        """What needs no image is done first, so that a row that is filtered out is never downloaded."""
        if self.options.caption_template and not row.fault:
            row = replace(row, captions=self._filled(self.options.caption_template, row))
        if self.options.where and not row.fault and not self._needs_image(row):
            return row if where.compiled(self.options.where).holds(self._fields(row)) else replace(row, fault=FILTERED)
        return row

    def check_size(self, row: Row) -> None:
        """Rejects a row whose image is of a size that the filter does not take."""
        if self.options.where and self._needs_image(row):
            size = dict(zip(where.SIZES, images.visible_size(row), strict=True))
            if not where.compiled(self.options.where).holds(self._fields(row) | size):
                raise Rejected(FILTERED)

    def is_held_out(self, data: bytes) -> bool:
        """Goes by the file's content, so that copies of an image are all on one side."""
        return bool(self.options.hold_out and short_hash(data) < self.options.hold_out * 2**64)

    def _needs_image(self, row: Row) -> bool:
        used = where.compiled(self.options.where).columns
        return any(size in used and (row.fields or {}).get(size) in (None, "") for size in where.SIZES)

    def _fields(self, row: Row) -> Fields:
        path = PurePosixPath(row.key or "")
        folder = (path.parent.name or PurePosixPath(self.root).name).removesuffix(".zip")
        caption = row.captions[0] if row.captions else None
        return {"folder": folder, "name": path.stem, "caption": caption} | (row.fields or {})

    def _filled(self, template: str, row: Row) -> tuple[str, ...]:
        """A template with `{caption}` rewrites each caption. Any other is for the images that have none."""
        names = list(map(plain, PLACEHOLDER.findall(template)))
        if row.captions and "caption" not in names:
            return row.captions
        fields = self._fields(row)
        for key in {"folder", "name"} - (row.fields or {}).keys():  # `10_red_rose` and `001.Red_rose` are `red rose`
            fields[key] = re.sub(r"^\d+[._](?=\D)", "", fields[key]).replace("_", " ")
        if any(fields.get(name) in (None, "") for name in names):
            return ()
        values = [fields | {"caption": caption} for caption in row.captions or ("",)]
        return tuple(_substituted(template, value) for value in values)


def _substituted(template: str, fields: Fields) -> str:
    return PLACEHOLDER.sub(lambda match: str(fields[plain(match[1])]), template)
