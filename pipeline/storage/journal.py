"""A file that grows, on any storage, with traffic in proportion to its length.

S3 takes whole objects only. While a journal there grows, its end is kept in parts of a fixed size beside it, as
`NAME.parts/NUMBER`, and only the last part is uploaded again. The parts are joined into the one file whenever they
have grown to a share of it, which keeps them few, and at the end.
"""

from contextlib import suppress

from .. import storage

PART_BYTES = 2**14
FEW_PARTS, GROWTH = 32, 1.125


def _part_path(path: str, number: int) -> str:
    return f"{path}.parts/{number:08d}" if number else path


class Journal:
    def __init__(self, path: str, so_far: bytes = b"") -> None:
        """Replaces what is at `path`. Nothing is read back from S3, where an upload that timed out can land later."""
        self.path, self.data, self.joined = path, bytearray(so_far), len(so_far)
        storage.remove(f"{path}.parts")
        storage.write(path, so_far)

    def append(self, data: bytes) -> None:
        if storage.is_local(self.path):
            with open(self.path, "ab") as file:
                file.write(data)
            return
        first = len(self.data) // PART_BYTES
        end = bytes(self.data[first * PART_BYTES :]) + data
        for number, at in enumerate(range(0, len(end), PART_BYTES), first):
            storage.write(_part_path(self.path, number), end[at : at + PART_BYTES])
        self.data += data
        if len(self.data) > self.joined * GROWTH + FEW_PARTS * PART_BYTES:
            self.join()

    def join(self) -> None:
        """Makes the one file whole. Call it when nothing more is to come."""
        if not storage.is_local(self.path) and len(self.data) > PART_BYTES:
            storage.write(self.path, bytes(self.data))
            storage.remove(f"{self.path}.parts")
            self.joined = len(self.data)


def read(path: str, start: int = 0) -> bytes:
    """A journal from byte `start`, whether it is growing, whole, or left by a killed job. Empty if there is none."""
    size = storage.size(path)
    data = bytearray(storage.read(path, start, size) if size > start else b"")
    with suppress(FileNotFoundError):
        while (at := start + len(data)) >= PART_BYTES:
            if not (more := storage.read(_part_path(path, at // PART_BYTES))[at % PART_BYTES :]):
                break
            data += more
    return bytes(data)
