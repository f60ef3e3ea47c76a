"""A file that grows, on any storage, with traffic in proportion to its length.

S3 takes whole objects only. While a journal there grows, its end is kept beside it in small parts, as
`NAME.parts/NUMBER`, of which only the last is uploaded again. Full parts are gathered into `NAME.blocks/NUMBER`, which
keeps the objects few, and at the end all are joined into the one file.
"""

from contextlib import suppress

from .. import storage

PART_BYTES, BLOCK_BYTES = 2**14, 2**20


def _piece_path(path: str, kind: str, number: int) -> str:
    return f"{path}.{kind}/{number:08d}" if number else path


class Journal:
    def __init__(self, path: str, so_far: bytes = b"") -> None:
        """Replaces what is at `path`. Nothing is read back from S3, where an upload that timed out can land later."""
        self.path, self.data = path, bytearray(so_far)
        self._remove_pieces()
        storage.write(path, so_far)

    def append(self, data: bytes) -> None:
        if storage.is_local(self.path):
            with open(self.path, "ab") as file:
                file.write(data)
            return
        before = len(self.data)
        self.data += data
        try:
            self._upload(before)
        except BaseException:  # the caller may append the same again
            del self.data[before:]
            raise

    def join(self) -> None:
        """Makes the one file whole. Call it when nothing more is to come."""
        if not storage.is_local(self.path) and len(self.data) > PART_BYTES:
            storage.write(self.path, bytes(self.data))
            self._remove_pieces()

    def _upload(self, start: int) -> None:
        gathered = len(self.data) // BLOCK_BYTES * BLOCK_BYTES
        if gathered > start:
            self._write("blocks", BLOCK_BYTES, start, gathered)
            storage.remove(f"{self.path}.parts")
        self._write("parts", PART_BYTES, max(start, gathered), len(self.data))

    def _write(self, kind: str, size: int, start: int, end: int) -> None:
        for at in range(start // size * size, end, size):
            storage.write(_piece_path(self.path, kind, at // size), bytes(self.data[at : at + size]))

    def _remove_pieces(self) -> None:
        storage.remove(f"{self.path}.parts")
        storage.remove(f"{self.path}.blocks")


def read(path: str, start: int = 0) -> bytes:
    """A journal from byte `start`, whether it is growing, whole, or left by a killed job. Empty if there is none."""
    size = storage.size(path)
    data = bytearray(storage.read(path, start, size) if size > start else b"")
    for kind, size in (("blocks", BLOCK_BYTES), ("parts", PART_BYTES)):
        with suppress(FileNotFoundError):
            while (at := start + len(data)) >= size:
                if not (more := storage.read(_piece_path(path, kind, at // size))[at % size :]):
                    break
                data += more
    return bytes(data)
