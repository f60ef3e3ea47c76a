"""The table of metrics. It imports no torch, so that a config is checked at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

Network = Literal["inception", "dino", "clip", "retrieval", "cmmd"]
Need = Literal["real", "text", "distractors", "pairs"]


@dataclass(frozen=True, kw_only=True)
class Metric:
    """How a score is computed, and which way is better.

    `network` is a feature extractor of the config's `eval` section, or a function from a batch of images, as
    (batch, 3, size, size) bytes, to one row of features for each. `formula` takes the `MetricInputs` and returns the
    score. `needs` names the inputs that it takes besides the generated images' features.
    """

    network: Network | Callable[[Any], Any]
    lower_is_better: bool
    needs: tuple[Need, ...] = ()
    formula: Callable[[Any], Any] | None = None  # for a built-in metric, the function of its name in `formulas`
    rank: int = 0  # of a series' built-in metrics, the one of the lowest rank picks the best checkpoint

    def __post_init__(self) -> None:
        if not callable(self.network) and self.network not in get_args(Network):
            raise ValueError(f"a metric's network should be a function or one of {get_args(Network)}")
        if not set(self.needs) <= set(get_args(Need)):
            raise ValueError(f"a metric's needs should be a tuple of any of {get_args(Need)}")
        if "text" in self.needs and self.network not in ("clip", "retrieval"):
            raise ValueError("only the networks `clip` and `retrieval` encode text")


METRICS = {
    "fid": Metric(network="inception", lower_is_better=True, needs=("real",), rank=1),
    "kid": Metric(network="inception", lower_is_better=True, needs=("real",), rank=3),
    "inception_score": Metric(network="inception", lower_is_better=False, rank=7),
    "fd_dinov2": Metric(network="dino", lower_is_better=True, needs=("real",), rank=2),
    "cmmd": Metric(network="cmmd", lower_is_better=True, needs=("real",), rank=4),
    "precision": Metric(network="dino", lower_is_better=False, needs=("real",), rank=8),
    "recall": Metric(network="dino", lower_is_better=False, needs=("real",), rank=9),
    "diversity": Metric(network="dino", lower_is_better=False, needs=("pairs",), rank=10),
    "clip_score": Metric(network="clip", lower_is_better=False, needs=("text",), rank=6),
    "r_precision": Metric(network="retrieval", lower_is_better=False, needs=("text", "distractors"), rank=5),
}
