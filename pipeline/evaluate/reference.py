"""Opens the real images that a model is scored against."""

from ..config.schema import Config
from ..data.sources import open_source
from ..data.sources.rows import Source


def held_out(config: Config, path: str, split: str | None, flag: str = "--split") -> Source:
    return open_source(path, split, held_out=True, flag=flag, needs_captions=not config.eval.prompts)
