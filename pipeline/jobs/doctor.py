"""`tiger doctor`: tells whether a job would start, and how fast its data and its gradients would move."""

import os
import socket
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from ..config.recipes import with_flags
from ..config.schema import Config
from ..data.shards import Shards
from ..distributed.launcher import join_world, launched_rank
from ..distributed.ranks import Ranks
from ..errors import TigerError
from ..evaluate.pool import working
from ..runs.run import Run
from ..storage import lease
from ..storage.secrets import redacted
from . import all_reduce, probes, weights
from .findings import Finding, attempt
from .nodes import on_nodes, ray_nodes
from .preflight import Inputs, Preflight

LIMIT_SECONDS = 110.0  # for one check
STORAGE = "Name a --run that every node can write to: on a shared disk, or on S3 with the AWS_ variables set."
NETWORK = "Check that the nodes reach each other, and NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."


def doctor(config: Config, folder: str | None, inputs: Inputs, download: bool = False) -> None:
    """Prints a line for each check, and raises if any has failed. Under a launcher, every rank calls it."""
    launched = launched_rank() is not None
    pretrains = not inputs.data and bool(inputs.eval_source or inputs.options.hold_out or "RAY_ADDRESS" in os.environ)
    on_ray = not launched and (pretrains or (config.parallel.workers or 1) > 1)
    with _time_limit("ranks", NETWORK):  # they meet on their CPUs, so that a node with no GPU can say so
        ranks = join_world(with_flags(config, ["--train.device=cpu"])) if launched else Ranks(torch.device("cpu"))
    with tempfile.TemporaryDirectory(prefix="tiger-") as nowhere:
        job = Preflight(config, Run(folder or f"{nowhere}/run"), inputs, on_ray)
        report = Doctor(job, ranks, has_run=bool(folder), download=download)
        report.examine()
    failed = ranks.gather(report.failed)[0]  # a launcher ends all the ranks when one exits, so they wait for the report
    ranks.leave()
    if failed and ranks.rank:
        raise SystemExit(1)
    if failed:
        raise TigerError(f"The job is not ready. These checks failed: {', '.join(failed)}.")
    if not ranks.rank:
        print("No check has failed.")


@dataclass(frozen=True)
class NodeChecks:
    """What a node is asked to try."""

    config: Config
    run: Run
    drivers_file: str | None
    shards: Shards | None
    workers: int
    gpu: bool
    scoring: bool
    download: bool

    def __call__(self, trains: bool = True) -> list[Finding]:
        config, here = self.config, partial(attempt, node=socket.gethostname())
        found = []
        if self.drivers_file:
            check = partial(probes.shared_storage, self.run.root, self.drivers_file)
            found.append(here("storage", check, remedy=STORAGE))
        if not trains:
            return found
        found += [here("GPUs", partial(probes.gpus, config, self.run, self.gpu)), here("compiler", probes.compiler)]
        loads = {"weights": partial(weights.load_towers, config, self.run)}
        for role in weights.scoring_roles(config) if self.scoring else ():
            loads[f"scoring {role}"] = partial(weights.load_scoring_network, config, role)
        remedy = "" if self.download else "Without --download, only the cache was tried."
        with nullcontext() if self.download else weights.cache_only():
            found += [here(name, load, remedy=remedy) for name, load in loads.items()]
        if self.shards:
            found.append(here("loader", partial(probes.loader, config, self.shards, self.workers, self.gpu)))
        return found


class Doctor:
    """Rank 0 checks what the job's driver would, and prints what all the nodes find."""

    def __init__(self, job: Preflight, ranks: Ranks, has_run: bool, download: bool) -> None:
        self.job, self.ranks, self.has_run, self.download = job, ranks, has_run, download
        self.failed: list[str] = []
        self.shards: Shards | None = None
        self.drivers_file: str | None = None

    def examine(self) -> None:
        with ExitStack() as stack:
            if not self.ranks.rank:
                self._check_job()
                self._check_storage(stack)
            self._check_nodes()
        self._check_all_reduce()
        if not self.ranks.rank:
            self._check("MLflow", self._mlflow, "Correct tracking.uri or MLFLOW_TRACKING_URI, or start the server.")

    def _report(self, finding: Finding) -> None:
        if finding.status == "FAIL" and finding.name not in self.failed:
            self.failed.append(finding.name)
        if not self.ranks.rank:
            print(redacted(str(finding)), flush=True)

    def _check(self, name: str, check: Callable[[], str], remedy: str = "") -> None:
        with _time_limit(name, remedy):
            self._report(attempt(name, check, remedy=remedy))

    def _check_job(self) -> None:
        job = self.job
        for name, check in job.checks().items():
            self._check(name, check)
        self.shards = job.shards
        if not (job.inputs.data or job.inputs.source):
            self._report(Finding("skip", "source, loader", "give --source or --data"))
        elif job.sharding and job.sharding.source.downloads:
            self._report(Finding("skip", "images, loader", "no URL of the list is fetched"))
        elif job.sharding:
            self._check("images", self._images)
        if job.reference:
            self._check("scoring", self._scoring)

    def _images(self) -> str:
        work = self.job.sharding
        assert work
        self.shards = probes.Excerpt(
            work.source, work.options, needs_captions=not (work.table or work.options.caption_template)
        )
        return f"read the first {self.shards.samples}"

    def _scoring(self) -> str:
        assert self.job.reference
        if self.job.connected:
            with working(self.job.config, on_ray=True):  # which refuses scoring workers that the cluster cannot hold
                pass
        return probes.reference(self.job.config.eval, self.job.reference)

    def _check_storage(self, stack: ExitStack) -> None:
        root = self.job.run.root

        def write() -> str:
            self.drivers_file = stack.enter_context(probes.probe_file(root))
            lease._wait_for_the_dead(f"{root}/{lease.NAME}", root)
            return f"{root} is writable, and no job is using it"

        if self.has_run:
            self._check("run folder", write)
        else:
            self._report(Finding("skip", "storage", "give --run"))

    def _check_nodes(self) -> None:
        job, ranks = self.job, self.ranks
        scoring = self.download or bool(job.inputs.eval_source or job.inputs.options.hold_out)
        workers = job.workers if job.workers in job.config.train.world_sizes else 1
        checks = NodeChecks(
            job.config, job.run, self.drivers_file, self.shards, workers, job.gpu, scoring, self.download
        )
        checks = ranks.gather(checks)[0]
        with nullcontext() if self.download else _time_limit("nodes", "Check their disks and their GPUs."):
            if job.connected:
                nodes = [node for node in ray_nodes() if node.cpus]  # those that do not train still shard
                each = on_nodes((node, partial(checks, trains=bool(node.slots(job.gpu)))) for node in nodes)
            else:
                each = ranks.gather([] if ranks.local_rank else checks())
        loaded = defaultdict(set)
        for finding in (finding for findings in each for finding in findings):
            self._report(finding)
            if finding.status == "ok" and finding.name.startswith(("weights", "scoring")):
                loaded[finding.name].add(finding.text)
        for name in [name for name, digests in loaded.items() if len(digests) > 1]:
            self._report(Finding("FAIL", name, "The nodes' weights differ. Give them all a copy of one cache."))

    def _check_all_reduce(self) -> None:
        job, ranks = self.job, self.ranks
        if ranks.any(bool({"devices", "GPUs"} & set(self.failed))):
            self._report(Finding("skip", "all-reduce", "it needs the devices"))
        elif launched_rank() is not None:
            measure = partial(all_reduce.under_launcher, job.config, ranks)
            with _time_limit("all-reduce", NETWORK):
                found = ranks.gather(attempt("all-reduce", measure, remedy=NETWORK))
            self._report(next((finding for finding in found if finding.status == "FAIL"), found[0]))
        elif job.on_ray and (job.workers > 1 or job.gpu):
            self._check("all-reduce", partial(all_reduce.on_ray, job.workers, job.gpu), NETWORK)
        else:
            self._report(Finding("skip", "all-reduce", "there is one worker"))

    def _mlflow(self) -> str:
        from ..tracking.mirror import Mirror

        mirror, name = Mirror(self.job.run, self.job.config), self.job.config.tracking.experiment
        if mirror.uri.startswith("sqlite"):  # to open it would be to make it
            return "no server is needed: the job writes to SQLite"
        experiment = mirror.client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage != "active":
            raise TigerError(f"The experiment {name} is deleted. Restore it, or change tracking.experiment.")
        return f"{mirror.uri} answers"


@contextmanager
def _time_limit(name: str, remedy: str) -> Iterator[None]:
    """Ends the process if the block hangs, as one in NCCL or on a dead mount cannot be interrupted."""

    def end() -> None:
        print(Finding("FAIL", name, f"No answer in {LIMIT_SECONDS:g} s. {remedy}"), flush=True)
        os._exit(1)

    timer = threading.Timer(LIMIT_SECONDS, end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
