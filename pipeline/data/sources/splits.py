"""Chooses one split of a source, so that training and test images are never mixed unasked."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ...errors import TigerError

TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing")
_NAME = re.compile(rf"({'|'.join(TRAINING + HELD_OUT)})(\d{{4}})?")
OUTSIDE = "other"  # the split of files that are in none


def split_in(words: Iterable[str]) -> str:
    """The first of the words that names a split, such as `train` or `val2014`."""
    return next((word.lower() for word in words if _NAME.fullmatch(word.lower())), OUTSIDE)


@dataclass(frozen=True)
class Wanted:
    """The split that the user named, or else the kind to look for; and where its captions are."""

    name: str | None
    held_out: bool
    flag: str
    caption_column: str | None = None
    needs_captions: bool = True  # not if a side table brings them

    def choose_files(self, names: Iterable[str], root: str) -> tuple[list[str], list[str]]:
        """The chosen splits and their files, where a word of a file's path says its split."""
        splits = {name: split_in(re.split(r"[/_.-]", name.lower())) for name in names}
        chosen = self.choose(splits.values(), root)
        return chosen, [name for name, split in splits.items() if split in chosen]

    def choose(self, found: Iterable[str], root: str) -> list[str]:
        splits = sorted(set(found))
        name = self.name and self.name.lower()
        if name == "all" or (name is None and len(splits) == 1):
            return splits
        if name:
            matches = [split for split in splits if name in (split, split.rstrip("0123456789"))]
        elif OUTSIDE in splits:  # then `train` may well be a folder of railway images
            matches = []
        else:
            matches = [
                split for split in splits if split.rstrip("0123456789") in (HELD_OUT if self.held_out else TRAINING)
            ]
        if len(matches) == 1:
            return matches
        if splits == [OUTSIDE]:
            raise TigerError(f"{root} is not divided into splits. Leave {self.flag} out.")
        raise TigerError(f"{root} has the splits {', '.join(splits)}. Name one of them, or `all`, with {self.flag}.")


def label(chosen: list[str]) -> str | None:
    return None if chosen == [OUTSIDE] else "+".join(chosen)
