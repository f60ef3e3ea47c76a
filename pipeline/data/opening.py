"""Opens a source as the flags of `tiger shard` say, with its side table."""

from dataclasses import replace
from itertools import islice

from .options import Options
from .recaption import SideTable
from .selection import Selection
from .sources import read_listing
from .sources.locate import locate
from .sources.rows import Source
from .sources.splits import Splitter
from .sources.wanted import Wanted

CHECKED_ROWS = 1000  # among which a column that a flag names must appear


def open_with(path: str, options: Options, ask_hub: bool = True) -> tuple[Source, SideTable | None]:
    wanted = Wanted(
        Splitter(options.split),
        options.caption_column,
        not options.caption_template,
        options.url_column,
        options.file_column,
        options.whole_captions,
        all_fields=bool(options.where or options.caption_template),
    )
    listing, table = locate(path, ask_hub), None
    if not options.captions:
        source = read_listing(listing, wanted)
    else:
        wanted = replace(wanted, side_table=True)
        choice = SideTable.choose_split(options.captions, wanted)
        splitter = Splitter("all") if choice else wanted.splitter  # the table's splits replace the source's own
        source = read_listing(listing, replace(wanted, splitter=splitter, caption_column=None, needs_captions=False))
        table = SideTable.open(options.captions, wanted, source, choice)
        source = replace(source, split=choice.label) if choice else source
    rows = islice(source.rows(), CHECKED_ROWS)
    Selection(options, source.root).check(table.with_columns(rows) if table else rows)
    return source, table
