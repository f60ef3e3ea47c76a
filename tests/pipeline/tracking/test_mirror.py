import json
import os
import re
import shutil
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect

from tests.browser import browser_page
from tests.making import BIN, SHORT, logged, put, refusal, run_process, tiger, wait_until
from tests.servers import answers, free_ports, mlflow_server, started
from tests.tracked import history, only_run
from tiger_gan import Tiger
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.runs.run import Run
from tiger_gan.pipeline.tracking import mirror as tracking
from tiger_gan.pipeline.tracking.mirror import Mirror


def test_the_embedded_store_has_config_losses_speed_and_grids(trained):
    client, run = only_run(trained)
    assert run.info.status == "FINISHED"
    assert (run.data.params["train.batch_size"], run.data.params["towers.dino.weight"]) == ("4", "0.001")
    for key in ("loss/d", "loss/g", "clip/penalty", "dino/mismatched", "speed/pictures_per_second"):
        assert history(client, run, key) == [(record["step"], record[key]) for record in logged(trained)]
    grids = [a.path for a in client.list_artifacts(run.info.run_id, "images") if a.path.endswith(".png")]
    assert len(grids) == 3
    checkpoint = json.loads((trained / "checkpoints/00000006/checkpoint.json").read_text())
    assert run.data.tags["tiger.data_fingerprint"] == checkpoint["data"]["fingerprint"]
    assert len(run.data.tags["tiger.code_sha256"]) == 64


def test_a_resumed_run_stays_one_run_with_one_point_a_step(shards, tmp_path):
    folder = tmp_path / "odd name?#%41"
    tiger("train", *SHORT, "--data", shards, "--run", folder)
    shutil.rmtree(folder / "checkpoints/00000006")  # so that steps 4 to 6 are taken again
    tiger("train", *SHORT, "--data", shards, "--run", folder, "--train.steps", 8)
    client, run = only_run(folder)
    assert history(client, run, "loss/d") == [(record["step"], record["loss/d"]) for record in logged(folder)]
    assert run.data.tags["resumed.train.steps"] == "8"
    assert [path.name for path in tmp_path.iterdir()] == [folder.name]


def test_a_failed_run_is_marked(shards, tmp_path):
    refusal("train", *SHORT, "--data", shards, "--run", tmp_path, "--train.lr_g", 1e30, "--train.rescues", 0)
    assert only_run(tmp_path)[1].info.status == "FAILED"


def test_a_server_that_was_down_gets_everything_later(shards, tmp_path, capsys, monkeypatch):
    (port,), folder = free_ports(1), tmp_path / "run"
    tiger("train", *SHORT, "--data", shards, "--run", folder, "--tracking.uri", f"http://127.0.0.1:{port}")
    assert "MLflow is falling behind" in capsys.readouterr().err
    assert not (folder / "mlflow").exists()
    put(folder, {"scores/1/00000003.json": '{"time": 1, "scores": {"fid": 5}, "protocol": {}}'})
    with mlflow_server(tmp_path, port) as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        tiger("dashboard", folder)
        client, run = only_run(uri)
        assert [step for step, _ in history(client, run, "loss/g")] == [1, 2, 3, 4, 5, 6]
        assert run.info.status == "FINISHED"
        assert [(model.run_id, model.tags) for model in client.search_model_versions()] == [
            (run.info.run_id, {"step": "3"})
        ]
        assert run.info.run_id in capsys.readouterr().out


def test_the_dashboard_serves_the_run_and_its_chart_of_grids(trained, tmp_path):
    (port,), run_id = free_ports(1), only_run(trained)[1].info.run_id
    with started([BIN / "tiger", "dashboard", trained, "--port", port], tmp_path / "log", cwd=tmp_path):
        wait_until(lambda: answers(port), every=0.1)
        assert only_run(f"http://127.0.0.1:{port}")[1].info.run_id == run_id
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/get-artifact?path=config.yaml&run_uuid={run_id}") as page:
            assert page.read() == (trained / "config.yaml").read_bytes()
        assert "Name another with --port" in refusal("dashboard", trained, "--port", port)
        address = re.search(rf"http\S+runs/{run_id}\S+", (tmp_path / "log").read_text())[0]
        with browser_page() as page:
            page.goto(address)
            with page.expect_popup() as opened:
                page.get_by_role("link", name="Page through").click(timeout=60_000)
            expect(opened.value.locator("img[src^='blob:']").first).to_be_attached()
            expect(opened.value.get_by_role("slider")).to_have_attribute("aria-valuenow", "6")
            assert "train.steps=" not in opened.value.content()


def test_each_protocols_best_generator_is_a_registered_model_that_draws(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "my run", ignore=shutil.ignore_patterns("mlflow"))
    for series, step, fid in ((1, 3, 5.0), (1, 6, 9.0), (2, 3, 2.0), (2, 6, 1.0)):
        result = {"time": 3 - series, "scores": {"fid": fid}, "protocol": {}}
        put(run, {f"scores/{series}/{step:08d}.json": json.dumps(result)})
    for _ in range(2):
        Mirror(Run(str(run)), load_config("tiny")).sync()
    client, tracked = only_run(run)
    assert (history(client, tracked, "eval/fid"), history(client, tracked, "eval2/fid")) == (
        [(3, 5), (6, 9)],
        [(3, 2), (6, 1)],
    )
    note = tracked.data.tags["mlflow.note.content"]
    assert "best checkpoint is step 3, with fid 5" in note
    assert len(client.search_model_versions()) == 2
    uri = re.search(r'"(models:/.*?)"', note)[1]
    code = f"import mlflow, numpy; model = mlflow.pyfunc.load_model({uri!r})\n"
    code += "numpy.save('drawn', model.predict(['a red bird', 'a train'], params={'seed': 2}))"
    run_process(
        sys.executable, "-c", code, cwd=tmp_path, env={**os.environ, "MLFLOW_TRACKING_URI": client.tracking_uri}
    )
    expected = Tiger.load(run / "checkpoints/00000003").generate(["a red bird", "a train"], 2)
    assert abs(np.load(tmp_path / "drawn.npy").astype(int) - np.stack(expected)).max() <= 1
    assert client.get_model_version_by_alias(uri[8:-5], "best2").tags == {"step": "6"}


@pytest.fixture
def scored(trained, tmp_path):
    """A finished run with one score, and a copy of its store in which the experiment can be made anew."""
    run = shutil.copytree(trained, tmp_path / "run")
    client, tracked = only_run(run)
    client.rename_experiment(tracked.info.experiment_id, "earlier")
    put(run, {"scores/1/00000003.json": '{"time": 1, "scores": {"fid": 5}, "protocol": {}}'})
    return Run(str(run)), client


def test_artifacts_go_to_s3_and_their_failure_holds_no_metric_back(scored, bucket, monkeypatch):
    (run, client), warnings = scored, []
    client.create_experiment("tiger-gan", bucket)
    monkeypatch.setattr(tracking.log, "warning", lambda text, *_: warnings.append(text))
    mirror = Mirror(run, load_config("tiny"))
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "mistyped")
        patch.setattr("boto3.DEFAULT_SESSION", None)
        patch.setenv("MLFLOW_S3_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"])  # so that MLflow keeps this client apart
        mirror.try_sync(), mirror.try_sync()
    tracked = only_run(Path(run.root))[1]
    assert [step for step, _ in history(client, tracked, "loss/d")] == [1, 2, 3, 4, 5, 6]
    assert (history(client, tracked, "eval/fid"), tracked.info.status) == ([(3, 5)], "FINISHED")
    assert ["did not take an artifact" in warning for warning in warnings] == [True]
    mirror.sync()
    sent = storage.sizes(tracked.info.artifact_uri)
    assert {"config.yaml", "eval/00000003.json", "grids/00000006.png", "models/00000003/MLmodel"} <= set(sent)
    assert storage.read(f"{tracked.info.artifact_uri}/samples.png") == storage.read(run.grid_path(6))


def test_models_go_to_the_registry_that_the_environment_names(scored, tmp_path, monkeypatch):
    run, client = scored
    registry = f"sqlite:///{shutil.copy(f'{run.root}/mlflow/mlflow.db', tmp_path)}"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    Mirror(run, load_config("tiny")).sync()
    assert [model.tags for model in MlflowClient(registry, registry).search_model_versions()] == [{"step": "3"}]
    assert client.search_model_versions() == []


def test_polling_lists_a_long_history_seldom_and_misses_nothing(scored, monkeypatch):
    (run, client), listed = scored, []
    monkeypatch.setattr(tracking, "LISTED_PER_SYNC", 1)
    mirror = Mirror(run, load_config("tiny"), models=False)
    mirror.sync()
    monkeypatch.setattr(Run, "numbers", lambda run, name, real=Run.numbers: listed.append(name) or real(run, name))
    storage.write(run.score_path(1, 0), storage.read(run.score_path(1, 3)))
    for _ in range(8):
        mirror.sync(polling=True)
    assert listed.count("samples") == listed.count("scores/1") == 1
    storage.write(run.score_path(1, 6), storage.read(run.score_path(1, 3)))
    tracked = only_run(Path(run.root))[1]
    assert [step for step, _ in history(client, tracked, "eval/fid")] == [0, 3]
    mirror.sync()
    assert [step for step, _ in history(client, tracked, "eval/fid")] == [0, 3, 6]
