"""Tells when a text encoder reads less than the whole of a prompt."""

import logging
import re
import textwrap
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ...models.recurrent import RecurrentText
from ..data.tokens import CONTEXT, is_cut

log = logging.getLogger(__name__)


def unread(text: Any, prompt: str) -> str | None:
    """A sentence on what the encoder `text` leaves out of the prompt, if anything."""
    if not isinstance(text, RecurrentText):
        return f"The prompt is cut: CLIP reads only its first {CONTEXT - 2} tokens." if is_cut(prompt) else None
    if (count := int(text.tokenize([prompt]).count_nonzero())) < (words := len(re.findall(r"\w+", prompt))):
        return f"Only {count} of the prompt's {words} words are read: the first {text.context} that the model knows."
    return None


def warn_of_unread(text: Any, prompts: Iterable[str]) -> None:
    if found := [(prompt, why) for prompt in dict.fromkeys(prompts) if (why := unread(text, prompt))]:
        (prompt, why), others = found[0], f", and {len(found) - 1:,} more" if found[1:] else ""
        _warn_once(f"{why} ({textwrap.shorten(prompt[:200], 60, placeholder=' ...')!r}{others})")


@lru_cache(1024)
def _warn_once(message: str) -> None:
    log.warning("%s", message)
