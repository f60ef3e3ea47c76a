"""Imports a user's own code, which a config names as `module:name`.

Importing runs code, and a stored model may be someone else's. So a module is imported only once the user has named it:
on the command line, in a config that they passed, or in `TIGER_PLUGINS`.
"""

import os
import pkgutil
import re
import sys
from collections.abc import Iterable
from typing import Any

from .errors import TigerError

PATTERN = r"^\w+(\.\w+)*:\w+$"
_allowed: set[str] = set()


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(PATTERN, name))


def allow(modules: Iterable[str]) -> None:
    _allowed.update(modules)


def allowed() -> set[str]:
    """Returns the modules that may be imported, which a worker passes to `allow`."""
    return _allowed | {module.strip() for module in os.environ.get("TIGER_PLUGINS", "").split(",")}


def load_object(name: str) -> Any:
    if (module := name.partition(":")[0]) not in allowed():
        raise TigerError(
            f"This model's config names the code {name}, which is not imported unless you ask. "
            f"If you trust that module, set TIGER_PLUGINS={module}."
        )
    if (folder := os.getcwd()) not in sys.path:
        sys.path.append(folder)  # last, so that a file there cannot replace an installed package
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise TigerError(
            f"{name} could not be imported: {error}. Write it as `module:name`, and put the module in the working "
            "folder or on PYTHONPATH, or install it. An installed package of the same name hides one in the folder."
        ) from error
