import json

import pytest
from mlflow import MlflowClient

from tests.making import put, refusal, tiger
from tiger_gan.pipeline.jobs import training
from tiger_gan.pipeline.runs.run import Run

TABLE = """
base: tiny
rows:
  plain: {paper: {fid: 5.48}}
  wrong: {towers: {dino: {size: 70}}}
  no_dino: {towers: {dino: null}}
"""


@pytest.mark.ray
def test_a_table_runs_as_nested_runs_goes_on_past_a_failure_and_resumes(images, tmp_path, capsys, monkeypatch):
    table, out = put(tmp_path, {"t.yaml": TABLE}) / "t.yaml", tmp_path / "out"
    # Ray's own part is tested elsewhere, and takes half a minute for each row.
    monkeypatch.setattr(training, "_train_on_ray", training._train_here)
    monkeypatch.setattr("tiger_gan.pipeline.evaluate.pool.RayPool", local_pool())
    command = ("sweep", table, "--source", images, "--eval_source", images, "--out", out, "--train.steps", 2)
    command += ("--eval.interim_samples", 4)
    assert "These rows failed: wrong." in refusal(*command)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[:5]]
    assert rows[0] == ["Row", "Step", "fd_dinov2", "clip_score", "paper's fid"]
    chosen = min(out.glob("plain/scores/1/0*"), key=lambda path: json.loads(path.read_text())["scores"]["fd_dinov2"])
    best = json.loads((out / "plain/scores/2" / chosen.name).read_text())["scores"]["fd_dinov2"]  # in full
    assert (rows[2][0], rows[2][2], rows[2][4], rows[3][1], rows[4][0]) == (
        "plain",
        f"{best:.4g}",
        "5.48",
        "failed",
        "no_dino",
    )

    put(tmp_path, {"t.yaml": TABLE.replace("70", "32")})
    started = []
    monkeypatch.setattr(training, "pretrain", lambda *a, real=training.pretrain: started.append(a[3]) or real(*a))
    tiger(*command)
    assert started == [f"{out}/wrong"]
    client = MlflowClient(f"sqlite:///{out}/mlflow/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("tiger-gan").experiment_id])
    (parent,) = [run.info.run_id for run in runs if run.info.run_name == "out"]
    assert {r.info.run_name for r in runs if r.data.tags.get("mlflow.parentRunId") == parent} == {
        "plain",
        "wrong",
        "no_dino",
    }
    assert "belongs to another config" in refusal(*command, "--seed", 1)


def local_pool():
    from tiger_gan.pipeline.evaluate.pool import Pool

    return type("Local", (Pool,), {"actors": ()})


@pytest.mark.ray
def test_the_search_adds_the_best_tower_of_each_round_until_none_helps(shards, images, tmp_path, capsys, monkeypatch):
    fids = {"clip": 9, "dino": 8, "net": 20, "dino+clip": 7, "dino+net": 6, "dino+net+clip": 6.5}
    weights = {}

    def pretrain(config, source, eval_source, folder, *_):
        name = folder.rpartition("/")[2]
        weights[name] = {key: config.towers[key].weight for key in config.heads_used}
        result = {"time": 1, "scores": {"fid": fids[name]}, "protocol": {"step": 1}}
        put(tmp_path, {Run(folder).score_path(1, 1): json.dumps(result)})

    monkeypatch.setattr(training, "pretrain", pretrain)
    table = "base: tiny\nweights: [1, 0.1, 0.01]\ntowers: {clip: {}, dino: , net: {name: resnet18.random}}"
    tiger(
        "sweep",
        put(tmp_path, {"t": table}) / "t",
        "--source",
        shards,
        "--eval_source",
        images,
        "--out",
        tmp_path / "o",
    )
    assert list(weights) == list(fids)
    assert (weights["net"], weights["dino+net+clip"]) == ({"net": 1}, {"dino": 1, "net": 0.1, "clip": 0.01})
    assert "Chosen towers: dino, net." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("base: tiny\nrows: {a: {}, b: {train: {step: 1}}}", "Unknown setting train.step in"),
        ("base: tiny\nrows: {../a: {}}", "cannot name a row's folder"),
        (
            "base: tiny\nrows: {a: {}, b: {eval: {metrics: [r_precision], retrieval: {name: toy-clip.random}}}}",
            "a CLIP that training did not use",
        ),
        ("base: tiny\nrows: [a, b]", "should have `base` and `rows`"),
    ],
)
def test_any_rows_mistake_comes_before_the_first_row_runs(images, tmp_path, table, cause):
    flags = ("--source", images, "--eval_source", images, "--out", tmp_path / "out")
    assert cause in refusal("sweep", put(tmp_path, {"t": table}) / "t", *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.ray
def test_other_captions_for_finished_shards_are_refused(shards, images, tmp_path):
    files = put(tmp_path, {"t": "base: tiny\nrows: {a: {}}", "captions.csv": "key,caption\n0,a bird"})
    flags = ("--source", shards, "--captions", files / "captions.csv", "--eval_source", images)
    assert "sharded already" in refusal("sweep", files / "t", *flags, "--out", tmp_path / "out")
    assert "sharded already" in refusal("pretrain", "--config", "tiny", *flags, "--run", tmp_path / "out")
    assert not (tmp_path / "out").exists()
