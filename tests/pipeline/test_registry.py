import base64
import io
import json

import mlflow.pyfunc
import numpy as np
import pandas
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from PIL import Image
from starlette.testclient import TestClient

from tests.making import ROOT
from tiger_gan import Tiger
from tiger_gan.pipeline.runs.run import find_checkpoint
from tiger_gan.pipeline.tracking.registry import save_model

EXPORT = ROOT / "tests/released/2/export"


@pytest.fixture
def model(tmp_path, monkeypatch):
    save_model(find_checkpoint(EXPORT), str(tmp_path / "model"))
    monkeypatch.syspath_prepend(ROOT)  # so that the path is restored, to which MLflow adds the model's code
    return mlflow.pyfunc.load_model(str(tmp_path / "model"))


def test_the_model_has_a_signature_takes_truncation_and_is_served_as_pngs(model):
    signature, params = model.metadata.signature, {"seed": 2, "count": 2, "truncation": 0.5}
    assert (signature.inputs.input_types()[0].name, signature.outputs.inputs[0].shape) == ("string", (-1, 64, 64, 3))
    expected = np.stack(Tiger.load(EXPORT).generate("a red bird", **params))
    for given in ("a red bird", ["a red bird"], pandas.DataFrame({"prompt": ["a red bird"]})):
        found = model.predict(given, params)
        assert np.array_equal(found, expected)
    assert found[0].tolist() == expected[0].tolist()
    assert np.array_equal(model.predict(["a"])[0], Tiger.load(EXPORT).generate("a")[0])
    with pytest.raises(MlflowException, match="Ask for fewer"):
        model.predict(["a"], {"count": 10**9})

    server = TestClient(scoring_server.init(model))  # the application that `mlflow models serve` runs
    for body in ({"inputs": ["a red bird"]}, {"dataframe_records": [{"prompt": "a red bird"}]}):
        answer = json.loads(server.post("/invocations", json={**body, "params": params}).text)
        images = [Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) for text in answer["predictions"]]
        assert np.array_equal(images, expected)
    assert server.post("/invocations", json={"inputs": ["a"], "params": {"truncation": 9.0}}).status_code == 400
