"""What the user has said about how a source is to be read."""

from dataclasses import dataclass

from .columns import FILE, ID, URL, Columns, Tiers, plain
from .splits import Splitter


@dataclass(frozen=True)
class Wanted:
    splitter: Splitter
    caption_column: str | None = None
    needs_captions: bool = True  # not if a side table or a template brings them
    url_column: str | None = None
    file_column: str | None = None
    whole_captions: bool = False  # a caption file is one caption, however many lines it has
    all_fields: bool = False  # rows keep all their columns, for a filter or a template
    side_table: bool = False  # there is one, so a named column may be its and not the source's

    def columns(self, names: Tiers, usual: str) -> Columns:
        if named := self.url_column or self.file_column:
            names = ((plain(named),), *(names if self.side_table else ()))
        needs_captions = self.needs_captions or bool(self.caption_column)
        return Columns(names, usual, self.caption_column, needs_captions=needs_captions, all_fields=self.all_fields)

    @property
    def file_columns(self) -> Columns:
        return self.columns(FILE + ID, "file_name")

    @property
    def list_columns(self) -> Columns:
        return self.columns(URL + FILE, "url")
