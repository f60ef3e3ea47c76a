"""The config's section on scoring."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from .. import plugins
from .metrics import METRICS
from .sections import Network, Path, Section


class Eval(Section):
    metrics: tuple[str, ...] = ("fd_dinov2", "clip_score")
    protocol: Literal["clean", "galip"] = "clean"
    passes: PositiveInt = 1
    statistics: Path | None = None
    prompts: Path | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    truncation: Annotated[float, Field(gt=0, le=2)] | None = None
    sampling_steps: PositiveInt | None = None
    weights: Literal["ema", "raw"] = "ema"
    samples: Annotated[int, Field(ge=2)] | None = None
    interim_samples: Annotated[int, Field(ge=4)] | None = 5000
    time_share: float = Field(default=0.05, gt=0, le=1)
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    dino: Network = Network(name="vit_large_patch14_dinov2.lvd142m")
    clip: Network = Network(name="ViT-B-32-quickgelu.openai")
    retrieval: Network = Network(name="ViT-B-16-quickgelu.openai")
    cmmd: Network = Network(name="ViT-L-14-336-quickgelu.openai", size=336)
    inception: Path | None = None
    workers: PositiveInt | None = None
    gpus: int = Field(default=0, ge=0)
    cache: Path | None = None

    @field_validator("metrics", mode="before")
    @classmethod
    def _known(cls, metrics: Any) -> Any:
        """In one order, so that the same metrics are the same protocol. Nothing is imported."""
        given = [
            str(name).strip() for name in (metrics if isinstance(metrics, list | tuple) else str(metrics).split(","))
        ]
        own = set(filter(plugins.is_plugin, given))
        names = [name.lower() for name in given if name not in own]
        if (unknown := [name for name in names if name not in METRICS]) or not given:
            raise ValueError(
                f"there is no metric {''.join(unknown[:1])!r}; choose from {', '.join(METRICS)}, "
                "or name your own as module:name"
            )
        return [name for name in METRICS if name in names] + sorted(own)

    @property
    def part(self) -> str:
        """The part of a checkpoint that is scored."""
        return "ema" if self.weights == "ema" else "generator"

    def without_plugins(self) -> Self:
        """The settings with built-in metrics alone: what can be taken from a model that may be someone else's."""
        built_in = tuple(name for name in self.metrics if name in METRICS)
        return self.model_copy(update={"metrics": built_in or Eval().metrics})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.protocol != "galip" and (self.statistics or self.passes > 1):
            raise ValueError("statistics and passes belong to the protocol galip")
        if self.workers and self.gpus > self.workers:
            raise ValueError("gpus should not be above workers")
        return self
