"""The sections of a config, with their defaults, which are the paper's model on CC12M."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from .. import plugins, storage
from ..errors import TigerError
from ..storage.secrets import redacted

Plugin = Annotated[str, Field(pattern=plugins.PATTERN)]  # `module:name`, of an object in the user's own code
Path = Annotated[str, AfterValidator(storage.resolve)]  # made absolute, for workers in other folders
Width = Annotated[int, Field(gt=0, le=8192)]
Kernel = Annotated[int, Field(gt=0, le=32)]
HF_ONLY = ("deep_fusions", "global_fusion", "generator")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError("is not a switch")  # `crop: true` would be read as 1, which is no crop
        return value


class Model(Section):
    size: int = 256
    blocks: Literal["hf", "light"] = "hf"
    width: int = Field(default=64, gt=0, le=512)
    noise_dim: Width = 100
    deep_fusions: int = Field(default=2, gt=0, le=16)
    global_fusion: tuple[Literal["local", "dilated", "mix"], ...] = ("local", "dilated", "mix")
    tanh: bool = False
    grown_from: int | None = None
    generator: Plugin | None = None  # a subclass of `Generator`

    @field_validator("global_fusion")
    @classmethod
    def _in_order(cls, parts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(part for part in ("local", "dilated", "mix") if part in parts)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.grown_from and self.grown_from >= self.size:
            raise ValueError("grown_from should be below size")
        usual = all(getattr(self, key) == Model.model_fields[key].default for key in HF_ONLY)
        if self.blocks == "light" and not usual:
            raise ValueError(f"{', '.join(HF_ONLY)} belong to the paper's generator, so set model.blocks to hf")
        return self

    @field_validator("size", "grown_from")
    @classmethod
    def _doubles_from_four(cls, size: int | None) -> int | None:
        if size not in (None, 64, 128, 256, 512):
            raise ValueError("should be 64, 128, 256 or 512")
        return size


class Network(Section):
    name: str
    size: int = Field(default=224, gt=0, le=2048)


class Tower(Network):
    layers: tuple[PositiveInt, ...] = ()  # none: the network's last map
    adapter: Literal["A", "B", "single"] = Field(default_factory=lambda known: "B" if known.get("layers") else "single")
    weight: NonNegativeFloat = 1.0  # 0: it has no head

    @model_validator(mode="after")
    def _one_level(self) -> Self:
        if self.adapter == "single" and len(self.layers) > 1:
            raise ValueError("the adapter `single` takes one level, so set layers to [] or to one block")
        return self

    @field_validator("layers")
    @classmethod
    def _rising(cls, layers: tuple[int, ...]) -> tuple[int, ...]:
        if any(a >= b for a, b in pairwise(layers)):
            raise ValueError("should rise, with no block named twice")
        return layers


class Text(Section):
    """AttnGAN's encoder, in place of CLIP's."""

    weights: Path | None
    vocabulary: Path | None


class Pixels(Section):
    """DF-GAN's discriminator, as one more head."""

    width: int = Field(default=32, gt=0, le=512)
    weight: PositiveFloat = 1.0
    two_way: bool = False


class Heads(Section):
    per_token: bool = False
    width: Width = 512
    kernel: Kernel = 3
    assessor_width: Width = 128
    assessor_kernel: Kernel = 4
    projection: bool = False

    @field_validator("kernel")
    @classmethod
    def _odd(cls, kernel: int) -> int:
        if kernel % 2 == 0:
            raise ValueError("should be odd")
        return kernel


class Loss(Section):
    """One more term of a network's loss, from the user's own module."""

    function: Plugin
    weight: float = 1.0
    every: PositiveInt = 1  # steps
    network: Literal["generator", "discriminator"] = "generator"


class Train(Section):
    steps: PositiveInt = 642_688  # 30 epochs of the CC12M mirrors' 10,968,539 samples
    batch_size: int = Field(default=512, gt=0, le=2**16)
    group_size: int = Field(default=8, ge=2)
    micro_batch: PositiveInt = 64
    lr_g: PositiveFloat = 1e-4
    lr_d: PositiveFloat = 4e-4
    warmup_steps: NonNegativeInt = 0
    decay: Literal["cosine", "linear"] = "cosine"
    decay_start: NonNegativeInt = 0
    decay_steps: NonNegativeInt = 0  # 0: no decay. It does not follow `steps`, which may be raised later
    decay_to: float = Field(default=0.0, ge=0, le=1)
    beta1: float = Field(default=0.0, ge=0, lt=1)
    beta2: float = Field(default=0.9, ge=0, lt=1)
    max_grad_norm_g: PositiveFloat | None = None
    max_grad_norm_d: PositiveFloat | None = None
    orthogonal_step: PositiveFloat | None = None
    reseed: NonNegativeInt = 0
    rescues: NonNegativeInt = 3
    clip_weight: NonNegativeFloat = 4.0
    semantic_loss: Literal["cosine", "infonce"] = "cosine"
    temperature: PositiveFloat = 0.1
    coupling: float = Field(default=0.0, ge=0, lt=1)
    code_dim: Width = 64
    matching_weight: NonNegativeFloat = 30.0
    calibration: int = Field(default=512, ge=16, le=8192)
    start_from: Annotated[str, AfterValidator(storage.resolve_model)] | None = None
    flip: bool = True
    crop: float = Field(default=1.0, gt=0, le=1)
    ema_ramp: PositiveFloat = 0.05
    ema_half_life: PositiveInt = 64_000
    precision: Literal["auto", "fastest", "fp32", "bf16"] = "auto"
    device: Literal["auto", "cpu"] = "auto"
    compile: bool | None = None
    cuda_graphs: bool | None = None
    log_every: PositiveInt = 50

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch_size % self.group_size:
            raise ValueError(f"batch_size {self.batch_size} should be a multiple of group_size {self.group_size}")
        if self.micro_batch < self.group_size:
            raise ValueError(f"micro_batch {self.micro_batch} should be at least group_size {self.group_size}")
        if not self.decay_steps and (self.decay_start or self.decay_to or self.decay != "cosine"):
            raise ValueError("a decay needs its length, so set decay_steps")
        return self

    @property
    def groups(self) -> int:
        return self.batch_size // self.group_size

    @property
    def world_sizes(self) -> list[int]:
        """The numbers of workers that can share the batch."""
        return [size for size in range(1, self.groups + 1) if self.groups % size == 0]

    def check_world_size(self, size: int) -> None:
        if size not in self.world_sizes:
            raise TigerError(
                f"{size} workers cannot share a batch of {self.batch_size} in whole groups of {self.group_size}. "
                f"Use {', '.join(map(str, self.world_sizes))} workers, or change train.batch_size."
            )

    def grad_accum_steps(self, world_size: int) -> int:
        """The fewest equal micro-batches, of whole groups, that a worker's share fits in."""
        groups = self.groups // world_size
        return min(
            n for n in range(1, groups + 1) if groups % n == 0 and groups // n * self.group_size <= self.micro_batch
        )


class Checkpoints(Section):
    every: PositiveInt = 5000
    keep: Annotated[int, Field(ge=2)] | None = 5  # two, so that a damaged one has another behind it
    history: bool = True


class Parallel(Section):
    backend: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    zero_stage: Annotated[int, Field(ge=1, le=3)] | None = None
    deepspeed_config: str | None = None
    hybrid: bool = True
    workers: PositiveInt | None = None
    min_workers: PositiveInt | None = None
    restarts: int = Field(default=3, ge=0)
    timeout: PositiveFloat = 1800

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.backend != "deepspeed" and (self.zero_stage or self.deepspeed_config):
            raise ValueError(f"zero_stage and deepspeed_config need the backend deepspeed, not {self.backend}")
        if self.workers and (self.min_workers or 0) > self.workers:
            raise ValueError("min_workers should not be above workers")
        return self


class Tracking(Section):
    uri: Annotated[str, Field(pattern=r"^(https?|sqlite|postgresql|mysql)(\+\w+)?://")] | None = None
    experiment: str = Field(default="tiger-gan", min_length=1)
    prompts: tuple[str, ...] = Field(default=(), max_length=64)

    @field_serializer("uri", when_used="json-unless-none")
    def _without_secrets(self, uri: str) -> str:
        return redacted(uri)
