import json
import shutil
from types import SimpleNamespace

import pytest

from tests.making import image_folder, put, tiger
from tiger_gan import TigerError
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.sources import open_source, rows
from tiger_gan.pipeline.evaluate import formulas, reading, watch
from tiger_gan.pipeline.evaluate.pool import Pool
from tiger_gan.pipeline.evaluate.scorer import Scorer
from tiger_gan.pipeline.runs.overview import inspect_run
from tiger_gan.pipeline.runs.run import Run
from tiger_gan.pipeline.runs.scores import all_series, in_use, reported


@pytest.fixture
def run(trained, tmp_path):
    return Run(str(shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("mlflow"))))


def scorer_of(run, source, *flags):
    config = load_config("tiny", ["--eval.metrics=fd_dinov2", "--eval.samples=8", *flags])
    return Scorer(config, open_source(str(source), held_out=True), Pool(config), run.cache)


def watched(run, source, *flags):
    results = watch.watch(scorer_of(run, source, *flags), run, 6)
    return [(result["protocol"]["samples"], result["protocol"]["step"]) for result in results]


def test_the_last_and_the_best_are_scored_in_full_and_the_interim_scores_choose(run, images, tmp_path, monkeypatch):
    values = iter([50, 40, 90, 10, 20, 11, 21])  # in full, the last checkpoint scores better than the best
    monkeypatch.setattr(formulas, "fd_dinov2", lambda _: next(values))
    assert watched(run, images, "--eval.interim_samples=4") == [(4, 6), (4, 3), (4, 0), (8, 6), (8, 3)]
    assert watched(run, images, "--eval.interim_samples=4") == []
    assert (in_use(all_series(run)).number, in_use(all_series(run)).best) == (1, 3)
    assert "best checkpoint is step 3, with fd_dinov2 40 on 4 samples" in "\n".join(inspect_run(run))
    tiger("export", run.root, tmp_path / "out", "--best")
    exported = json.loads((tmp_path / "out/config.json").read_text())
    assert (exported["step"], [result["scores"]["fd_dinov2"] for result in exported["scores"]]) == (3, [40, 20])
    assert (reported(run).best, reported(run).value(3)) == (3, 20)
    assert watched(run, images, "--eval.interim_samples=4", "--eval.samples=6") == [(6, 6), (6, 3)]
    assert reported(run).value(3) == 21


def test_a_sample_count_that_is_light_already_keeps_one_series(run, images):
    assert watched(run, images, "--eval.interim_samples=8") == [(8, 6), (8, 3), (8, 0)]
    assert run.numbers("scores") == [1]
    assert reported(run).best == in_use(all_series(run)).best


@pytest.mark.parametrize(("shares_gpu", "on_the_way"), [(True, 5), (False, 21)])
def test_on_a_shared_gpu_it_rests_and_scores_what_it_skipped_at_the_end(
    run, images, monkeypatch, shares_gpu, on_the_way
):
    """On a made-up clock, a checkpoint comes every 50 s for 1,050 s, and takes 10 s to score."""
    now, began = [0.0], {}

    def wait(seconds):
        now[0] += seconds

    def score(step):
        began[step] = now[0]
        wait(10)
        return {"scores": {"fid": step}}

    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: now[0], time=lambda: now[0], sleep=wait))
    monkeypatch.setattr(watch, "Checkpoint", lambda path: int(path[-8:]))
    monkeypatch.setattr(run, "facts", lambda: {"status": "RUNNING"})
    monkeypatch.setattr(run, "has_checkpoint", lambda step: 50 * step <= now[0])
    monkeypatch.setattr(run, "numbers", lambda f, real=run.numbers: range(22) if f == "checkpoints" else real(f))
    scorer = scorer_of(run, images)
    scorer.pool.shares_gpu, scorer.score, scorer.cost = shares_gpu, score, lambda _: {}
    with watch.watching(scorer, run, 21):
        pass
    early = [seconds for seconds in began.values() if seconds < 1000 + 50 * (not shares_gpu)]
    assert (len(early), sorted(began)) == (on_the_way, list(range(22)))
    assert now[0] <= 1050 + 10 * (22 - on_the_way)  # with no rest once training has ended


def test_a_check_reads_one_part_and_the_rest_is_read_once_beside_training(run, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "PART_ROWS", 4)
    decoded, opened, source = [], [], image_folder(tmp_path / "real", 12)
    monkeypatch.setattr(reading, "square", lambda *a, real=reading.square: decoded.append(1) or real(*a))
    (scorer := scorer_of(run, source)).check()
    assert len(decoded) == 4
    monkeypatch.setattr(rows.streams, "read", lambda p, real=rows.streams.read: opened.append(p) or real(p))
    with watch.watching(scorer, run, 6):
        pass
    assert len(decoded) == sum(path.endswith(".png") for path in opened) == 12
    assert run.numbers("scores/1") == [0, 3, 6]
    retrieval = ("--eval.metrics=r_precision", "--eval.retrieval.name=deep-toy-clip.random", "--eval.retrieval.size=64")
    with pytest.raises(TigerError, match="against 99"):
        scorer_of(run, source, *retrieval).check()
    with pytest.raises(TigerError, match="2 or more captioned"):
        scorer_of(run, put(image_folder(tmp_path / "few", 2), {"0.png": "broken"})).check()
