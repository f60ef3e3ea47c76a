import json
import os
import shutil

import pytest

from tests.making import SHORT, contents, put, refusal, tiger
from tiger_gan.pipeline.config.sections import Checkpoints
from tiger_gan.pipeline.runs.retention import prune
from tiger_gan.pipeline.runs.rewinding import set_aside_damaged
from tiger_gan.pipeline.runs.run import Run
from tiger_gan.pipeline.runs.scores import Series, in_use


def score(run, series, step, fid, samples=100):
    result = {"time": series, "scores": {"fid": fid}, "protocol": {"samples": samples, "step": step}}
    put(run, {f"scores/{series}/{step:08d}.json": json.dumps(result)})


def test_the_default_keeps_the_last_few_the_best_and_a_thinning_history(tmp_path):
    run, last = Run(str(tmp_path)), 640_000
    score(tmp_path, 1, 35_000, 1)
    for step in range(0, last + 1, 5000):
        put(tmp_path, {f"checkpoints/{step:08d}/checkpoint.json": "{}"})
        prune(run, Checkpoints())
    kept = run.numbers("checkpoints")
    assert {0, 35_000, *range(last - 20_000, last + 1, 5000)} <= set(kept) and len(kept) <= 20
    for age in range(5000, last, 5000):  # however long ago it went wrong, little more than that is lost
        assert last - max(step for step in kept if step <= last - age) <= 2.1 * age


def test_pruning_leaves_links_and_a_users_files_alone(run, tmp_path, capsys):
    folder = run / "checkpoints"
    (folder / "00000003").symlink_to(archive := (folder / "00000003").rename(tmp_path / "archive"))
    shutil.copytree(archive, folder / "00000001.bak")
    put(folder, {"00000000/mine.txt": "mine", "00000007/checkpoint.json": "{", "00000008/checkpoint.json": "{"})
    before = contents(archive)
    prune(Run(str(run)), Checkpoints(keep=2, history=False))
    assert sorted(os.listdir(folder)) == ["00000000", "00000001.bak", "00000003", "00000007", "00000008"]
    assert contents(folder / "00000000") == {"mine.txt": b"mine"}
    assert contents(archive) == contents(folder / "00000001.bak") == before

    (folder / "00000009").symlink_to(damaged := put(tmp_path / "damaged", {"checkpoint.json": "{"}))
    set_aside_damaged(Run(str(run)))
    assert (Run(str(run)).latest_step(), contents(damaged)) == (3, {"checkpoint.json": b"{"})
    put(run, {"notes/1.md": "mine", "notes/2027.txt": b"\xff", "samples/3.jpg": ""})
    tiger("inspect", run)
    assert "goes on from step 3" in capsys.readouterr().out


def test_old_scores_are_not_attached_to_a_new_model(run, shards, tmp_path):
    score(run, 1, 1, 61.3)
    shutil.rmtree(run / "checkpoints")
    tiger("train", *SHORT, "--data", shards, "--run", run, "--seed", 1, "--train.steps", 1)
    assert "no best" in refusal("export", run, tmp_path / "out", "--best")
    assert Run(str(run)).numbers("samples") == [0, 1]
    assert "61.3" in (run / "abandoned/0/scores/1/00000001.json").read_text()


def series(number, samples, values):
    results = {s: {"time": number, "scores": {"fid": v}, "protocol": {"samples": samples}} for s, v in values.items()}
    return Series(number, results)


@pytest.mark.parametrize(
    ("samples", "values", "chosen"),
    [
        (16, {9: 1}, (1, 3)),
        (16, {3: 2, 6: 1, 9: 3}, (1, 3)),
        (9000, {6: 1}, (1, 3)),
        (9000, {3: 2, 6: 1}, (2, 6)),
        (16, {9: 3, 12: 1, 15: 2}, (2, 12)),
    ],
)
def test_a_second_protocol_chooses_the_best_only_once_it_has_earned_that(samples, values, chosen):
    main = in_use([series(1, 5000, {0: 1, 3: 5, 6: 9}), series(2, samples, values)])
    assert (main.number, main.best) == chosen


def test_compare_shows_what_differs_and_keeps_protocols_apart(run, tmp_path, capsys):
    tiger("branch", run, tmp_path / "slow", "--step", 3, "--train.lr_d", 1e-5)
    tiger("branch", run, tmp_path / "rough")
    score(run, 1, 6, 12.5), score(tmp_path / "slow", 1, 3, 10), score(tmp_path / "rough", 1, 6, 1, samples=16)
    capsys.readouterr()
    tiger("compare", tmp_path)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()]
    assert ["train.lr_d", "0.0004", "0.0004", "0.0004, 1e-05 after step 3"] in rows
    assert [row[1:] for row in rows if row[:1] == ["fid (lower is better)"]] == [["12.5", "10"], ["1"]]
    assert not any(row[:1] == ["train.lr_g"] for row in rows)
    put(tmp_path, {"tiger-sweep.json": '{"format": 1, "id": "a"}'})
    tiger("inspect", tmp_path)
    assert "1e-05 after step 3" in capsys.readouterr().out
