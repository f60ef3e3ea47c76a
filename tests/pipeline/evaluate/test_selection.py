import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from tests.making import ROOT, evaluate, image, put, refusal, run_process, tiger
from tiger_gan import Tiger
from tiger_gan.pipeline.config.metrics import METRICS
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.evaluate import formulas
from tiger_gan.pipeline.runs.scores import Series
from tiger_gan.pipeline.train.starting import tuning_config

EXAMPLE = (ROOT / "tests/examples/metric.py").read_text()


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A working folder with the example in it, as `mine.py`."""
    monkeypatch.chdir(put(tmp_path, {"mine.py": EXAMPLE}))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("mine", None)


def test_the_example_metric_is_scored_ranked_and_recorded(trained, images, own, monkeypatch):
    def edges(images):
        grey = np.stack(images).mean(3)
        return np.abs(np.diff(grey, axis=1)).mean() + np.abs(np.diff(grey, axis=2)).mean()

    made = []
    monkeypatch.setattr(
        Tiger, "generate_batch", lambda *a, real=Tiger.generate_batch: made.append(real(*a)) or made[-1]
    )
    flags = ("--data", images, "--samples", 4, "--metrics", "mine:sharpness")
    result = evaluate(trained, *flags)
    real = [image(n).crop((12, 0, 84, 72)).resize((64, 64), Image.LANCZOS) for n in range(40, 50)]
    assert result["scores"] == {"mine:sharpness": pytest.approx(edges(made[0].numpy()) / edges(real), rel=1e-4)}
    series = Series(1, {step: result | {"scores": {"mine:sharpness": v}} for step, v in enumerate((1, 3, 2))})
    assert (series.metric, series.best) == ("mine:sharpness", 1)

    put(own, {"mine.py": EXAMPLE.replace("float().mean(1)", "float().mean(1) * 100")})
    del sys.modules["mine"]
    edited = evaluate(trained, *flags)
    assert edited["protocol"] != result["protocol"]
    assert edited["scores"] == pytest.approx(result["scores"], rel=1e-4)  # so no cached features of the old code


def test_a_stored_models_config_imports_nothing(trained, images, own, capsys):
    run = shutil.copytree(trained, own / "run", ignore=shutil.ignore_patterns("mlflow"))
    record = json.loads((marker := run / "checkpoints/00000006/checkpoint.json").read_text())
    record["config"]["eval"] |= {"metrics": ["clip_score", "mine:sharpness"], "samples": 4}
    marker.write_text(json.dumps(record))
    (run / "config.yaml").write_text(json.dumps(record["config"]))
    assert list(evaluate(run, "--data", images)["scores"]) == ["clip_score"]
    assert "Leaving out mine:sharpness" in capsys.readouterr().err
    put(
        run, {"run.json": (run / "run.json").read_text().replace("FINISHED", "RUNNING")}
    )  # so that MLflow is left alone
    tiger("eval", run, "--data", images, "--watch")
    Tiger.load(run)
    assert tuning_config(str(run), []).eval.metrics == ("clip_score",)
    assert "mine" not in sys.modules
    assert list(evaluate(run, "--data", images, "--metrics", "mine:sharpness")["scores"]) == ["mine:sharpness"]


def test_checking_a_config_imports_neither_torch_nor_the_metric(own):
    put(own, {"a.yaml": "eval: {metrics: [mine:Sharp, FID]}"})
    assert load_config("a.yaml").eval.metrics == ("fid", "mine:Sharp")
    code = "import sys, tiger_gan.pipeline.cli; from tiger_gan.pipeline.config import recipes\n"
    code += "recipes.load_config('a.yaml'); print(*sys.modules)"
    assert not {"torch", "mine"} & set(run_process(sys.executable, "-c", code).stdout.split())


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("absent:sharpness", ("", ""), "working folder or on PYTHONPATH"),
        ("mine:absent", ("", ""), "could not be imported"),
        ("mine:edge_strength", ("", ""), "should be a `Metric`"),
        ("mine.sharpness", ("", ""), "as module:name"),
        ("mine:sharpness", ('("real",)', '"real"'), "needs should be"),
        ("mine:sharpness", ("(1, 2)", ""), "one row of features for each image"),
        ("mine:sharpness", ("inputs.real.mean()", "0"), "Correct its formula"),
    ],
)
def test_a_mistake_in_a_metric_is_named(trained, images, own, name, change, cause):
    put(own, {"mine.py": EXAMPLE.replace(*change)})
    assert cause in refusal("eval", trained, "--data", images, "--samples", 4, "--metrics", name)


def test_every_built_in_metric_has_a_formula_and_a_rank_of_its_own():
    assert all(callable(getattr(formulas, name)) for name in METRICS)
    assert len({metric.rank for metric in METRICS.values()} - {0}) == len(METRICS)


def test_where_no_metric_has_a_known_direction_the_newest_checkpoint_is_kept_as_best():
    series = Series(1, {step: {"scores": {"later": value}} for step, value in enumerate((1, 3, 2))})
    assert (series.metric, series.best) == ("later", 2)
