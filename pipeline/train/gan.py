"""The GAN's training step: the discriminator, and then the generator against the stepped discriminator."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...models.objective import Generated, Term, discriminator_terms, generator_terms, mutual_information, weighted_sum
from ...models.statistics import sentence_std
from ...models.towers import Features
from ..config.schema import Config
from ..data.loader import Batch
from ..data.shards import Shards
from ..distributed.backends.learner import Tensors
from ..distributed.backends.orthogonal import convolution_weights, orthogonalised
from ..networks.build import build_discriminator, build_generator
from ..networks.pretrained import FrozenEncoders
from ..plugins import load_object
from .calibration import measure
from .trainer import State, Trained, Trainer


class Encoded(NamedTuple):
    real: Features
    sentence: Tensor
    condition: Tensor  # the caption as the heads take it
    noise: Tensor
    fake_crops: Tensor


def objective(config: Config) -> dict[str, dict[str, Term]]:
    """Each network's terms: the paper's, and then the user's."""
    train, has_embedding = config.train, "clip" in config.used_towers and not config.text
    infonce = partial(mutual_information, group_size=train.group_size, temperature=train.temperature)
    terms = {
        "generator": generator_terms(
            train.clip_weight if has_embedding else None,
            infonce if train.semantic_loss == "infonce" else None,
            train.matching_weight if train.coupling else None,
        ),
        "discriminator": discriminator_terms(config.heads.per_token),
    }
    for name, loss in config.used_losses.items():
        terms[loss.network][name] = Term(load_object(loss.function), loss.weight)
    return terms


class Gan(Trainer):
    def build(self, frozen: FrozenEncoders) -> dict[str, Trained]:
        config, self.terms = self.config, objective(self.config)
        generator = build_generator(config, self.text.dim, self.bf16).use_triton(self.path.triton)
        discriminator = build_discriminator(config, frozen, self.bf16, self.terms["discriminator"])
        self.statistics = discriminator.statistics
        self.features, self.score = self.fast(self._features), self.fast(discriminator.score)
        self.orthogonal = convolution_weights(generator) if config.train.orthogonal_step else []
        return {
            "generator": Trained(generator, config.train.lr_g, config.train.max_grad_norm_g),
            "heads": Trained(discriminator, config.train.lr_d, config.train.max_grad_norm_d, second_order=True),
        }

    def prepare(self, shards: Shards, state: State) -> None:
        """Calibrates each network that needs it and does not come from `state`."""
        light = self.config.model.blocks == "light" and "generator" not in state
        statistics = None if "heads" in state else self.statistics
        if not (light or statistics):
            return
        measured: Any = None if self.ranks.rank else measure(self, shards, statistics, state.get("generator"))
        sentences, fitted = self.ranks.gather(measured)[0]
        if light:
            self.buffers["generator"]["sentence_mean"].copy_(sentences.mean(0))
            self.buffers["generator"]["sentence_std"].copy_(sentence_std(sentences))
        if statistics:
            statistics.load_state_dict(fitted)

    def running_buffers(self) -> list[Tensor]:
        """The heads' are the calibration's, which are large and never change."""
        return list(self.buffers["generator"].values())

    def encode(self, batch: Batch) -> Encoded:
        real, _ = self.features(batch.images.to(batch.noise.dtype) / 127.5 - 1, self._crops(batch.real_crops), False)
        sentence, noise = self.text(batch.tokens).to(batch.noise.dtype), batch.noise
        condition = self.statistics.topics(sentence) if self.statistics else sentence
        if self.statistics and (correlation := self.config.train.coupling):
            noise = self.statistics.coupled(noise, self.statistics.code(real, condition), correlation)
        return Encoded(real, sentence, condition, noise, batch.fake_crops)

    def update(self, micro_batches: list[Encoded], skipped: frozenset[str]) -> Tensors:
        g, d, count = self.learners["generator"], self.learners["heads"], len(micro_batches)
        metrics: Tensors = {}

        def report(values: Tensors) -> None:
            means = (
                torch.stack(torch.broadcast_tensors(*values.values())).detach().view(len(values), -1).mean(1) / count
            )
            for name, mean in zip(values, means, strict=True):
                metrics[name] = metrics[name] + mean if name in metrics else mean

        for i, part in enumerate(micro_batches, start=1):
            # Without accumulation, these images and features serve both updates. With it, keeping all their graphs
            # would undo the saving in memory, so they are generated again below.
            generated = self.generate(part, last=True, to_learn=count == 1)
            fake = {name: [level.detach() for level in maps] for name, maps in generated[1].items()}
            wrong = part.condition.unflatten(0, (-1, self.config.train.group_size)).roll(1, dims=1).flatten(0, 1)
            loss, values = d.forward(part.real, fake, part.condition, wrong, tuple(sorted(skipped)), last=i == count)
            d.backward(loss.mean() / count, last=i == count)
            report({"loss/d": loss, **values})
        self.next_batch.release()  # it is encoded while the gradients are exchanged
        metrics["grad_norm/d"] = d.step()

        share = (1 + 0 * metrics["grad_norm/d"]) / count  # NaN if that update was skipped, so that this one is too
        terms = {name: term for name, term in self.terms["generator"].items() if name not in skipped}
        with d.frozen():
            for i, part in enumerate(micro_batches, start=1):
                images, fake, embedding = generated if count == 1 else self.generate(part, i == count, to_learn=True)
                score = self.score(fake, part.condition)
                seen = Generated(images, part.noise, part.sentence, fake, embedding, score, part.real)
                loss, values = weighted_sum(terms, seen)
                g.backward(loss.mean() * share, last=i == count)
                report({"loss/g": loss, **{f"loss/{name}": value for name, value in values.items()}})
        with orthogonalised(g, self.orthogonal, self.config.train.orthogonal_step or 0):
            metrics["grad_norm/g"] = g.step()
        return metrics

    def generate(self, part: Encoded, last: bool, to_learn: bool) -> tuple[Tensor, Features, Tensor | None]:
        """Images, and what the towers see in them. Only `to_learn` brings a graph and CLIP's embedding."""
        with torch.set_grad_enabled(to_learn):
            images = self.learners["generator"].forward(part.noise, part.sentence, last=last)
            # A coupled image is to match the real one's crop, so it is seen whole.
            crops = None if self.config.train.coupling else self._crops(part.fake_crops)
            return images, *self.features(images, crops, to_learn and not self.config.text)

    def _features(self, images: Tensor, crops: Tensor | None, pooled: bool) -> tuple[Features, Tensor | None]:
        features, embedding = self.towers(images, crops, pooled)
        return self.statistics.standardised(features) if self.statistics else features, embedding

    def _crops(self, crops: Tensor) -> Tensor | None:
        return crops if self.config.train.crop < 1 else None
