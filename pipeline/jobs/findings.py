"""The outcome of one of `tiger doctor`'s checks, and its line in the report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..errors import TigerError
from ..storage.secrets import redacted


class Degraded(Exception):
    """A check raises this if the job would start, but run more slowly than it could."""


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warn", "FAIL", "skip"]
    name: str
    text: str
    node: str | None = None

    def __str__(self) -> str:
        text = redacted(self.text)
        return f"{self.status:<5} {self.name:<17} {f'{self.node}: ' if self.node else ''}{' '.join(text.split())}"


def attempt(name: str, check: Callable[[], str], node: str | None = None, remedy: str = "") -> Finding:
    """`remedy` follows the message of a failure."""
    try:
        return Finding("ok", name, check(), node)
    except Degraded as warning:
        return Finding("warn", name, str(warning), node)
    except Exception as error:  # whatever a library raises, the other checks go on
        cause = str(error) if isinstance(error, TigerError) else f"{type(error).__name__}: {str(error).rstrip('.')}."
        return Finding("FAIL", name, f"{cause} {remedy}", node)
