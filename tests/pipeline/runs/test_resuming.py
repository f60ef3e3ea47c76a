import json
import shutil
import sys
from contextlib import nullcontext

import pytest

from tests.checks import checksums
from tests.making import ROOT, SHORT, contents, image_folder, logged, put, refusal, tiger
from tests.tracked import history, only_run
from tiger_gan import TigerError, train
from tiger_gan.pipeline import plugins
from tiger_gan.pipeline.config.recipes import stored_config
from tiger_gan.pipeline.jobs import training
from tiger_gan.pipeline.jobs.preflight import Preflight
from tiger_gan.pipeline.runs.resuming import remember, resolve
from tiger_gan.pipeline.runs.run import Run, find_checkpoint


def resumed(folder, source, *flags):
    """The config of a job that resumes, stored as that job would store it."""
    config, given = resolve(run := Run(str(folder)), source, flags)
    run.check(config)
    run.write_config(config)
    remember(run, given, fresh=False)
    return config


@pytest.mark.parametrize("source", [None, "tiny", {"base": "tiny"}], ids=str)
def test_resuming_changes_only_what_the_command_names(run, source):
    first = resumed(run, "tiny", "--checkpoint.keep=null", "--train.lr_g=1e-5", "--train.steps=9")
    assert (first.checkpoint.keep, first.checkpoint.every) == (None, 3)
    assert resumed(run, source) == first
    assert [tuple(dict(change).values()) for change in first.changes] == [(6, "train.lr_g", 1e-4, 1e-5)]
    assert resumed(run, source, "--train.lr_g=1e-4").changes == ()


def test_a_file_counts_for_what_was_edited_in_it_and_another_runs_recipe_is_refused(run, tmp_path):
    text = (
        "base: tiny\nmodel: {deep_fusions: 1}\ntrain: {steps: 8, batch_size: 4, group_size: 2}\ncheckpoint: {every: 4}"
    )
    file = put(tmp_path, {"mine.yaml": text}) / "mine.yaml"
    assert resumed(run, file, "--checkpoint.every=2").train.steps == 8
    file.write_text(text.replace("steps: 8", "steps: 9, lr_d: 0.1"))
    config = resumed(run, file)
    assert (config.train.steps, config.train.lr_d, config.checkpoint.every) == (9, 0.1, 2)
    for source, flags, message in [
        ("cc12m", [], "another config"),
        (None, ["--seed=1"], "seed is 0 there and 1 here"),
        (None, ["--towers.dino.weight=0"], "add or remove a network"),
    ]:
        with pytest.raises(TigerError, match=message):
            resumed(run, source, *flags)


def test_a_run_of_the_first_release_keeps_its_settings_and_its_history(tmp_path):
    released = ROOT / "tests/released/1"
    run = shutil.copytree(released / "run", tmp_path / "run")
    assert "Give --data" in refusal("train", "--run", run, "--train.steps", 3)
    tiger("train", "--run", run, "--data", released / "shards", "--train.steps", 3)
    (run / "metrics.jsonl").unlink()
    train({"train": {"steps": 4}}, run=run)
    assert logged(run)[:2] == logged(released / "run")
    expected = json.loads((released / "next_losses.json").read_text())
    assert [record["loss/d"] for record in logged(run)[2:]] == pytest.approx([d for d, _ in expected], rel=1e-4)


def test_a_steered_run_is_repeated_bit_for_bit_from_its_record(run, trained, shards, tmp_path):
    tiger("train", "--run", run, "--train.steps", 7, "--train.lr_g", 1e-3, "--train.batch_size", 2)
    tiger("train", "--run", run, "--train.steps", 9, "--train.batch_size", 6, "--towers.dino.weight", 0.5)
    tiger("train", "--config", run / "config.yaml", "--data", shards, "--run", again := tmp_path / "again")
    assert checksums(again) == checksums(run)
    assert checksums(again / "checkpoints/00000006") == checksums(trained)
    client, tracked = only_run(run)
    assert history(client, tracked, "settings/batch_size")[5:] == [(6, 4), (7, 2), (8, 6), (9, 6)]
    assert history(client, tracked, "settings/lr_generator")[5:7] == [(6, 1e-4), (7, 1e-3)]
    assert "After step 7, towers.dino.weight changed from 0.001 to 0.5" in tracked.data.tags["mlflow.note.content"]
    assert only_run(again)[1].data.params["train.lr_g"] == "0.0001"
    other = ("--data", shards, "--run", tmp_path / "other", "--train.lr_g", 1)
    assert "--changes []" in refusal("train", "--config", run / "config.yaml", *other)


def test_a_branch_ends_as_its_parent_unless_it_takes_another_seed(run, tmp_path, capsys):
    before, same, other = contents(run), tmp_path / "same", tmp_path / "other"
    tiger("branch", run, same, "--step", 3)
    assert capsys.readouterr().out.endswith(f"tiger train --run {same}\n")
    tiger("branch", run, other, "--step", 3, "--seed", 5, "--train.steps", 4)
    tiger("train", "--run", same), tiger("train", "--run", other)
    assert checksums(same) == checksums(run)
    assert logged(other)[:3] == logged(run)[:3] and logged(other)[3]["loss/d"] != logged(run)[3]["loss/d"]
    ours, theirs = Run(str(same)).facts(), Run(str(run)).facts()
    assert ours["id"] != theirs["id"] == ours["parent"]["id"]
    assert (ours["parent"]["step"], ours["parent"]["sha256"]) == checksums(run / "checkpoints/00000003")
    assert "It has: 0, 3, 6" in refusal("branch", run, tmp_path / "x", "--step", 4)
    assert "model.width is 4" in refusal("branch", run, tmp_path / "x", "--model.width", 8)
    assert "already holds" in refusal("branch", run, same)
    assert contents(run) == before and not (tmp_path / "x").exists()


def test_a_fine_tune_inside_its_source_resumes_without_its_parent_and_records_it(run, tmp_path):
    photos, parent = image_folder(tmp_path / "photos", 9, 70), run / "checkpoints/00000003"
    command, expected = ("finetune", parent, photos, "--run", photos / "run"), checksums(parent)
    tiger(*command, "--train.steps", 1)
    shutil.rmtree(parent)
    shutil.copy(photos / "70.png", photos / "contact-sheet.png")
    tiger("finetune", parent, "--run", photos / "run", photos, "--train.steps", 2)
    tiger("finetune", "--run", moved := (photos / "run").rename(tmp_path / "moved"), "--train.steps", 2)
    record = find_checkpoint(moved).record
    assert (record["step"], (record["parent"]["step"], record["parent"]["sha256"])) == (2, expected)
    assert "train.start_from is" in refusal("finetune", run, "--run", moved)


def test_pretrain_resumes_with_its_own_shards_and_held_out_images(run, shards, images, monkeypatch):
    found = []
    monkeypatch.setattr(training, "_scoring", lambda config, reference, run: nullcontext(found.append(reference.split)))
    monkeypatch.setattr(Preflight, "check_devices", lambda _: "")  # which would start a Ray
    tiger("pretrain", "--run", run, "--eval_source", images, "--eval_split", "train")
    tiger("pretrain", "--run", run)
    assert found == ["train", "train"] and Run(str(run)).inputs()["shards"] == str(shards)


def test_someone_elses_run_never_imports_code(run, tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_allowed", set())
    monkeypatch.syspath_prepend(put(tmp_path / "code", {"theirs.py": "def term(seen): return seen.score"}))
    for path in run.glob("checkpoints/*/checkpoint.json"):
        record = json.loads(path.read_text())
        record["config"]["losses"] = {"theirs": {"function": "theirs:term"}}
        path.write_text(json.dumps(record))
    Run(str(run)).write_config(find_checkpoint(run).config)
    tiger("branch", run, branch := tmp_path / "branch", "--train.steps", 7)
    tiger("compare", run, branch)
    for command in ("train", "pretrain", "finetune"):
        assert "TIGER_PLUGINS=theirs" in refusal(command, "--run", branch)
    assert "theirs" not in sys.modules


def test_a_password_is_used_and_never_stored_or_printed(shards, tmp_path, web, capsys):
    seen = []
    page = "/api/2.0/mlflow/experiments/get-by-name?experiment_name=tiger-gan"
    web.pages[page] = web.pages[page.partition("?")[0]] = lambda request: (
        seen.append(request.headers["Authorization"]),
        request.answer(b"no", 403),
    )
    uri = web.url.replace("://", "://me:hunter2@")
    file = put(tmp_path, {"mine.yaml": f"base: tiny\ntracking: {{uri: '{uri}'}}"}) / "mine.yaml"
    tiger("train", "--config", file, *SHORT[2:], "--train.steps", 1, "--data", shards, "--run", run := tmp_path / "run")
    assert set(seen) == {"Basic bWU6aHVudGVyMg=="}
    assert resolve(Run(str(run)), file)[0].tracking.uri == uri
    assert stored_config(f"{run}/config.yaml").tracking.uri == web.url.replace("://", "://***@")
    shown = refusal("train", "--run", run, "--tracking.uri", f"ftp{uri[4:]}") + capsys.readouterr().err
    assert "falling behind" in shown and "hunter2" not in shown
    assert [name for name, data in contents(run).items() if b"hunter2" in data] == []


def test_a_run_resumed_by_its_folder_alone_scores_on_the_same_held_out_share(images, tmp_path, monkeypatch):
    def scoring(config, reference, run):
        shares.append([row.source for row in reference.rows()])
        return nullcontext()

    shares = []
    monkeypatch.setattr(training, "_scoring", scoring)
    monkeypatch.setattr(training, "_train_on_ray", training._train_here)
    monkeypatch.setattr(training.Preflight, "check_devices", lambda _: "")
    tiger("pretrain", *SHORT, "--source", images, "--hold_out", 0.25, "--run", tmp_path, "--train.steps", 1)
    tiger("pretrain", "--run", tmp_path, "--train.steps", 2)
    assert shares[0] and shares == [shares[0]] * 2
    assert len(logged(tmp_path)) == 2
