"""The checks that come before a job writes anything. A job stops at the first failure; `tiger doctor` lists all."""

import hashlib
import socket
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from .. import plugins, storage
from ..config.schema import Config
from ..data.holding import held_out_share
from ..data.mixture import Mix, open_data
from ..data.options import Options
from ..data.plan import Plan, plan
from ..data.shards import Shards, is_sharded
from ..data.sources.rows import Source
from ..distributed import cluster
from ..distributed.backends.zero_config import engine_config
from ..distributed.launcher import check_world, launched_rank, launched_size
from ..errors import TigerError
from ..evaluate.reference import held_out
from ..runs.run import Run
from ..storage.secrets import redacted
from ..train.starting import check_start
from . import devices, weights
from .nodes import on_nodes, ray_nodes


@dataclass(frozen=True)
class Inputs:
    """A job's data: shards as `data`, or a `source` that may need sharding, and images to score on."""

    data: str | Mix | None = None
    source: str | None = None
    options: Options = field(default_factory=Options)
    eval_source: str | None = None
    eval_split: str | None = None


class Preflight:
    """Each check returns a line on what it found, and keeps what the job needs of that."""

    def __init__(self, config: Config, run: Run, inputs: Inputs, on_ray: bool) -> None:
        self.config, self.run, self.inputs, self.on_ray = config, run, inputs, on_ray
        self.shards: Shards | None = None
        self.sharding: Plan | None = None  # what is still to be sharded
        self.reference: Source | None = None
        self.workers, self.gpu = launched_size(), False
        self.connected = False  # to Ray

    def checks(self) -> dict[str, Callable[[], str]]:
        """Those that need neither torch nor Ray come first, so that a mistake is reported at once."""
        checks = {"settings": self.check_settings, "run": self.check_run}
        if self.inputs.data or self.inputs.source:
            checks["source"] = self.check_source
        if self.inputs.eval_source or self.inputs.options.hold_out:
            checks["eval source"] = self.check_eval_source
        return checks | {"tower names": self.check_names, "devices": self.check_devices}

    def check(self) -> None:
        for check in self.checks().values():
            check()
        if self.sharding:  # otherwise training comes next, and is as quick to find the same faults
            self.check_nodes()

    def check_settings(self) -> str:
        config, train = self.config, self.config.train
        if not self.on_ray and (launched_rank() is not None or not self.inputs.source):
            check_world(config)
        train.check_world_size(size := config.parallel.workers or launched_size())
        if config.parallel.backend == "deepspeed":
            engine_config(config, size)
        if self.inputs.eval_source or self.inputs.options.hold_out:
            if config.vqvae:
                raise TigerError("A tokenizer generates nothing to score. Train it with `tiger train`, on shards.")
            config.check_retrieval()
        return f"{train.steps:,} steps of {train.batch_size} at {config.model.size} px, with {config.parallel.backend}"

    def check_run(self) -> str:
        cluster.check_lasting(self.run.root)
        self.run.check(self.config)
        if (step := self.run.latest_step()) is not None:
            return f"resumes from step {step:,}"
        if self.config.vq and not (self.config.vq.tokenizer or self.config.train.start_from):
            raise TigerError("vq.tokenizer is missing. Name a run of the recipe vq_tokenizer, or a diffusers VQModel.")
        return f"starts from {check_start(self.config).path}" if self.config.train.start_from else "a new run"

    def check_source(self) -> str:
        source, options = self.inputs.source, self.inputs.options
        path = self.inputs.data or source
        assert path
        if source and self._has_sharded(source, options):
            path = f"{self.run.root}/shards"
        elif source and not is_sharded(source, options):
            work = plan(source, f"{self.run.root}/shards", replace(options, size=self.config.model.size))
            self.run.check(self.config, origin=work.origin)
            if not storage.is_file(f"{work.out}/manifest.json"):
                self.sharding = work
                return f"{work.source.layout}, to be made into {len(work.digests):,} shard(s)"
            path = work.out
        self.shards = checked_shards(self.config, self.run, path)
        return f"{self.shards.distinct:,} samples in {self.shards.root}"

    def _has_sharded(self, source: str, options: Options) -> bool:
        """A run keeps to the shards that it made of a source, though files may have been put into that source since."""
        known = self.run.inputs()
        if known.get("source") != source_digest(source, options) or self.run.latest_step() is None:
            return False
        return storage.is_file(f"{self.run.root}/shards/manifest.json")

    def check_eval_source(self) -> str:
        if not self.inputs.eval_source:
            if not self.inputs.source:
                raise TigerError("--hold_out takes its share of a source. Give --source.")
            self.reference = held_out_share(self.inputs.source, self.inputs.options)
            return str(self.reference.split)
        self.reference = found = held_out(self.config, self.inputs.eval_source, self.inputs.eval_split, "--eval_split")
        return found.layout + (f", split {found.split}" if found.split else "")

    def check_names(self) -> str:
        from ..networks.pretrained import check_name

        for name in (names := sorted(weights.tower_names(self.config))):
            check_name(name)
        for name in filter(
            None, [self.config.model.generator, *(t.function for t in self.config.used_losses.values())]
        ):
            plugins.load_object(name)
        return ", ".join(names)

    def check_devices(self) -> str:
        import torch

        if self.on_ray:
            cluster.connect()
            self.connected = True
            from .on_ray import place

            placement = place(self.config)
            self.workers, self.gpu = placement.workers, placement.gpu
            if not self.gpu and devices.needs_gpu(self.config, self.run):
                cause = "Start Ray with --num-gpus." if torch.cuda.is_available() else devices.why_no_gpu()
                raise devices.cpu_refusal(self.config, self.run, f"no node of the Ray cluster has one. {cause}")
        else:
            devices.check_gpu(self.config, self.run)
            self.gpu = self.config.train.device != "cpu" and torch.cuda.is_available()
        return f"{self.workers} {'GPU' if self.gpu else 'CPU'} worker(s){', on Ray' if self.on_ray else ''}"

    def check_nodes(self, scoring: bool = False) -> None:
        """Has each node that may train use its GPU and load the towers, and with `scoring` the scoring networks."""
        if not self.gpu and not weights.weight_sources(self.config, scoring):
            return
        check = partial(_check_node, self.config, self.run, scoring)
        if self.on_ray:
            on_nodes((node, check) for node in ray_nodes() if node.slots(self.gpu))
        else:
            check()


def _check_node(config: Config, run: Run, scoring: bool) -> None:
    devices.check_gpu(config, run)
    try:
        weights.load_towers(config, run)
        for role in weights.scoring_roles(config) if scoring else ():
            weights.load_scoring_network(config, role)
    except (TigerError, OSError) as error:
        raise TigerError(f"On {socket.gethostname()}: {error}") from None


def source_digest(source: str, options: Options) -> str:
    """Tells whether a command names the source as an earlier one did, without storing an address's credentials."""
    where = source if "://" in source else storage.resolve(source)
    chosen = {key: value for key, value in asdict(options).items() if value and key != "fetching"}
    return hashlib.sha256(redacted(repr([where, sorted(chosen.items())])).encode()).hexdigest()


def open_shards(path: str | Mix, run: Run) -> Shards:
    """A run keeps to the samples that it began with, though more of a list's links may have been fetched since."""
    latest = run.latest()
    return open_data(path, as_of=latest.record["data"]["fingerprint"] if latest else None)


def checked_shards(config: Config, run: Run, path: str | Mix) -> Shards:
    shards = open_shards(path, run)
    run.check(config, origin=shards.origin, fingerprint=shards.fingerprint)
    if shards.image_size < config.model.size:
        raise TigerError(
            f"{shards.root} holds images of {shards.image_size} px, too small to teach {config.model.size} px. "
            f"Shard again with --size {config.model.size}, or lower model.size."
        )
    shards.check_files()
    return shards
