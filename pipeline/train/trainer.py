"""What a training step has in common for every model family: backends, the EMA, checkpoint tensors and CUDA graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ...models import kernels
from ..config.changes import at, images_seen
from ..config.schema import Config
from ..data.loader import Batch
from ..data.shards import Shards
from ..data.tokens import padded
from ..distributed.backends.choice import make_learner
from ..distributed.backends.learner import Adam, Tensors
from ..distributed.graphs import Replayed, SideStream
from ..distributed.ranks import Ranks, has_fast_bf16
from ..errors import TigerError
from ..networks.fastpath import FastPath, compiled
from ..networks.pretrained import FrozenEncoders
from ..rng import Purpose, make_rng
from .schedule import rate_factor

State = dict[str, Tensors]  # a checkpoint's tensors, by part


class Trained(NamedTuple):
    module: nn.Module
    rate: float
    max_grad_norm: float | None
    second_order: bool = False  # whether its loss holds a gradient


def wanted_path(config: Config, device: torch.device) -> FastPath:
    train, on_gpu = config.train, device.type == "cuda"
    if train.cuda_graphs and not on_gpu:
        raise TigerError("train.cuda_graphs needs a GPU. Set it to null.")
    graphs, compile = (on_gpu if wish is None else wish for wish in (train.cuda_graphs, train.compile))
    return FastPath(graphs, compile, kernels.available(device))


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    wishes = {"fp32": False, "auto": device.type == "cuda", "fastest": has_fast_bf16(device), "bf16": True}
    return torch.bfloat16 if wishes[config.train.precision] else torch.float32


class Trainer:
    """All that a run trains. A family's subclass gives `build`, `encode` and `update`."""

    def __init__(
        self,
        config: Config,
        frozen: FrozenEncoders,
        ranks: Ranks,
        state: State | None = None,
        path: FastPath | None = None,
    ) -> None:
        """`state` is a checkpoint's tensors, to start from. A part that it lacks starts afresh."""
        self.config, self.ranks, device, state = config, ranks, ranks.device, state or {}
        self.path = path = wanted_path(config, device) if path is None else path
        self.grad_accum_steps = config.train.grad_accum_steps(ranks.size)
        self.bf16 = compute_dtype(config, device) == torch.bfloat16
        dtype = torch.bfloat16 if self.bf16 else None
        self.text, self.towers = frozen.text.to(device, dtype), frozen.towers.to(device, dtype)
        torch.backends.cudnn.benchmark = True
        with torch.random.fork_rng(devices=[]):  # the same on every rank, since FSDP broadcasts nothing
            torch.default_generator.manual_seed(at(config, 0).seed)
            networks = self.build(frozen)
        self.learners, self.buffers = {}, {}
        for part, (module, rate, max_grad_norm, second_order) in networks.items():
            if part in state:
                module.load_state_dict(state[part])
            stored = module.to(device).state_dict()
            self.buffers[part] = {name: buffer for name, buffer in module.named_buffers() if name in stored}
            module.forward = self.fast(module.forward)  # the backend's hooks stay outside
            adam = Adam(rate, (config.train.beta1, config.train.beta2), max_grad_norm)
            self.learners[part] = learner = make_learner(module, adam, second_order, config, ranks)
            if moments := state.get(f"{part}_adam"):
                learner.load_adam_state(moments)
        self.ema = {
            name: self.learners["generator"].local_shard(name, state["ema"][name]) if state else shard.clone()
            for name, shard in self.learners["generator"].local_shards().items()
        }
        self._encode: Any = Replayed(self._encode_parts, device) if path.graphs else self._encode_parts
        # FSDP's and DeepSpeed's hooks run on the host in the middle of a pass, where a graph cannot be cut.
        whole_step = path.graphs and config.parallel.backend == "ddp"
        self._update: Any = Replayed(self._update_all, device) if whole_step else self._update_on_copies
        self.next_batch = SideStream(device)

    def build(self, frozen: FrozenEncoders) -> dict[str, Trained]:
        """The trained networks, by their part in a checkpoint. The one named `generator` has an EMA."""
        raise NotImplementedError

    def prepare(self, shards: Shards, state: State) -> None:
        """Measures what a new run needs of its data. `state` is what it starts from. All ranks call it together."""

    def running_buffers(self) -> list[Tensor]:
        """The buffers that a step may change."""
        return [buffer for buffers in self.buffers.values() for buffer in buffers.values()]

    def encode(self, batch: Batch) -> Any:
        """All that `update` needs of a micro-batch and that does not depend on the trained weights."""
        raise NotImplementedError

    def update(self, micro_batches: list[Any], skipped: frozenset[str]) -> Tensors:
        """Steps the learners, without the `skipped` loss terms, and returns the metrics. It never waits for the device.

        `grad_norm/g` is the generator's gradient's norm, and is not finite if the step is to count as skipped.
        """
        raise NotImplementedError

    def fast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function, self.ranks.rank) if self.path.compile else function

    def step(self, batch: Batch, step: int) -> Tensors:
        """Takes step number `step`, counted from 1, and returns this rank's metrics."""
        config, train, device = self.config, self.config.train, self.ranks.device
        seed = int(make_rng(config.step_seed, Purpose.TORCH, step, self.ranks.rank).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
            batch = batch._replace(tokens=padded(batch.tokens, self.text.context))  # one shape to capture and plan for
        half_life = min(train.ema_half_life, train.ema_ramp * images_seen(config, step))  # in images
        ema_rate = batch.noise.new_full((), 1 - 0.5 ** (train.batch_size / half_life), device=device)
        if train.warmup_steps or train.decay_steps:
            for learner in self.learners.values():
                learner.set_rate(learner.settings.rate * rate_factor(train, step))
        skipped = frozenset(name for name, loss in config.used_losses.items() if step % loss.every)
        return tree_map(torch.clone, self._update(self.next_batch.run(self._encode, batch), skipped, ema_rate))

    def settings(self, step: int) -> dict[str, float]:
        """The learning rates and the batch size of a step, to log beside its metrics."""
        factor = rate_factor(self.config.train, step)
        rates = {f"settings/lr_{part}": learner.settings.rate * factor for part, learner in self.learners.items()}
        return rates | {"settings/batch_size": self.config.train.batch_size}

    def state(self) -> State:
        """Full tensors, whatever the backend. All ranks call it together, and rank 0 gets a copy on the CPU."""
        state = {f"{part}_adam": learner.adam_state() for part, learner in self.learners.items()}
        shards = {part: learner.local_shards() for part, learner in self.learners.items()}
        for part, tensors in {**shards, "ema": self.ema}.items():
            owner = "generator" if part == "ema" else part
            state[part] = {name: self.learners[owner].full_tensor(name, shard) for name, shard in tensors.items()}
            state[part] |= self.buffers[owner]
        if self.ranks.rank:
            return {}
        return tree_map(lambda tensor: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format), state)

    def close(self) -> None:
        for learner in self.learners.values():
            learner.close()

    @torch.no_grad()
    def _encode_parts(self, batch: Batch) -> list[Any]:
        parts = zip(*(tensor.chunk(self.grad_accum_steps) for tensor in batch.to(self.ranks.device)), strict=True)
        return [self.encode(Batch(*part)) for part in parts]

    def _update_on_copies(self, micro_batches: list[Any], *others: Any) -> Tensors:
        """An encoder that is replayed writes the next batch over this one while the update is still reading it."""
        return self._update_all(tree_map(torch.clone, micro_batches) if self.path.graphs else micro_batches, *others)

    def _update_all(self, micro_batches: list[Any], skipped: frozenset[str], ema_rate: Tensor) -> Tensors:
        before = [(buffer, buffer.clone()) for buffer in self.running_buffers()]
        metrics = self.update(micro_batches, skipped)
        taken = metrics["grad_norm/g"].isfinite()
        for buffer, old in before:  # or a skipped step would leave NaN in running statistics
            buffer.copy_(buffer.where(taken, old))
        ema = list(self.ema.values())
        moves = torch._foreach_sub(list(self.learners["generator"].local_shards().values()), ema)
        torch._foreach_mul_(moves, ema_rate * taken)
        torch._foreach_add_(ema, moves)
        return metrics
