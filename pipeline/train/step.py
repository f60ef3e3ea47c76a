"""One training step: the discriminator, then the generator against the stepped discriminator, then the EMA."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...models.losses import clip_cosine, generator_loss, mutual_information
from ...models.towers import Features
from ..config import Config
from ..data.loader import Batch
from ..errors import TigerError
from ..launching import Replayed, keep_compiled
from ..pretrained import Frozen
from ..tokens import padded
from .backends.choice import make_learners
from .backends.learner import Tensors
from .networks import build_discriminator, build_generator
from .ranks import Ranks


class Gan:
    """All that a run trains. `state` is a checkpoint's tensors, to start from."""

    def __init__(self, config: Config, frozen: Frozen, ranks: Ranks, state: dict[str, Tensors] | None = None) -> None:
        self.train = train = config.train
        self.ranks, self.passes, on_gpu = ranks, train.passes(ranks.size), ranks.device.type == "cuda"
        bf16 = train.precision == "bf16" or (train.precision == "auto" and on_gpu)
        with torch.random.fork_rng(devices=[]):  # the same on every rank, since FSDP broadcasts nothing
            torch.default_generator.manual_seed(config.seed)
            generator = build_generator(config, frozen.text.dim, bf16)
            discriminator = build_discriminator(config, frozen, bf16)
        if state:
            generator.load_state_dict(state["generator"])
        if state and "heads" in state:
            discriminator.load_state_dict(state["heads"])
        self.text = frozen.text.to(ranks.device, torch.bfloat16 if bf16 else None)
        self.towers = frozen.towers.to(ranks.device, torch.bfloat16 if bf16 else None)
        self.text_is_clip = not config.text
        self.score: Any = discriminator.score
        if on_gpu:
            torch.backends.cudnn.benchmark = True
        if on_gpu if train.compile is None else train.compile:
            keep_compiled(ranks.rank)
            torch._dynamo.config.optimize_ddp = False  # it cuts graphs at DDP's buckets, even within the penalty
            for module in (generator, self.towers, discriminator):  # `forward` alone: back ends' hooks stay outside
                module.forward = torch.compile(module.forward, dynamic=False, fullgraph=True)  # type: ignore[method-assign]
            self.score = torch.compile(self.score, dynamic=False, fullgraph=True)
        self.g, self.d = make_learners(generator.to(ranks.device), discriminator.to(ranks.device), config, ranks)
        self.ema = {
            name: self.g.piece(name, state["ema"][name]) if state else piece.clone()
            for name, piece in self.g.pieces().items()
        }
        for learner, part in ((self.g, "generator_adam"), (self.d, "heads_adam")):
            if state and state[part]:
                learner.load_adam_state(state[part])
        self._update: Any = self.update
        if train.cuda_graphs:
            if not on_gpu or torch.distributed.is_initialized():
                raise TigerError("train.cuda_graphs is for one GPU, with ddp and no launcher. Set it to false.")
            for learner in (self.g, self.d):
                learner.adam.param_groups[0]["capturable"] = True
            self._update = Replayed(self.update)

    def state(self) -> dict[str, Tensors]:
        """Whole tensors, whatever the back end. All ranks call it together, and rank 0 gets a copy on the CPU."""
        state = {"generator_adam": self.g.adam_state(), "heads_adam": self.d.adam_state()}
        for part, learner, pieces in (
            ("generator", self.g, self.g.pieces()),
            ("ema", self.g, self.ema),
            ("heads", self.d, self.d.pieces()),
        ):
            state[part] = {name: learner.whole(name, piece) for name, piece in pieces.items()}
        if self.ranks.rank:
            return {}
        return {part: {name: t.to("cpu", copy=True) for name, t in tensors.items()} for part, tensors in state.items()}

    def step(self, batch: Batch, step: int) -> Tensors:
        """Takes step number `step`, counted from 1, and returns this rank's metrics.

        A network whose gradient is not finite is left as it was, and `grad_norm/g` is then not finite.
        """
        train = self.train
        half_life = min(train.ema_half_life, train.ema_ramp * step * train.batch_size)  # in pictures
        if train.cuda_graphs:  # whose shapes are fixed
            batch = batch._replace(tokens=padded(batch.tokens, self.text.context))
        return self._update(batch.noise.new_full((), 1 - 0.5 ** (train.batch_size / half_life)), *batch)

    def update(self, ema_rate: Tensor, *tensors: Tensor) -> Tensors:
        """Everything that differs between steps is an argument, and under `ddp` nothing in it waits for the device."""
        batch, passes = Batch(*tensors), self.passes
        micro = [Batch(*chunks) for chunks in zip(*(tensor.chunk(passes) for tensor in batch), strict=True)]
        sentences = [self.text(part.tokens).to(part.noise.dtype) for part in micro]
        metrics: Tensors = defaultdict(lambda: batch.noise.new_zeros(()))

        for i, (part, sentence) in enumerate(zip(micro, sentences, strict=True), start=1):
            # With one pass, these pictures and features serve both updates. With more, keeping all their graphs
            # would undo the saving in memory, so they are drawn again below.
            drawn = self.draw(part, sentence, last=True, to_learn=passes == 1)
            real, _ = self.towers(part.pictures.to(sentence.dtype) / 127.5 - 1, self._crops(part.real_crops), False)
            fake = {name: [level.detach() for level in maps] for name, maps in drawn[0].items()}
            wrong = sentence.unflatten(0, (-1, self.train.group_size)).roll(1, dims=1).flatten(0, 1)
            losses, report = self.d.forward(real, fake, sentence, wrong, last=i == passes)
            self.d.backward(losses.mean() / passes, last=i == passes)
            means = torch.stack([losses.detach(), *report.values()]).mean(1) / passes
            for name, mean in zip(["loss/d", *report], means, strict=True):
                metrics[name] += mean
        metrics["grad_norm/d"] = self.d.step()

        share = (1 + 0 * metrics["grad_norm/d"]) / passes  # NaN if that update was skipped, so that this one is too
        with self.d.frozen():
            for i, (part, sentence) in enumerate(zip(micro, sentences, strict=True), start=1):
                fake, embedding = drawn if passes == 1 else self.draw(part, sentence, last=i == passes, to_learn=True)
                agreement = sentence.new_zeros(())
                if embedding is not None:
                    agreement = clip_cosine(embedding, sentence)
                    metrics["loss/clip_cosine"] += agreement.detach() / passes
                    if self.train.semantic_loss == "infonce":
                        agreement = mutual_information(
                            embedding, sentence, self.train.group_size, self.train.temperature
                        )
                loss = generator_loss(self.score(fake, sentence), agreement, self.train.clip_weight)
                self.g.backward(loss * share, last=i == passes)
                metrics["loss/g"] += loss.detach() / passes
        metrics["grad_norm/g"] = self.g.step()
        self._average(ema_rate * metrics["grad_norm/g"].isfinite())
        return dict(metrics)

    def draw(self, batch: Batch, sentence: Tensor, last: bool, to_learn: bool) -> tuple[Features, Tensor | None]:
        """Generated pictures as the towers see them. Only `to_learn` brings a graph and CLIP's embedding."""
        with torch.set_grad_enabled(to_learn):
            pictures = self.g.forward(batch.noise, sentence, last=last)
            return self.towers(pictures, self._crops(batch.fake_crops), to_learn and self.text_is_clip)

    def _crops(self, crops: Tensor) -> Tensor | None:
        return crops if self.train.crop < 1 else None

    def _average(self, rate: Tensor) -> None:
        ema = list(self.ema.values())
        moves = torch._foreach_sub(list(self.g.pieces().values()), ema)
        torch._foreach_mul_(moves, rate)
        torch._foreach_add_(ema, moves)
