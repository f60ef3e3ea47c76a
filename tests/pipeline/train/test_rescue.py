import json
import random

import pytest
import torch
from mlflow import MlflowClient

from tests.checks import checksums
from tests.forking import exit_codes, fork
from tests.making import SHORT, logged, refusal, tiger
from tests.servers import free_ports
from tests.tracked import history
from tiger_gan.pipeline.config.recipes import stored_config
from tiger_gan.pipeline.distributed import cluster
from tiger_gan.pipeline.runs.run import Run
from tiger_gan.pipeline.train import loop
from tiger_gan.pipeline.train.rescue import has_collapsed
from tiger_gan.pipeline.train.trainer import Trainer


def sabotaged(faults, real=Trainer.step):
    """A step that damages the generator, as `faults` say: after so many rescues, which one from which step on."""

    @torch.no_grad()
    def damage(fault, generator):
        for name, weight in generator.local_shards().items():
            if fault == "nan":
                weight.fill_(torch.nan)
            elif name == "stem.weight":  # it stays as sensitive to the caption as it was
                weight.zero_()

    def step(self, batch, number):
        metrics = real(self, batch, number)
        fault, first = faults.get(self.config.train.reseed, (None, 0))
        if fault and number >= first:
            damage(fault, self.learners["generator"])
        return metrics

    return step


def train_sabotaged(faults, *words):
    Trainer.step, loop.STREAK = sabotaged(faults), 2
    tiger(*words)


@pytest.mark.parametrize("backend", ["ddp", "deepspeed"])
def test_two_ranks_recover_from_nan_and_from_collapse_and_the_record_repeats_it(shards, tmp_path, backend):
    nan, collapse = random.randint(1, 2), random.randint(4, 6)
    print(faults := {0: ("nan", nan), 1: ("collapse", collapse)})

    def on_two_ranks(faults, *words):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0]), **cluster.loopback_collectives()}
        shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        words = ("train", "--data", shards, "--parallel.backend", backend, *words)
        return exit_codes([fork(train_sabotaged, faults, *words, RANK=r, LOCAL_RANK=r, **shared) for r in "01"])

    run = tmp_path / "run"
    assert on_two_ranks(faults, *SHORT, "--run", run) == [0, 0]
    assert [(change.step, change.new) for change in stored_config(f"{run}/config.yaml").changes] == [(0, 1), (3, 2)]
    assert [(record["step"], record["skipped_steps"]) for record in logged(run)] == [(n, 0) for n in range(1, 7)]
    notes = [path.read_text() for path in sorted((run / "notes").iterdir())]
    assert ["diverged" in notes[0], "has collapsed" in notes[1], "back to step 3" in notes[1]] == [True] * 3
    left = json.loads((run / "abandoned/1/metrics.jsonl").read_text().splitlines()[0])
    assert left["step"] == 4 and left["loss/d"] != logged(run)[3]["loss/d"]
    client = MlflowClient(f"sqlite:///{run}/mlflow/mlflow.db")
    (tracked,) = client.search_runs(["1"], "attributes.run_name = 'run'")
    assert history(client, tracked, "loss/d") == [(record["step"], record["loss/d"]) for record in logged(run)]
    if backend == "ddp":
        assert on_two_ranks({}, "--config", run / "config.yaml", "--run", tmp_path / "again") == [0, 0]
        assert checksums(tmp_path / "again") == checksums(run)


def test_after_a_few_tries_it_stops_with_no_collapsed_checkpoint(trained, tmp_path, monkeypatch):
    tiger("branch", trained, tmp_path, "--train.steps", 7, "--train.rescues", 1)
    monkeypatch.setattr(Trainer, "step", sabotaged(dict.fromkeys(range(9), ("collapse", 7))))
    assert "each of 2 tries from step 6" in refusal("train", "--run", tmp_path)
    assert checksums(tmp_path) == checksums(trained)
    assert Run(str(tmp_path)).state() == "FAILED"


def test_the_dip_of_a_healthy_runs_first_steps_is_no_collapse():
    assert not has_collapsed(0.63, peak=3.9)  # `demo`, at step 15
    assert has_collapsed(0.63, peak=30)
