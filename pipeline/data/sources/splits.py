"""Finds a source's splits and chooses one, so that training and test images are never mixed unasked."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from ...errors import TigerError
from .columns import SPLIT, Fields

TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing")
_NAME = re.compile(rf"({'|'.join(TRAINING + HELD_OUT)})(\d{{4}})?")
OUTSIDE = "other"  # the split of files that are in none


def is_held_out(split: str) -> bool:
    return split.rstrip("0123456789") in HELD_OUT


@lru_cache(4096)
def _mention(component: str) -> tuple[str, tuple[str, ...]] | None:
    """The split that a file's or folder's name mentions, and the name's other words without numbers."""
    if not _NAME.search(component.lower()):
        return None
    words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", component).lower())
    split = next(filter(_NAME.fullmatch, words), None)
    return (split, tuple(word for word in words if word != split and word.isalpha())) if split else None


def splits_by_name(names: Iterable[str], images: bool) -> tuple[dict[str, str], bool]:
    """Each file's split, and whether that reading of the names is doubtful.

    A word is surely a split if it is a folder's whole name, or if names differ in it alone, as `seg_train` and
    `seg_test` do. Otherwise it may be an ordinary word, as in `test_tubes`, and in an image's name it is taken as one.
    """
    mentions, seen = {}, defaultdict(set)
    for name in names:
        *folders, file = name.split("/")
        stem = re.sub(r"(\.tar)?(\.\w+)?(\.gz)?$", "", file, count=1)
        found = [(*m, i < len(folders)) for i, part in enumerate([*folders, stem]) if (m := _mention(part))]
        mentions[name] = found
        for split, words, is_folder in found:
            seen[words, is_folder].add(split)
    splits, doubtful = {}, False
    for name, found in mentions.items():
        sure = [split for split, words, is_folder in found if is_folder and not words]
        sure += [split for split, words, is_folder in found if len(seen[words, is_folder]) > 1]
        unsure = [split for split, _, is_folder in found if not images or (is_folder and is_held_out(split))]
        splits[name] = next(iter(sure + unsure), OUTSIDE)
        doubtful = doubtful or bool(unsure and not sure)
    return splits, doubtful


def split_in(fields: Fields, of_table: str = OUTSIDE) -> str | None:
    """A row's split by its own column, or else by its table's name. A table that is held out stays held out."""
    split = None
    for column in SPLIT if fields else ():
        if column in fields:
            value = "" if fields[column] is None else unicodedata.normalize("NFKC", str(fields[column]))
            value = value.strip(" \t.,;").lower()
            value = "train" if value == "restval" else value  # Karpathy's name for more training images
            if column in SPLIT[:2] or _NAME.fullmatch(value):
                split = value or OUTSIDE
                break
    if of_table != OUTSIDE and (split in (None, OUTSIDE) or (is_held_out(of_table) and not is_held_out(split or ""))):
        return of_table
    return split


@dataclass(frozen=True)
class Choice:
    taken: tuple[str, ...]
    left_out: dict[str, int]  # how many rows or files each other split has

    @property
    def label(self) -> str | None:
        return None if self.taken == (OUTSIDE,) else "+".join(self.taken)


@dataclass(frozen=True)
class Splitter:
    """Chooses the split that the user named, or else the training one, or the held-out one for scoring."""

    name: str | None = None
    held_out: bool = False
    flag: str = "--split"
    settled: bool = False  # the names of the chosen files have said which split they are

    def choose(self, found: Iterable[str] | Mapping[str, int], root: str, unit: str, doubtful: bool = False) -> Choice:
        """`found` has the split of each `unit`, such as each row or file."""
        counts = Counter(found)
        splits = sorted(counts)
        if self._name == "all" or (self.name is None and len(splits) <= 1):
            taken = splits or [OUTSIDE]
        else:  # beside files in no split, `train` may well be a folder of railway images
            taken = self._matches(splits) if self.name or not (doubtful or OUTSIDE in splits) else []
            if splits == [OUTSIDE] and not taken:
                raise TigerError(f"{root} is not divided into splits. Leave {self.flag} out.")
            if len(taken) != 1:
                some = ", ".join(splits[:20])
                raise TigerError(f"{root} has the splits {some}. Name one of them, or `all`, with {self.flag}.")
        return Choice(tuple(taken), {f"{unit} of split {s}": counts[s] for s in splits if s not in taken})

    def choose_files(self, names: Iterable[str], root: str) -> tuple[Choice, list[str]]:
        splits, doubtful = splits_by_name(names, images=False)
        choice = self.choose(splits.values(), root, "files", doubtful)
        return choice, [name for name, split in splits.items() if split in choice.taken]

    def inside(self, files: Choice) -> Self:
        """The splitter for what is inside the chosen files, whose names have settled which kind of split is meant."""
        if self._name == "all":
            return self
        return replace(self, name=None, held_out=is_held_out(files.taken[0]), settled=files.label is not None)

    def choose_in_archive(self, found: Collection[str], root: str, alone: bool, doubtful: bool) -> tuple[str, ...]:
        """An archive that is not `alone` may hold nothing of the wanted split."""
        if self.settled and not (alone and len(found) == 1):
            return tuple(split for split in found if self.held_out or not is_held_out(split))
        lacking = not self._matches(found) and (self.name or OUTSIDE not in found)
        if lacking and not alone and self._name != "all":
            return ()
        return self.choose(found, root, "rows", doubtful).taken

    @property
    def _name(self) -> str | None:
        return self.name and self.name.lower()

    def _matches(self, splits: Iterable[str]) -> list[str]:
        wanted = (self._name,) if self.name else HELD_OUT if self.held_out else TRAINING
        return [split for split in splits if split in wanted or split.rstrip("0123456789") in wanted]
