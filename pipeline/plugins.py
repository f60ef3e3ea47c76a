"""Imports a user's own code, which a config names as `module:name`."""

import os
import pkgutil
import sys
from typing import Any

from .errors import TigerError


def load_object(name: str) -> Any:
    """Importing runs code, so `name` must come from the user, and never from the config of a stored model."""
    if (folder := os.getcwd()) not in sys.path:
        sys.path.append(folder)  # last, so that a file there cannot replace an installed package
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise TigerError(
            f"{name} could not be imported: {error}. Write it as `module:name`, and put the module in the working "
            "folder or on PYTHONPATH, or install it."
        ) from error
