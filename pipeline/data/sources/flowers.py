"""Oxford's flowers: `jpg/` of `102flowers.tgz` and `text_c10/` of Reed et al.'s archive, packed or unpacked."""

import re
import tarfile
from collections.abc import Iterator
from dataclasses import replace

from ...errors import TigerError
from ...storage import streams
from . import text
from .rows import MAX_BYTES, Listing, Row, Source, in_parts, real_captions, short_hash
from .wanted import Wanted

ARCHIVES = re.compile(r"(102flowers|cvpr2016_flowers)\.(tgz|tar\.gz|tar)")
IMAGE = re.compile(r"(?:.*/)?jpg/(image_\d{5})\.jpg")
CAPTIONS = re.compile(r"(?:.*/)?text_c10/class_\d+/(image_\d{5})\.txt")
# Papers split these images in several ways, and the archives' images carry no split. This one is ours.
TEST = frozenset(sorted((f"image_{number:05}" for number in range(1, 8190)), key=short_hash)[:1000])


def find(listing: Listing, wanted: Wanted) -> Source | None:
    archives = [name for name in listing.sizes if ARCHIVES.fullmatch(name)]
    if not any(name.startswith("cvpr") for name in archives) and not any(map(CAPTIONS.fullmatch, listing.sizes)):
        return None
    images, captions = {}, {}
    for file in _files(listing, archives):
        if match := IMAGE.fullmatch(file.source):
            images[match[1]] = file
        elif (match := CAPTIONS.fullmatch(file.source)) and isinstance(content := file.loaded().image, bytes):
            captions[match[1]] = real_captions(text.decoded(content, file.source).splitlines())
    if not images:
        raise TigerError(f"{listing.root} has the flowers' captions but no images. Put 102flowers.tgz there.")
    names = sorted(images.keys() | captions.keys())
    splits = {name: "test" if name in TEST else "train" for name in names}
    choice = wanted.splitter.choose(splits.values(), listing.root, "rows")
    rows = (
        replace(images.get(name, Row("", (), None)), source=path, key=path, captions=captions.get(name, ()))
        for name in names
        if splits[name] in choice.taken and (path := f"jpg/{name}.jpg")
    )
    return Source("oxford-flowers", choice.label, in_parts(rows), left_out=choice.left_out)


def _files(listing: Listing, archives: list[str]) -> Iterator[Row]:
    """The folder's files and then the archives', which are read into memory: the images are 330 MB."""
    yield from (listing.row(name, ()) for name in listing.sizes)
    for path in map(listing.path, archives):
        try:
            with streams.unpacked(path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
                for member in archive:
                    wanted = member.isfile() and (IMAGE.fullmatch(member.name) or CAPTIONS.fullmatch(member.name))
                    if wanted and member.size <= MAX_BYTES and (content := archive.extractfile(member)):
                        yield Row(member.name, (), content.read(), member.size)
        except tarfile.TarError as error:
            raise streams.cut_short(path, error) from None
