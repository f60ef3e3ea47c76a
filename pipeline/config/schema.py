"""A run's whole config, the rules between its sections, and what may change when it is resumed."""

from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from ..errors import TigerError
from .evaluation import Eval
from .sections import Checkpoints, Heads, Loss, Model, Parallel, Pixels, Section, Text, Tower, Tracking, Train
from .vq import Vq, Vqvae, check_applicable

# Keys that leave the mathematics as it is, so that a run can be resumed with other values.
MAY_CHANGE = (
    "train.steps",
    "train.log_every",
    "train.micro_batch",
    "train.device",
    "train.compile",
    "train.cuda_graphs",
    "train.rescues",
    "text.",  # the encoder is held to its digest, wherever its files are
    "checkpoint.",
    "parallel.",
    "eval.",
    "tracking.",
)
# Keys that alter the mathematics and may change even so, each change being recorded with its step.
STEERABLE = (
    r"seed|(towers\.\w+|losses\.\w+|pixels)\.weight"
    r"|train\.(lr_[gd]|batch_size|(clip|matching)_weight|beta[12]|max_grad_norm_[gd]|warmup_steps|decay(_start|_steps|_to)?|reseed)"
)
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
# What a run logs under names of its own, beside the user's loss terms.
TAKEN = (
    "ranking",
    "matching",
    "d",
    "g",
    "adversarial",
    "clip_cosine",
    "infonce",
    "hinge",
    "penalty",
    "real",
    "fake",
    "mismatched",
)


class Change(Section):
    """A setting that was `old` up to and including `step`, and `new` after it."""

    step: NonNegativeInt
    key: str = Field(pattern=f"^({STEERABLE})$")
    old: int | float | str | None
    new: int | float | str | None


class Config(Section):
    seed: int = Field(default=0, ge=0, lt=2**63)
    model: Model = Model()
    towers: dict[Name, Tower | None] = {
        "clip": Tower(name="ViT-B-32-quickgelu.openai", layers=(2, 5, 9), adapter="A"),
        "dino": Tower(name="vit_base_patch16_224.dino", layers=(1, 5, 9), adapter="B", weight=0.001),
    }
    text: Text | None = None
    pixels: Pixels | None = None
    heads: Heads = Heads()
    losses: dict[Name, Loss | None] = {}
    vq: Vq | None = None  # with it, the model is VQ-Diffusion
    vqvae: Vqvae | None = None  # with it, the model is a tokenizer for that
    train: Train = Train()
    checkpoint: Checkpoints = Checkpoints()
    parallel: Parallel = Parallel()
    eval: Eval = Eval()
    tracking: Tracking = Tracking()
    changes: tuple[Change, ...] = ()

    @field_validator("changes")
    @classmethod
    def _by_step(cls, changes: tuple[Change, ...]) -> tuple[Change, ...]:
        return tuple(sorted(changes, key=lambda change: (change.step, change.key)))

    @field_validator("towers")
    @classmethod
    def _sorted(cls, towers: dict[str, Tower | None]) -> dict[str, Tower | None]:
        if "pixels" in towers:
            raise ValueError("`pixels` is the name of DF-GAN's head, and cannot be a tower's")
        return dict(sorted(towers.items()))  # the order in a file must not change which head is seeded first

    @field_validator("losses")
    @classmethod
    def _own_names(cls, losses: dict[str, Loss | None]) -> dict[str, Loss | None]:
        if taken := [name for name in losses if name in TAKEN]:
            raise ValueError(f"`{taken[0]}` is the name of a built-in term or metric, so choose another")
        return dict(sorted(losses.items()))

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.text and not self.towers.get("clip"):
            raise ValueError("towers should include `clip`, which also encodes the captions")
        if self.family != "gan":
            check_applicable(self.family, self.flat(), Config().flat())
            if self.vq:
                self.vq.check_sampling(self.eval.truncation, self.eval.sampling_steps)
            return self
        if self.eval.sampling_steps:
            raise ValueError("eval.sampling_steps does not apply to a GAN, which takes one step")
        if self.text and self.train.clip_weight:
            raise ValueError("the CLIP loss needs CLIP's own text encoder, so with `text` set train.clip_weight to 0")
        if self.heads.per_token and self.pixels:
            raise ValueError("DF-GAN's head has no token form, so set heads.per_token to false or pixels to null")
        if self.train.coupling and not self.heads.per_token:
            raise ValueError("coupled noise needs heads.per_token, so set that, or set train.coupling to 0")
        if not self.heads_used:
            raise ValueError("nothing judges the images: give a tower a weight, or set pixels.weight")
        return self

    @property
    def family(self) -> str:
        return "vq" if self.vq else "vqvae" if self.vqvae else "gan"

    @property
    def step_seed(self) -> int:
        """The seed of the batches and the noise. Each `train.reseed` gives one that no `seed` does."""
        return self.seed + self.train.reseed * 2**63

    @property
    def used_towers(self) -> dict[str, Tower]:
        """Those that see images: for a head, or for the CLIP loss."""
        towers = {name: tower for name, tower in self.towers.items() if tower}
        if self.family != "gan":  # a tokenizer's perceptual loss
            return {name: tower for name, tower in towers.items() if self.vqvae and tower.weight}
        return {name: t for name, t in towers.items() if t.weight or (name == "clip" and self.train.clip_weight)}

    @property
    def used_losses(self) -> dict[str, Loss]:
        return {name: loss for name, loss in self.losses.items() if loss}

    @property
    def heads_used(self) -> list[str]:
        if self.family != "gan":
            return []
        return [name for name, tower in self.used_towers.items() if tower.weight] + ["pixels"] * bool(self.pixels)

    @property
    def text_name(self) -> str:
        clip = self.towers.get("clip")
        return clip.name if clip and not self.text else "AttnGAN's BiLSTM"

    def check_retrieval(self) -> None:
        trained = {
            name.replace("-quickgelu", "") for name in (self.text_name, *(t.name for t in self.used_towers.values()))
        }
        if "r_precision" in self.eval.metrics and self.eval.retrieval.name.replace("-quickgelu", "") in trained:
            raise TigerError("r_precision needs a CLIP that training did not use. Name another as eval.retrieval.name.")

    def public(self) -> Self:
        """Returns the config without the paths, servers and captions of where it was trained."""
        private = {"inception", "statistics", "prompts", "cache", "workers", "gpus"}
        tree = self.model_dump(exclude={"parallel": True, "tracking": True, "eval": private, "train": {"start_from"}})
        tree["vq"] = self.vq and tree["vq"] | {"tokenizer": None, "subfolder": None}  # it is among the weights
        return self.model_validate({**tree, "text": self.text and {"weights": None, "vocabulary": None}})

    def flat(self) -> dict[str, Any]:
        """Every value by its dotted key."""
        return flatten(self.model_dump(mode="json"))


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat
