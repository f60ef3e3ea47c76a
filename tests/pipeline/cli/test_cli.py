import shutil
import subprocess
import sys

import pytest

from tests.making import BIN, SHORT, contents, image_folder, put, refusal, run_process, shard, tiger


def test_a_mistake_is_one_line_and_no_traceback(tmp_path):
    done = subprocess.run(
        [BIN / "tiger", "train", *SHORT, "--data", "none", "--run", "r"], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == f"tiger: There is no {tmp_path}/none. Check the path.\n"


def test_checking_a_command_loads_no_heavy_library():
    code = "import sys, tiger_gan.pipeline.cli, tiger_gan.pipeline.jobs.training\n"
    code += "print(*{'torch', 'ray', 'mlflow'} & set(sys.modules))"
    assert run_process(sys.executable, "-c", code).stdout.strip() == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--trian.steps", 3], "Did you mean train.steps"),
        (["--config", "tniy"], "one of the recipes"),
        (["--model.size", 128], "Shard again with --size 128"),
        (["--parallel.workers", 3], "Use 1, 2 workers"),
        pytest.param(
            ["--parallel.workers", 4096, "--train.batch_size", 32768], "Lower parallel.workers", marks=pytest.mark.ray
        ),
        (["--towers.dino.name", "vit_bse.dino"], "Neither open_clip nor timm"),
        (["--towers.dino.name", "vit_base_patch16_224"], "names no weights"),
    ],
)
def test_wrong_settings_are_refused_before_anything_is_written(shards, tmp_path, flags, message):
    assert message in refusal("train", *SHORT, "--data", shards, "--run", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_wrong_flags_and_paths_are_refused_before_anything_is_written(images, tmp_path):
    run = tmp_path / "run"
    assert "--data" in refusal("train", *SHORT, "--run", run)
    assert "Unknown arguments: --sise 3" in refusal("shard", images, run, "--sise", 3)
    assert "tiger shard SOURCE OUT" in refusal("train", *SHORT, "--data", images, "--run", run)
    assert "There is no" in refusal(
        "pretrain", *SHORT, "--source", images, "--eval_source", tmp_path / "x", "--run", run
    )
    assert "does not exist" in refusal("generate", run, "a bird", "--out", run)
    assert "neither a local path nor" in refusal("shard", "gs://bucket", run)
    upload = tmp_path / "runtime_resources/working_dir_files/package/run"
    assert "which Ray deletes" in refusal(
        "pretrain", *SHORT, "--source", images, "--eval_source", images, "--run", upload
    )
    assert not list(tmp_path.iterdir())


def test_a_run_that_failed_to_start_takes_a_mended_config(shards, tmp_path):
    command = ("train", *SHORT, "--train.steps", 1, "--data", shards, "--run", tmp_path)
    assert "has blocks 1 to 4" in refusal(*command, "--towers.dino.layers", "[1, 9]")
    tiger(*command)
    assert (tmp_path / "checkpoints/00000001/checkpoint.json").exists()


def test_someone_elses_run_is_left_alone(trained, shards, images, tmp_path):
    run, other = shutil.copytree(trained, tmp_path / "run"), image_folder(tmp_path / "other", 20, first=100)
    other_shards, notes = shard(other, tmp_path / "shards"), put(tmp_path / "notes", {"config.yaml": "mine"})
    before = contents(tmp_path)
    assert "seed is 0 there and 1 here" in refusal("train", *SHORT, "--data", shards, "--run", run, "--seed", 1)
    assert "another dataset" in refusal("train", *SHORT, "--data", other_shards, "--run", run)
    assert "another dataset" in refusal("pretrain", *SHORT, "--source", other, "--eval_source", images, "--run", run)
    assert "past train.steps" in refusal("train", *SHORT, "--data", shards, "--run", run, "--train.steps", 2)
    assert "not a run" in refusal("train", *SHORT, "--data", shards, "--run", notes)
    assert "something else" in refusal("demo", "--out", notes)
    assert contents(tmp_path) == before


def test_a_cut_shard_is_found_before_training(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    put(copy, {"000000.tar": (shards / "000000.tar").read_bytes()[:-1]})
    assert "000000.tar is damaged" in refusal("train", *SHORT, "--data", copy, "--run", tmp_path / "run")
