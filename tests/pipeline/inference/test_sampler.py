import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load, load_file, save

from tests.checks import assert_near
from tests.making import BIN, contents, put, randomised, refusal, run_process, tiger
from tiger_gan import Tiger, TigerError
from tiger_gan.pipeline.bench import plain
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.networks.build import build_generator


def near(a, b):
    return np.abs(np.asarray(a).astype(int) - np.asarray(b)).max() <= 1


def test_load_takes_the_newest_checkpoints_average(trained):
    weights, stored = Tiger.load(trained, "cpu").generator.state_dict(), trained / "checkpoints/00000006"
    assert all(torch.equal(weights[name], value) for name, value in load_file(stored / "ema.safetensors").items())
    assert not torch.equal(weights["stem.weight"], load_file(stored / "generator.safetensors")["stem.weight"])


def test_an_image_depends_on_its_prompt_and_seed_alone(trained):
    model = Tiger.load(trained)
    many = model.generate(["a long caption about a blue train", "a red bird"], seed=3, count=6)
    (one,) = model.generate("a red bird", seed=5)
    assert (len(many), one.size, one.mode) == (12, (64, 64), "RGB")
    assert near(one, many[8])
    assert not near(one, many[7])


def test_a_fresh_process_generates_the_same_image(trained, tmp_path):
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


@pytest.mark.parametrize("value", [float("nan"), 3e38])
def test_a_generator_that_is_not_finite_gives_no_image_and_no_score(checkpoint, images, tmp_path, value):
    weights = load((checkpoint / "ema.safetensors").read_bytes())
    weights["to_rgb.weight"][:], weights["to_rgb.bias"][:] = value, value
    record = json.loads((checkpoint / "checkpoint.json").read_text())
    record["sha256"]["ema"] = hashlib.sha256(data := save(weights)).hexdigest()
    put(checkpoint, {"ema.safetensors": data, "checkpoint.json": json.dumps(record)})
    generate = ("generate", checkpoint, "a", "b", "--out", tmp_path / "out")
    for command in (generate, (*generate, "--interpolate"), ("eval", checkpoint, "--data", images)):
        assert "output is not finite" in refusal(*command)
    assert not (tmp_path / "out").exists()


def test_a_prompt_that_is_cut_is_named(trained, tmp_path, capsys):
    tiger("generate", trained, "fits " * 75, "--out", tmp_path)
    assert capsys.readouterr().err == ""
    tiger("generate", trained, "short", "long " * 76, "--out", tmp_path)
    assert "reads only its first 75 tokens. ('long long" in capsys.readouterr().err


def test_truncation_narrows_the_noise_and_is_recorded(trained, tmp_path):
    model, noises = Tiger.load(trained), []
    model.generator.register_forward_pre_hook(lambda _, inputs: noises.append(inputs[0]))
    images = [model.generate("a bird", 0, 20, truncation) for truncation in (None, 0.5)]
    plain, narrow = torch.cat(noises).split(20)
    assert plain.abs().max() > 2 and narrow.abs().max() <= 1
    assert torch.equal(narrow[plain.abs() <= 2], plain[plain.abs() <= 2] / 2)
    prompts = put(tmp_path, {"prompts.txt": "a bird\r\n"}) / "prompts.txt"
    tiger("generate", trained, "--out", tmp_path, "a train", "--prompts", prompts, "--truncation", 0.5)
    assert Image.open(tmp_path / "a-train_seed0.png").text["truncation"] == "0.5"
    assert near(Image.open(tmp_path / "a-bird_seed0.png"), images[1][0])


@pytest.mark.parametrize(("prompts", "count"), [(["a bird", "a train"], 1), (["a bird"], 3)])
def test_an_animation_passes_through_each_prompts_and_seeds_own_image(trained, tmp_path, prompts, count):
    tiger("generate", trained, *prompts, "--count", count, "--out", tmp_path, "--interpolate", "--frames", 4)
    frames = Tiger.load(trained).interpolate([(prompt, seed) for prompt in prompts for seed in range(count)], 4)
    stops = Tiger.load(trained).generate(prompts, count=count)
    assert len(frames) == 4 * len(stops) - 3
    assert all(near(frame, stop) for frame, stop in zip(frames[::4], stops, strict=True))
    animation = Image.open(tmp_path / "interpolation.png")
    assert json.loads(animation.info["prompt"]) == prompts
    animation.seek(animation.n_frames - 1)
    assert near(animation.convert("RGB"), stops[-1])


def test_a_grid_has_every_image(trained, tmp_path):
    tiger("generate", trained, "a bird", "a train", "--count", 2, "--out", tmp_path, "--grid")
    last = Tiger.load(trained).generate("a train", 1)[0].resize((128, 128))
    assert near(Image.open(tmp_path / "grid.png").crop((408, 12, 536, 140)), last)
    assert "can hold 1,024" in refusal("generate", trained, "a", "--count", 2000, "--out", tmp_path, "--grid")


def test_compiled_generating_in_bf16_follows_the_plain_formula(quick_compile):
    generator = randomised(build_generator(load_config("tiny"), 32, bf16=True))
    noise, sentence = torch.randn(2, 100), torch.randn(2, 32)
    expected = plain.generate(generator, noise, sentence)
    assert_near(torch.compile(generator.for_inference(), fullgraph=True)(noise, sentence), expected, 0.05)
