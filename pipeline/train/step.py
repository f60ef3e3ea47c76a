"""One training step: the discriminator, then the generator against the stepped discriminator, then the EMA."""

import copy
from collections import defaultdict

import torch
from torch import Tensor

from ...models.losses import clip_cosine, generator_loss
from ...models.towers import Features
from ..config import Config
from ..data.loader import Batch
from ..pretrained import Frozen
from .learner import Learner, Tensors
from .networks import build_discriminator, build_generator


class Gan:
    """All that a run trains. `state` is a checkpoint's tensors, to start from."""

    def __init__(
        self, config: Config, frozen: Frozen, device: torch.device, state: dict[str, Tensors] | None = None
    ) -> None:
        self.train = train = config.train
        on_gpu = device.type == "cuda"
        bf16 = train.precision == "bf16" or (train.precision == "auto" and on_gpu)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.generator = build_generator(config, frozen.text.dim, bf16)
            self.discriminator = build_discriminator(config, frozen, bf16)
        self.ema = copy.deepcopy(self.generator).requires_grad_(False)
        for name, network in (("generator", self.generator), ("heads", self.discriminator), ("ema", self.ema)):
            if state:
                network.load_state_dict(state[name])
            network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.text = frozen.text.to(device, torch.bfloat16 if bf16 else None)
        self.towers = frozen.towers.to(device, torch.bfloat16 if bf16 else None)
        self.score = self.discriminator.score
        if on_gpu:
            torch.backends.cudnn.benchmark = True
        if on_gpu if train.compile is None else train.compile:
            for module in (self.generator, self.towers, self.discriminator):
                module.compile(dynamic=False, fullgraph=True)
            self.score = torch.compile(self.score, dynamic=False, fullgraph=True)
        self.g, self.d = Learner(self.generator, train.lr_g), Learner(self.discriminator, train.lr_d)
        if state:
            self.g.load_adam_state(state["generator_adam"])
            self.d.load_adam_state(state["heads_adam"])

    def state(self) -> dict[str, Tensors]:
        """A copy on the CPU, which training goes on without."""
        live = {
            "generator": self.g.weights(),
            "ema": self.ema.state_dict(),
            "heads": self.d.weights(),
            "generator_adam": self.g.adam_state(),
            "heads_adam": self.d.adam_state(),
        }
        return {
            part: {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
            for part, tensors in live.items()
        }

    def step(self, batch: Batch, step: int, passes: int) -> Tensors:
        """Takes step number `step`, counted from 1, in `passes` micro-batches. Returns this rank's metrics."""
        micro = [Batch(*tensors) for tensors in zip(*(tensor.chunk(passes) for tensor in batch), strict=True)]
        sentences = [self.text(part.tokens).to(part.noise.dtype) for part in micro]
        metrics: Tensors = defaultdict(lambda: batch.noise.new_zeros(()))

        for i, (part, sentence) in enumerate(zip(micro, sentences, strict=True)):
            # With one pass, these pictures and features serve both updates. With more, keeping all their graphs
            # would undo the saving in memory, so they are drawn again below.
            drawn = self._draw(part, sentence, last=True, to_learn=passes == 1)
            real, _ = self.towers(part.pictures.to(sentence.dtype) / 127.5 - 1, self._crops(part.real_crops), False)
            fake = {name: [level.detach() for level in maps] for name, maps in drawn[0].items()}
            wrong = sentence.unflatten(0, (-1, self.train.group_size)).roll(1, dims=1).flatten(0, 1)
            loss, report = self.d.forward(real, fake, sentence, wrong, last=i == passes - 1)
            (loss / passes).backward()
            for name, value in {"loss/d": loss.detach(), **report}.items():
                metrics[name] += value / passes
        metrics["grad_norm/d"] = self.d.step()

        self.discriminator.requires_grad_(False)  # or this backward pass would leave gradients in it
        for i, (part, sentence) in enumerate(zip(micro, sentences, strict=True)):
            fake, embedding = drawn if passes == 1 else self._draw(part, sentence, last=i == passes - 1, to_learn=True)
            cosine = clip_cosine(embedding, sentence)
            loss = generator_loss(self.score(fake, sentence), cosine, self.train.clip_weight)
            (loss / passes).backward()
            metrics["loss/g"] += loss.detach() / passes
            metrics["loss/clip_cosine"] += cosine.detach() / passes
        self.discriminator.requires_grad_(True)
        metrics["grad_norm/g"] = self.g.step()

        half_life = min(self.train.ema_half_life, self.train.ema_ramp * step * self.train.batch_size)  # in pictures
        share = 1 - 0.5 ** (self.train.batch_size / half_life)
        torch._foreach_lerp_(list(self.ema.parameters()), list(self.g.weights().values()), share)
        return dict(metrics)

    def _draw(self, batch: Batch, sentence: Tensor, last: bool, to_learn: bool) -> tuple[Features, Tensor]:
        """Generated pictures as the towers see them. Only `to_learn` brings a graph and CLIP's embedding."""
        with torch.set_grad_enabled(to_learn):
            pictures = self.g.forward(batch.noise, sentence, last=last)
            return self.towers(pictures, self._crops(batch.fake_crops), to_learn)

    def _crops(self, crops: Tensor) -> Tensor | None:
        return crops if self.train.crop < 1 else None
