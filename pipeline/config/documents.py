"""Parses YAML that may be anyone's into plain values, in bounded time and memory."""

import json
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import CollectionNode

from ..errors import TigerError

MAX_VALUES, MAX_DEPTH = 100_000, 20


def parse_yaml(text: str, origin: str) -> Any:
    """Dates and other values that JSON lacks come back as text."""
    try:
        _check_size(YAML(typ="safe", pure=True).compose(text))
        return json.loads(json.dumps(YAML(typ="safe", pure=True).load(text), default=str))
    except (RecursionError, OverflowError):
        raise TigerError(f"{origin} is nested too deeply, or its aliases make it too large. Write it out.") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}," if mark else origin
        raise TigerError(f"{where} is not valid YAML: {getattr(error, 'problem', error)}.") from None


def _check_size(root: Any) -> None:
    """Counts the values as they will be once the aliases are expanded."""
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        if (count := count + 1) > MAX_VALUES or depth > MAX_DEPTH:
            raise OverflowError
        for item in node.value if isinstance(node, CollectionNode) else ():
            waiting += [(child, depth + 1) for child in (item if isinstance(item, tuple) else [item])]
