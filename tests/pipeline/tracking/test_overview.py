import json
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow import MlflowClient
from PIL import Image

from tests.forking import exit_codes, fork_tiger
from tests.making import contents, logged, put, refusal, run_process, tiger, wait_until
from tests.servers import free_ports, mlflow_server
from tests.tracked import history, only_run
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.config.recipes import stored_config
from tiger_gan.pipeline.runs.run import Run
from tiger_gan.pipeline.tracking import following, mirror
from tiger_gan.pipeline.tracking.dashboard import mirrors_of
from tiger_gan.pipeline.tracking.description import users_part

DESCRIPTION = "mlflow.note.content"
SCORES = {
    f"scores/1/0000000{step}.json": json.dumps({"time": 1, "scores": {"fid": fid}, "protocol": {}})
    for step, fid in ((0, 9), (6, 5))
}


def synced(folder):
    (one,) = mirrors_of([Run(str(folder))], local=False)
    id = one.sync().run_id
    return one.client, one.client.get_run(id)


@pytest.mark.long
def test_a_server_shows_a_live_run_on_s3_its_stop_its_kill_and_its_copy_apart(trained, bucket, tmp_path, monkeypatch):
    with mlflow_server(tmp_path, free_ports(1)[0]) as uri:
        endless = ("--train.steps", 9999, "--checkpoint.every", 9999, "--tracking.uri", uri)
        tiger("branch", trained, run := f"{bucket}/run", *endless)
        client, tracked = synced(run)

        def now():
            return client.get_run(tracked.info.run_id)

        job = fork_tiger("train", "--run", run)
        wait_until(lambda: len(history(client, tracked, "loss/d")) > 6 and now().info.status == "RUNNING", every=0.5)
        assert job.is_alive()
        job.terminate()
        assert exit_codes([job]) == [75]
        text, step = now().data.tags[DESCRIPTION], Run(run).latest_step()
        assert text.startswith(f"**Stopped** at step {step} ") and f"Resume it.\n\n    tiger train --run {run}" in text
        client.set_tag(tracked.info.run_id, DESCRIPTION, f"{text}\n\nMy own note.")

        job = fork_tiger("train", "--run", run)
        wait_until(lambda: Run(run).state() == "RUNNING", every=0.1)
        job.kill(), job.join()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        tiger("dashboard", run)
        text = now().data.tags[DESCRIPTION]
        assert text.startswith("My own note.\n\n**Went silent**") and now().info.status == "KILLED"
        assert re.search(rf"(?s)Stopped, with a checkpoint at step {step}\..*Resumed from step {step}\.", text)

        copy = put(tmp_path / "run", {name: storage.read(f"{run}/{name}") for name in storage.sizes(run)})
        _, copied = synced(copy)
        assert copied.info.run_id != tracked.info.run_id and now().data.tags[DESCRIPTION] == text
        assert copied.data.tags["tiger.model"] != tracked.data.tags["tiger.model"]
        assert history(client, copied, "loss/d") == history(client, tracked, "loss/d")
        client.delete_experiment(tracked.info.experiment_id)
        assert "experiment tiger-gan is deleted" in refusal("dashboard", run)


def test_a_copied_and_moved_run_opens_whole_and_its_snippet_generates(trained, tmp_path):
    before, first = contents(trained), put(shutil.copytree(trained, tmp_path / "first"), SCORES)
    synced(first)
    client, tracked = synced(moved := first.rename(tmp_path / "on a laptop"))
    assert tracked.info.run_id == only_run(trained)[1].info.run_id
    assert len(client.list_artifacts(tracked.info.run_id, "grids")) == 3
    assert history(client, tracked, min(tracked.data.metrics)) == [(0, 9), (6, 5)]
    assert min(tracked.data.metrics).endswith("fid - lower is better")
    text = tracked.data.tags[DESCRIPTION]
    assert "main score is **fid**, and lower is better" in text and f"--run '{moved}' --train.steps 12" in text
    assert re.search(r"!\[.*path=preview.png.*step=6", text) and list(moved.glob("mlflow/artifacts/*/*/preview.png"))
    run_process(sys.executable, "-c", re.search("(?s)```python\n(.*models:/.*)```", text)[1], cwd=tmp_path)
    assert Image.open(tmp_path / "bird.png").size == (64, 64)
    assert contents(trained) == before and not first.exists()


def test_a_store_that_two_open_at_once_is_built_once_with_the_runs_own_times(trained, tmp_path, monkeypatch, caplog):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("mlflow"))
    put(run, {"samples/00000003.png": (run / "samples/00000003.png").read_bytes()[:999]})
    monkeypatch.setattr(mirror.log, "handlers", [caplog.handler])
    with ThreadPoolExecutor(2) as pool:
        found = {tracked.info.run_id for _, tracked in pool.map(synced, [run, run])}
    client, tracked = only_run(run)
    assert found == {tracked.info.run_id} and len(history(client, tracked, "loss/d")) == 6
    (job,) = Run(str(run)).facts()["jobs"]
    assert (tracked.info.start_time, tracked.info.end_time) == (int(job["began"] * 1000), int(job["ended"] * 1000))
    assert "00000003.png is damaged" in caplog.text
    assert [file.path[-5:] for file in client.list_artifacts(tracked.info.run_id, "grids")] == ["0.png", "6.png"]
    monkeypatch.chdir(tmp_path)
    exec(re.search("(?s)```python\n(.*)```", tracked.data.tags[DESCRIPTION])[1], {})
    assert Image.open("bird.png").size == (64, 64)


def test_a_finished_job_waits_for_as_long_as_mlflow_is_catching_up(trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run")
    put(run, {"metrics.jsonl": "".join(json.dumps(logged(trained)[0] | {"step": n}) + "\n" for n in range(1, 17))})

    def slowly(*arguments, real=MlflowClient.log_batch, **options):
        time.sleep(0.3)
        return real(*arguments, **options)

    monkeypatch.setattr(MlflowClient, "log_batch", slowly)
    monkeypatch.setattr(mirror, "POINTS_AT_ONCE", 1)
    monkeypatch.setattr(following, "QUIET_SECONDS", 0)
    monkeypatch.setattr(following, "PATIENCE_SECONDS", 3)
    with following.tracked(Run(str(run)), stored_config(f"{run}/config.yaml")):
        pass
    assert len(history(*only_run(run), "loss/d")) == 16


def test_several_runs_are_shown_together_and_left_as_they_are(trained, tmp_path):
    tiger("branch", trained, tmp_path, "--step", 3)
    before = contents(trained), contents(tmp_path)
    mirrors = mirrors_of([Run(str(trained)), Run(str(tmp_path))], local=False)
    (experiment,) = {one.sync().experiment_id for one in mirrors}
    client = mirrors[0].client
    assert sorted(len(history(client, run, "loss/d")) for run in client.search_runs([experiment])) == [3, 6]
    assert (contents(trained), contents(tmp_path)) == before


def test_a_users_words_are_found_wherever_they_were_typed():
    assert users_part("**Running**.\n\nMine.\n\n    tiger x", "**Running**.\n\n    tiger x") == "Mine."
    assert users_part("Mine.\n\nAt step 3 of 6, with about 1.0 hours left.\n\n    tiger x", None) == "Mine."
