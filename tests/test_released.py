"""What a release stored opens in every later one. `released/N` holds format N, as it was written."""

import json
import shutil

import mlflow.pyfunc
import numpy as np
import pytest
from PIL import Image

from tests.making import ROOT, logged, tiger
from tiger_gan import Tiger

RELEASED = pytest.mark.parametrize("folder", sorted((ROOT / "tests/released").iterdir()), ids=lambda path: path.name)


@RELEASED
def test_a_stored_model_generates_the_same_image(folder):
    (image,) = Tiger.load(folder / "run", "cpu").generate("a red bird", seed=1)
    assert np.abs(np.asarray(image).astype(int) - np.asarray(Image.open(folder / "a-red-bird_seed1.png"))).max() <= 1


@RELEASED
def test_a_stored_run_goes_on_along_the_same_curve(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    tiger("train", "--config", run / "config.yaml", "--data", folder / "shards", "--run", run, "--train.steps", 4)
    found = [[record["loss/d"], record["loss/g"]] for record in logged(run)[2:]]
    assert np.array(found) == pytest.approx(np.array(json.loads((folder / "next_losses.json").read_text())), rel=1e-4)


@RELEASED
def test_a_stored_export_generates_its_runs_image(folder):
    assert Tiger.load(folder / "export").generate("a red bird") == Tiger.load(folder / "run").generate("a red bird")


@RELEASED
def test_a_registered_model_loads_in_a_process_that_has_imported_this_release(folder, tmp_path):
    """The code that it bundles is then not used, so the loader that it names must still exist."""
    saved = {
        "loader_module": "tiger_gan.pipeline.registry",
        "data_path": str(folder / "export"),
        "pip_requirements": [],
    }
    mlflow.pyfunc.save_model(str(tmp_path / "model"), **saved)
    (image,) = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(["a red bird"])
    assert np.array_equal(image, Tiger.load(folder / "export").generate("a red bird")[0])
