"""`--hold_out`: the share of a source that sharding leaves out, as a source to score on."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from ..errors import TigerError
from .opening import open_with
from .options import Options
from .parts import loaded
from .recaption import Lookup
from .selection import Selection
from .sources.rows import Part, Rejected, Row, Source


def held_out_share(path: str, options: Options) -> Source:
    source, table = open_with(path, options)
    if source.downloads:
        raise TigerError("--hold_out needs images, not URLs. Fetch them with `tiger shard`, and give --eval_source.")
    lookup, selection = table.build(None) if table else None, Selection(options, source.root)
    parts = [_Share(part, lookup, selection) for part in source.parts]
    return replace(source, split=f"{100 * (options.hold_out or 0):g}% held out", parts=parts)


@dataclass(frozen=True)
class _Share:
    part: Part
    lookup: Lookup | None
    selection: Selection

    def rows(self) -> Iterator[Row]:
        rows = loaded(self.part.rows())
        rows = (row for row in rows if isinstance(row.image, bytes) and self.selection.is_held_out(row.image))
        for row in map(self.selection.before_reading, self.lookup.apply(rows) if self.lookup else rows):
            with suppress(Rejected):
                row.check()
                self.selection.check_size(row)
                yield row

    def count(self) -> int:
        return sum(1 for _ in self.rows())

    def files(self) -> list[str]:
        return self.part.files()

    def digest(self) -> str:
        return f"{self.part.digest()}-{self.selection.options.hold_out}"
