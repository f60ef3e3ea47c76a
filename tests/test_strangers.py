"""A model's own files name no path, address or code that is then used."""

import json
import shutil
import sys

import pytest

from tests.making import ROOT, contents, evaluate, put, refusal, tiger
from tiger_gan import Tiger, TigerError
from tiger_gan.pipeline import plugins, storage
from tiger_gan.pipeline.config.recipes import merged
from tiger_gan.pipeline.runs.run import Run, find_checkpoint
from tiger_gan.pipeline.train.starting import tuning_config

FEW = ("--samples", 4)


@pytest.fixture
def theirs(tmp_path):
    """Makes a run with the given settings in its config and its checkpoint."""

    def run_with(name="run", **settings):
        run = shutil.copytree(ROOT / "tests/released/2/run", tmp_path / name)
        record = json.loads((marker := run / "checkpoints/00000002/checkpoint.json").read_text())
        marker.write_text(json.dumps(merged([("", record), ("", {"config": settings})])))
        Run(str(run)).write_config(find_checkpoint(run).config)
        return run

    return run_with


@pytest.fixture
def read(monkeypatch):
    paths = []
    monkeypatch.setattr(storage, "read", lambda path, *a, real=storage.read: paths.append(path) or real(path, *a))
    return paths


def test_scoring_and_tuning_take_no_path_or_server_from_a_run(theirs, images, tmp_path, web, read, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    place = put(tmp_path / "chosen", {"net.pt": "code"})
    run = theirs(eval={"cache": str(place), "inception": str(place / "net.pt")}, tracking={"uri": web.url})
    for model in (run, run / "checkpoints/00000002"):
        assert evaluate(model, "--data", images, *FEW)["scores"]
        assert "could not be downloaded" in refusal("eval", model, "--data", images, "--metrics", "fid")
        assert str(place) not in tuning_config(str(model), []).model_dump_json()
    assert evaluate(run, "--data", images, "--watch", *FEW)["scores"]
    assert "set MLFLOW_TRACKING_URI to it" in refusal("dashboard", run)
    assert (list(contents(place)), web.asked) == (["net.pt"], [])
    assert read and not any(path.startswith(str(place)) for path in read)


@pytest.mark.parametrize("key", ["prompts", "statistics"])
def test_a_file_that_would_change_the_scores_has_to_be_named_or_left_out(theirs, images, key):
    run = theirs(eval={"protocol": "galip", key: "/their/file"})
    assert f"Give it as --eval.{key}" in refusal("eval", run, "--data", images)
    assert evaluate(run, "--data", images, f"--eval.{key}", "null", *FEW)["scores"]


def test_a_text_encoder_is_not_read_from_a_path(theirs, tmp_path, read):
    file = str(put(tmp_path, {"file": ""}) / "file")
    with pytest.raises(TigerError):
        Tiger.load(theirs(text={"weights": file, "vocabulary": file}, train={"clip_weight": 0}))
    assert read and file not in read


@pytest.mark.parametrize(
    "name",
    ["hf-hub:someone/clip", "hf_hub:clip", "local-dir:.", "ViT-B-32./tmp/a.pt", "resnet18.hf-hub:a/b", "os:abort"],
)
def test_a_networks_name_is_one_that_a_library_lists(theirs, images, name, monkeypatch):
    monkeypatch.setattr(plugins, "_allowed", set())
    with pytest.raises(TigerError, match=r"Neither open_clip nor timm|names no weights|TIGER_PLUGINS"):
        Tiger.load(theirs("text", towers={"clip": {"name": name}}))
    message = refusal("eval", theirs("scoring", eval={"dino": {"name": name}}), "--data", images)
    assert "could not be downloaded" not in message and name.partition(".")[0] in message


def test_a_folders_name_does_not_allow_an_import(theirs, tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_allowed", set())
    monkeypatch.syspath_prepend(put(tmp_path, {"beside.py": ""}))
    run = theirs("beside:Net", model={"generator": "beside:Net"})
    tuning_config(str(run), [])
    with pytest.raises(TigerError, match="TIGER_PLUGINS=beside"):
        Tiger.load(run)
    assert "beside" not in sys.modules


def test_a_stored_config_leads_to_no_other_file(theirs, tmp_path):
    run = put(theirs(), {"config.yaml": f"base: {put(tmp_path, {'other': 'seed: 0'}) / 'other'}"})
    assert "Unknown setting base" in refusal("inspect", run)


def test_a_parts_name_leads_to_no_other_folder(theirs, tmp_path):
    record = json.loads((marker := (run := theirs()) / "checkpoints/00000002/checkpoint.json").read_text())
    record["sha256"]["../../../outside"] = record["sha256"]["ema"]
    marker.write_text(json.dumps(record))
    shutil.copy(marker.with_name("ema.safetensors"), tmp_path / "outside.safetensors")
    assert "damaged" in refusal("branch", run, tmp_path / "mine/branch")
    assert not (tmp_path / "mine").exists()


def test_the_dashboard_uses_a_store_that_the_user_names_too(theirs, web, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", web.url.replace("://", "://me:secret@") + "/")
    with pytest.raises(SystemExit, match="could not be brought up to date"):
        tiger("dashboard", theirs(tracking={"uri": web.url}))
    assert web.asked
