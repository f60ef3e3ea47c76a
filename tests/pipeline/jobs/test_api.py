import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiger_gan
from tests.checks import checksums
from tests.forking import exit_codes, fork
from tests.making import logged, run_process
from tests.servers import free_ports
from tiger_gan.pipeline.distributed import cluster
from tiger_gan.pipeline.jobs import api

SHORT = {"base": "tiny", "model": {"deep_fusions": 1}, "train": {"steps": 3, "batch_size": 4, "group_size": 2}}


def test_a_dict_trains_from_a_thread_as_the_command_does(trained, shards, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tiger_gan.train, SHORT, data=shards, run=tmp_path).result()
    assert checksums(tmp_path) == checksums(trained / "checkpoints/00000003")
    assert SHORT["base"] == "tiny"
    (log,) = (tmp_path / "logs").iterdir()
    assert "Z rank0 DEBUG Saved the checkpoint of step 3." in log.read_text()


def test_mistakes_are_raised_before_anything_is_written(shards, tmp_path):
    with pytest.raises(tiger_gan.TigerError, match=r"Did you mean train.steps"):
        tiger_gan.train({"train": {"step": 1}}, shards, tmp_path)
    with pytest.raises(tiger_gan.TigerError, match="module:name"):
        tiger_gan.train({"losses": {"mine": {"function": print}}}, shards, tmp_path)
    with api._training, pytest.raises(tiger_gan.TigerError, match="training already"):
        tiger_gan.train(SHORT, shards, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_package_exports_its_names_without_loading_torch():
    code = "import sys; from tiger_gan import Metric, train; print('torch' in sys.modules)"
    assert run_process(sys.executable, "-c", code).stdout == "False\n"
    assert all(getattr(tiger_gan, name).__name__ == name for name in tiger_gan.__all__)


def test_under_a_launcher_the_rank_that_fails_first_gives_the_reason(shards, tmp_path):
    config = {**SHORT, "losses": {"greedy": {"function": "tests.greedy:greedy", "every": 2}}}
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0]), **cluster.loopback_collectives()}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [
        fork(tiger_gan.train, config, shards, tmp_path / "run", RANK=rank, LOCAL_RANK=rank, **shared) for rank in "01"
    ]
    assert exit_codes(ranks) == [1, 1]
    facts = json.loads((tmp_path / "run/run.json").read_text())
    assert (facts["status"], facts["reason"][:21]) == ("FAILED", "Rank 1: Out of memory")
    assert [record["step"] for record in logged(tmp_path / "run")] == [1]
    (log,) = (tmp_path / "run/logs").glob("*-rank1-*")
    assert "rank1 ERROR Out of memory" in log.read_text() and "in greedy" in log.read_text()


@pytest.mark.ray
def test_on_ray_a_worker_that_runs_out_of_memory_is_not_restarted(shards, tmp_path):
    config = {**SHORT, "train": {"batch_size": 8, "group_size": 2}, "parallel": {"workers": 2}}
    config["losses"] = {"greedy": {"function": "tests.greedy:greedy"}}
    with ThreadPoolExecutor(1) as pool, pytest.raises(tiger_gan.TigerError, match="Out of memory, with 4 images"):
        pool.submit(tiger_gan.train, config, shards, tmp_path / "run").result()
    assert "Add --train.micro_batch 2" in json.loads((tmp_path / "run/run.json").read_text())["reason"]
    assert sorted(log.name.split("-")[2] for log in (tmp_path / "run/logs").iterdir()) == ["driver", "rank0", "rank1"]
