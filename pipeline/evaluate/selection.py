"""The metrics that a config selects, with those of the user's own modules imported."""

import hashlib
import inspect
import sys
from collections.abc import Iterable
from dataclasses import replace
from types import ModuleType
from typing import Any

from ..config.metrics import METRICS, Metric, Need
from ..errors import TigerError
from ..plugins import load_object


class Selection(dict[str, Metric]):
    """Metrics by name."""

    def extractor(self, name: str) -> str:
        """The key of a metric's features: its network's name, or its own where it brings the network."""
        network = self[name].network
        return network if isinstance(network, str) else name

    def extractors(self, need: Need | None = None) -> list[str]:
        """Those of all the metrics, or of the metrics with that need."""
        return list(dict.fromkeys(self.extractor(name) for name in self if not need or need in self[name].needs))

    def needing(self, *needs: Need) -> list[str]:
        return [name for name, metric in self.items() if set(needs) & set(metric.needs)]


def load_metrics(names: Iterable[str]) -> Selection:
    from . import formulas

    return Selection(
        {
            name: replace(METRICS[name], formula=getattr(formulas, name)) if name in METRICS else _own(name)
            for name in names
        }
    )


def _own(name: str) -> Metric:
    if not isinstance(metric := load_object(name), Metric) or not metric.formula:
        raise TigerError(f"{name} should be a `Metric` with a `formula`. docs/extending.md has an example.")
    return metric


def module_of(name: str) -> ModuleType:
    """The module of a user's metric that has been loaded."""
    return sys.modules[name.partition(":")[0]]


def declaration(name: str, metric: Metric) -> dict[str, Any]:
    """What a protocol records of a user's metric: enough to rank by it with no import, and to notice an edit."""
    if name in METRICS:
        return {}
    try:
        source = inspect.getsource(module_of(name))
    except (OSError, TypeError):
        raise TigerError(f"The source of {name} cannot be read for its protocol. Define it in a .py file.") from None
    return {"lower_is_better": metric.lower_is_better, "source_sha256": hashlib.sha256(source.encode()).hexdigest()}
