"""Reads zip archives in place, as folders."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ...errors import TigerError
from ...storage import streams


class Zips(ExitStack):
    """Keeps each archive open, since opening one reads its whole directory."""

    def __init__(self) -> None:
        super().__init__()
        self.archives: dict[str, zipfile.ZipFile] = {}

    def sizes(self, path: str) -> dict[str, int]:
        with _checked(path):
            return {info.filename: info.file_size for info in self._archive(path).infolist() if not info.is_dir()}

    def read(self, path: str, name: str) -> bytes:
        with _checked(path):
            return self._archive(path).read(name)

    def _archive(self, path: str) -> zipfile.ZipFile:
        if path not in self.archives:
            self.callback(self.archives.pop, path, None)
            self.archives[path] = zipfile.ZipFile(self.enter_context(streams.reading(path, 2**18)))
        return self.archives[path]


@contextmanager
def _checked(path: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise streams.cut_short(path, error) from None
    except RuntimeError as error:  # a password, or an unknown compression
        raise TigerError(f"{path} cannot be read ({error}). Unpack it, and name the folder.") from None
