"""Opens Parquet and Arrow files behind one interface."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from ...storage import streams

PARQUET, ARROW_FILE, ARROW_STREAM = MAGICS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


class Parquet:
    def __init__(self, file: BinaryIO) -> None:
        import pyarrow.parquet

        self.file = pyarrow.parquet.ParquetFile(file, buffer_size=streams.BUFFER, pre_buffer=False)
        self.schema = self.file.schema_arrow

    def group_sizes(self) -> list[int]:
        return [self.file.metadata.row_group(group).num_rows for group in range(self.file.num_row_groups)]

    def batches(self, columns: list[str], size: int, groups: Sequence[int] | None = None) -> Iterator[Any]:
        return self.file.iter_batches(size, groups, columns, use_threads=False)


class Arrow:
    """An Arrow file, as `datasets.save_to_disk` writes them. It counts as one row group."""

    def __init__(self, file: BinaryIO, start: int) -> None:
        self.file, self.start = file, start
        self.schema = self._stream().schema

    def _stream(self) -> Any:
        import pyarrow.ipc

        self.file.seek(self.start)
        return pyarrow.ipc.open_stream(self.file)

    def group_sizes(self) -> list[int]:
        return [sum(len(batch) for batch in self._stream())]

    def batches(self, columns: list[str], size: int, groups: Sequence[int] | None = None) -> Iterator[Any]:
        for batch in self._stream():
            yield from (batch.select(columns).slice(start, size) for start in range(0, len(batch), size))


@contextmanager
def opened(file: BinaryIO, path: str) -> Iterator[Parquet | Arrow]:
    import pyarrow

    start = file.read(8)
    try:
        yield Parquet(file) if start.startswith(PARQUET) else Arrow(file, 8 if start.startswith(ARROW_FILE) else 0)
    except (pyarrow.ArrowInvalid, pyarrow.ArrowIOError) as error:
        raise streams.cut_short(path, error) from None
