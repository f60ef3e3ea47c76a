"""One training step: the discriminator, then the generator against the stepped discriminator, then the EMA."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ...models import kernels
from ...models.losses import clip_cosine, generator_loss, mutual_information
from ...models.towers import Features
from ..config import Config
from ..data.loader import Batch
from ..errors import TigerError
from ..fastpath import FastPath, compiled
from ..graphs import Replayed, SideStream
from ..pretrained import Frozen
from ..tokens import padded
from .backends.choice import make_learners
from .backends.learner import Tensors
from .networks import build_discriminator, build_generator
from .ranks import Ranks


class Encoded(NamedTuple):
    """A micro-batch after the frozen encoders. Nothing in it depends on the trained weights."""

    real: Features
    sentence: Tensor
    noise: Tensor
    fake_crops: Tensor


def wanted_path(config: Config, device: torch.device) -> FastPath:
    train, on_gpu = config.train, device.type == "cuda"
    if train.cuda_graphs and not on_gpu:
        raise TigerError("train.cuda_graphs needs a GPU. Set it to null.")
    graphs, compile = (on_gpu if wish is None else wish for wish in (train.cuda_graphs, train.compile))
    return FastPath(graphs, compile, kernels.available(device))


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    precision = config.train.precision
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and device.type == "cuda") else torch.float32


class Gan:
    """All that a run trains. `state` is a checkpoint's tensors, to start from."""

    def __init__(
        self,
        config: Config,
        frozen: Frozen,
        ranks: Ranks,
        state: dict[str, Tensors] | None = None,
        path: FastPath | None = None,
    ) -> None:
        self.train = train = config.train
        self.path = path = wanted_path(config, ranks.device) if path is None else path
        self.ranks, self.passes = ranks, train.passes(ranks.size)
        bf16 = compute_dtype(config, ranks.device) == torch.bfloat16
        with torch.random.fork_rng(devices=[]):  # the same on every rank, since FSDP broadcasts nothing
            torch.default_generator.manual_seed(config.seed)
            generator = build_generator(config, frozen.text.dim, bf16).use_triton(path.triton)
            discriminator = build_discriminator(config, frozen, bf16)
        if state:
            generator.load_state_dict(state["generator"])
        if state and "heads" in state:
            discriminator.load_state_dict(state["heads"])
        self.text = frozen.text.to(ranks.device, torch.bfloat16 if bf16 else None)
        self.towers: Any = frozen.towers.to(ranks.device, torch.bfloat16 if bf16 else None)
        self.text_is_clip = not config.text
        self.score: Any = discriminator.score
        torch.backends.cudnn.benchmark = True
        if path.compile:
            for module in (generator, discriminator):  # `forward` alone: backends' hooks stay outside
                module.forward = compiled(module.forward, ranks.rank)  # type: ignore[method-assign]
            self.towers, self.score = compiled(self.towers.forward), compiled(self.score)
        self.g, self.d = make_learners(generator.to(ranks.device), discriminator.to(ranks.device), config, ranks)
        self.ema = {
            name: self.g.local_shard(name, state["ema"][name]) if state else shard.clone()
            for name, shard in self.g.local_shards().items()
        }
        for learner, part in ((self.g, "generator_adam"), (self.d, "heads_adam")):
            if state and state[part]:
                learner.load_adam_state(state[part])
        self._encode: Any = Replayed(self.encode, ranks.device) if path.graphs else self.encode
        # FSDP's and DeepSpeed's hooks run on the host in the middle of a pass, where a graph cannot be cut.
        whole_step = path.graphs and config.parallel.backend == "ddp"
        self._update: Any = Replayed(self.update, ranks.device) if whole_step else self.update
        self._ahead = SideStream(ranks.device)

    def state(self) -> dict[str, Tensors]:
        """Whole tensors, whatever the back end. All ranks call it together, and rank 0 gets a copy on the CPU."""
        state = {"generator_adam": self.g.adam_state(), "heads_adam": self.d.adam_state()}
        for part, learner, shards in (
            ("generator", self.g, self.g.local_shards()),
            ("ema", self.g, self.ema),
            ("heads", self.d, self.d.local_shards()),
        ):
            state[part] = {name: learner.full_tensor(name, shard) for name, shard in shards.items()}
        if self.ranks.rank:
            return {}
        return tree_map(lambda tensor: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format), state)

    def step(self, batch: Batch, step: int) -> Tensors:
        """Takes step number `step`, counted from 1, and returns this rank's metrics.

        A network whose gradient is not finite is left as it was, and `grad_norm/g` is then not finite.
        """
        train = self.train
        half_life = min(train.ema_half_life, train.ema_ramp * step * train.batch_size)  # in pictures
        if self.ranks.device.type == "cuda":  # so that there is one shape to capture and plan for
            batch = batch._replace(tokens=padded(batch.tokens, self.text.context))
        micro = self._ahead.run(self._encode, batch)
        ema_rate = micro[0].noise.new_full((), 1 - 0.5 ** (train.batch_size / half_life))
        return tree_map(torch.clone, self._update(ema_rate, micro))

    @torch.no_grad()
    def encode(self, batch: Batch) -> list[Encoded]:
        micro = []
        for chunks in zip(*(tensor.chunk(self.passes) for tensor in batch.to(self.ranks.device)), strict=True):
            part = Batch(*chunks)
            real, _ = self.towers(part.pictures.to(part.noise.dtype) / 127.5 - 1, self._crops(part.real_crops), False)
            micro.append(Encoded(real, self.text(part.tokens).to(part.noise.dtype), part.noise, part.fake_crops))
        return micro

    def update(self, ema_rate: Tensor, micro: list[Encoded]) -> Tensors:
        """Everything that differs between steps is an argument, and under `ddp` nothing in it waits for the device."""
        passes = self.passes
        metrics: Tensors = defaultdict(lambda: ema_rate.new_zeros(()))

        for i, part in enumerate(micro, start=1):
            # With one pass, these pictures and features serve both updates. With more, keeping all their graphs
            # would undo the saving in memory, so they are drawn again below.
            drawn = self.draw(part, last=True, to_learn=passes == 1)
            fake = {name: [level.detach() for level in maps] for name, maps in drawn[0].items()}
            wrong = part.sentence.unflatten(0, (-1, self.train.group_size)).roll(1, dims=1).flatten(0, 1)
            losses, report = self.d.forward(part.real, fake, part.sentence, wrong, last=i == passes)
            self.d.backward(losses.mean() / passes, last=i == passes)
            means = torch.stack([losses.detach(), *report.values()]).mean(1) / passes
            for name, mean in zip(["loss/d", *report], means, strict=True):
                metrics[name] += mean
        self._ahead.release()  # the next batch is encoded while the gradients are exchanged
        metrics["grad_norm/d"] = self.d.step()

        share = (1 + 0 * metrics["grad_norm/d"]) / passes  # NaN if that update was skipped, so that this one is too
        with self.d.frozen():
            for i, part in enumerate(micro, start=1):
                sentence = part.sentence
                fake, embedding = drawn if passes == 1 else self.draw(part, last=i == passes, to_learn=True)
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

    def draw(self, part: Encoded, last: bool, to_learn: bool) -> tuple[Features, Tensor | None]:
        """Generated pictures as the towers see them. Only `to_learn` brings a graph and CLIP's embedding."""
        with torch.set_grad_enabled(to_learn):
            pictures = self.g.forward(part.noise, part.sentence, last=last)
            return self.towers(pictures, self._crops(part.fake_crops), to_learn and self.text_is_clip)

    def close(self) -> None:
        self.g.close()
        self.d.close()

    def _crops(self, crops: Tensor) -> Tensor | None:
        return crops if self.train.crop < 1 else None

    def _average(self, rate: Tensor) -> None:
        ema = list(self.ema.values())
        moves = torch._foreach_sub(list(self.g.local_shards().values()), ema)
        torch._foreach_mul_(moves, rate)
        torch._foreach_add_(ema, moves)
