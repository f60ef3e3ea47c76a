"""The choices of `tiger shard`, with their defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fetching:
    """How URLs are downloaded, and how many rows must give a sample. These may change when a job is resumed."""

    allow_private: bool = False
    per_host: int = 16  # connections, shared among the tasks that run at once
    deadline: float = 30.0  # seconds for one URL, with its redirects and further tries
    min_yield: float = 0.2


@dataclass(frozen=True)
class Options:
    split: str | None = None
    size: int = 256
    min_size: int | None = None  # by default, `default_min_size`
    captions: str | None = None  # a side table
    caption_column: str | None = None
    url_column: str | None = None
    file_column: str | None = None
    whole_captions: bool = False
    caption_template: str | None = None
    where: str | None = None
    hold_out: float | None = None
    fetching: Fetching = Fetching()

    def choices(self) -> dict[str, object]:
        """The options that were given and that change which samples there are, besides the split and the sizes."""
        names = "captions caption_column url_column file_column whole_captions caption_template where hold_out"
        return {name: value for name in names.split() if (value := getattr(self, name))}


def default_min_size(size: int) -> int:
    """No image is enlarged more than twice."""
    return max(64, size // 2)
