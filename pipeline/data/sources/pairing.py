"""Pairs images with their caption files by name alone, in a folder or an archive and in any order."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .rows import IMAGE_SUFFIXES, UNREAD_SUFFIXES, suffix

TEXT_SUFFIXES = ("txt", "caption", "captions", "cap", "text")  # in the order of preference
NO_SAMPLE = re.compile(r"(readme|licen[cs]e|credits?|classes|notes?|requirements|metadata)\b", re.IGNORECASE)


def is_image(name: str) -> bool:
    return suffix(name) in IMAGE_SUFFIXES or suffix(name) in UNREAD_SUFFIXES


def normal(name: str) -> str:
    """One spelling of a path, whichever system wrote it. macOS stores an accent apart from its letter."""
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def _without_roles(path: str) -> str:
    """`s0.input` and `s0.outputs` are parts of `s0`, as in webdataset. `img.1` and `img.2` are two samples."""
    return re.sub(r"(\.[a-z_]+)+$", "", path.casefold())


# Ever looser keys, from a path without its suffix. The later ones are for captions in a folder of their own.
SAME_FOLDER: tuple[Callable[[str], str], ...] = (str.casefold, _without_roles)
OTHER_FOLDER: tuple[Callable[[str], str], ...] = (
    lambda path: path.partition("/")[2],
    lambda path: "/".join(path.split("/")[:-2] + path.split("/")[-1:]),
    lambda path: "/".join(path.split("/")[-2:]),
    posixpath.basename,
)


@dataclass
class Pairs:
    """Files are given by their places in the list of names."""

    images: list[int]
    sidecars: dict[int, list[int]] = field(default_factory=dict)  # each image's caption and JSON files
    ambiguous: set[int] = field(default_factory=set)  # images whose caption file could as well be another's
    contested: set[int] = field(default_factory=set)  # those caption files
    distant: set[int] = field(default_factory=set)  # images whose caption files are in another folder
    orphans: list[int] = field(default_factory=list)  # caption files that lack their image


def pair(given: Sequence[str]) -> Pairs:
    names = list(map(normal, given))
    pairs = Pairs([i for i, name in enumerate(names) if is_image(name)])
    free = {i for i, name in enumerate(names) if suffix(name) in (*TEXT_SUFFIXES, "json")}
    _pair_exactly(names, pairs, free)
    for key in SAME_FOLDER:
        _pair_loosely(names, pairs, free, free, key)
    with_images = {posixpath.dirname(names[i]) for i in pairs.images}
    near = set(pairs.sidecars)
    for key in OTHER_FOLDER:
        _pair_loosely(names, pairs, free, {i for i in free if posixpath.dirname(names[i]) not in with_images}, key)
    pairs.distant = pairs.sidecars.keys() - near
    pairs.ambiguous -= pairs.sidecars.keys()
    used = {(posixpath.dirname(names[i]), suffix(names[i])) for found in pairs.sidecars.values() for i in found}
    pairs.orphans = [
        i
        for i in sorted(free - pairs.contested)
        if ((posixpath.dirname(names[i]), suffix(names[i])) in used or not pairs.images)
        and not NO_SAMPLE.match(posixpath.basename(names[i]))
    ]
    return pairs


def _pair_exactly(names: list[str], pairs: Pairs, free: set[int]) -> None:
    """`a.txt` or `a.jpg.txt` for `a.jpg`. Where a tar repeats a name, each image gets the caption of its turn."""
    by_stem, turns = defaultdict(list), Counter[str]()
    for i in sorted(free):
        by_stem[stem(names[i])].append(i)
    copies = Counter(names[i] for i in pairs.images)
    for image in pairs.images:
        name, by_name = names[image], defaultdict(list)
        found = by_stem.get(name, []) + by_stem.get(stem(name), [])
        for i in found:
            by_name[names[i]].append(i)
        if any(len(same) != copies[name] for same in by_name.values()):
            pairs.ambiguous.add(image)
        elif found:
            pairs.sidecars[image] = [same[turns[name]] for same in by_name.values()]
        turns[name] += 1
        free.difference_update(found)


def _pair_loosely(names: list[str], pairs: Pairs, free: set[int], usable: set[int], key: Callable[[str], str]) -> None:
    """Gives caption files to the image with their key, if no other image has that key."""
    if not usable:
        return
    owners, found = defaultdict(list), defaultdict(list)
    for image in pairs.images:
        owners[key(stem(names[image]))].append(image)
    for i in sorted(usable):
        path = stem(names[i])
        found[key(stem(path) if is_image(path) else path)].append(i)
    for shared in filter(None, found.keys() & owners.keys()):
        image, *others = owners[shared]
        if others:
            pairs.ambiguous.update(owners[shared])
            pairs.contested.update(found[shared])
            continue
        has = {suffix(names[i]) == "json" for i in pairs.sidecars.get(image, ())}
        if new := [i for i in found[shared] if (suffix(names[i]) == "json") not in has]:
            pairs.sidecars.setdefault(image, []).extend(new)
        free.difference_update(found[shared])
