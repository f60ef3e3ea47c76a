"""The names of `storage.secrets`, for the modules that import them from here."""

from ..storage.secrets import HIDDEN, redacted

__all__ = ["HIDDEN", "redacted"]
