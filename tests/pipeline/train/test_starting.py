import pytest
import torch

from tests.making import image_folder, logged, refusal, tiger
from tiger_gan.pipeline.runs.run import find_checkpoint


def same(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("start", ["run", "export"])
def test_one_command_shards_a_folder_and_trains_on_from_a_model(trained, tmp_path, start):
    tiger("export", trained, tmp_path / "export")
    model, run, mine = (
        trained if start == "run" else tmp_path / "export",
        tmp_path / "tuned",
        image_folder(tmp_path / "mine", 9, 70),
    )
    tiger("finetune", model, mine, "--run", run, "--train.steps", 1)
    tiger("finetune", model, mine, "--run", run, "--train.steps", 2)
    old, first = find_checkpoint(trained).state(), find_checkpoint(run / "checkpoints/00000000").state()
    assert same(first["generator"], old["ema"]) and same(first["ema"], old["ema"])
    assert same(first["heads"], old["heads"]) == (start == "run")
    assert [record["step"] for record in logged(run)] == [1, 2]
    assert find_checkpoint(run).record["data"]["samples"] == 9
    assert not same(find_checkpoint(run).tensors("generator"), old["ema"])


def test_a_model_of_another_shape_or_text_encoder_is_refused(trained, images, tmp_path):
    command = ("finetune", trained, images, "--run", tmp_path)
    assert "model.width is 4 in" in refusal(*command, "--model.width", 8)
    assert "not those that the checkpoint was" in refusal(*command, "--towers.clip.name", "deep-toy-clip.random")
