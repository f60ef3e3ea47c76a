"""The choices of `tiger shard`, with their defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fetching:
    """How a list of URLs is downloaded. These may change when a job is resumed."""

    allow_private: bool = False
    per_host: int = 16  # connections, shared among the tasks that run at once
    deadline: float = 30.0  # seconds for one URL, with its redirects and further tries
    min_yield: float = 0.2


@dataclass(frozen=True)
class Options:
    split: str | None = None
    size: int = 256
    min_size: int = 64
    captions: str | None = None  # a side table
    caption_column: str | None = None
    fetching: Fetching = Fetching()
