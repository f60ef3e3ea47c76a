import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.making import BIN, contents, run_process, tiger
from tiger_gan import Tiger, TigerError


def near(a, b):
    return np.abs(np.asarray(a).astype(int) - np.asarray(b)).max() <= 1


def test_load_takes_the_newest_checkpoints_average(trained):
    weights, stored = Tiger.load(trained, "cpu").generator.state_dict(), trained / "checkpoints/00000006"
    assert all(torch.equal(weights[name], value) for name, value in load_file(stored / "ema.safetensors").items())
    assert not torch.equal(weights["stem.weight"], load_file(stored / "generator.safetensors")["stem.weight"])


def test_a_picture_depends_on_its_prompt_and_seed_alone(trained):
    model = Tiger.load(trained)
    many = model.generate(["a long caption about a blue train", "a red bird"], seed=3, count=6)
    (one,) = model.generate("a red bird", seed=5)
    assert (len(many), one.size, one.mode) == (12, (64, 64), "RGB")
    assert near(one, many[8])
    assert not near(one, many[7])


def test_a_fresh_process_draws_the_same_picture(trained, tmp_path):
    (path,) = run_process(
        BIN / "tiger", "generate", trained, "a red bird", "--out", tmp_path, "--seed", 4
    ).stdout.split()
    assert near(Image.open(path), Tiger.load(trained / "checkpoints/00000006").generate(["a red bird"], seed=4)[0])
    assert Image.open(path).text == {"prompt": "a red bird", "seed": "4"}


def test_prompts_stay_text_and_nothing_is_overwritten(trained, tmp_path):
    prompts = ["../../x", "$(rm) *", "鳥" * 300, "?", "!"]
    tiger("generate", trained, *prompts, "--out", tmp_path / "out")
    first = contents(tmp_path)
    tiger("generate", trained, *prompts, "--out", tmp_path / "out", "--count", 2)
    assert contents(tmp_path).items() > first.items()
    assert sorted(Image.open(path).text["prompt"] for path in (tmp_path / "out").iterdir()) == sorted(prompts * 3)


@pytest.fixture
def checkpoint(trained, tmp_path):
    return shutil.copytree(trained / "checkpoints/00000006", tmp_path / "checkpoint")


def test_a_damaged_checkpoint_is_refused(checkpoint):
    data = bytearray((checkpoint / "ema.safetensors").read_bytes())
    data[-1] ^= 1
    (checkpoint / "ema.safetensors").write_bytes(data)
    with pytest.raises(TigerError, match="damaged"):
        Tiger.load(checkpoint)


def test_another_text_encoder_or_a_later_format_is_refused(checkpoint):
    record = json.loads((checkpoint / "checkpoint.json").read_text())
    record["towers"]["clip.text"]["sha256"] = "0" * 64
    for changed, message in (
        (record, "not those that the checkpoint was trained with"),
        ({**record, "format": 99}, "Upgrade"),
    ):
        (checkpoint / "checkpoint.json").write_text(json.dumps(changed))
        with pytest.raises(TigerError, match=message):
            Tiger.load(checkpoint)
