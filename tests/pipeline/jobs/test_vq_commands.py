"""VQ-Diffusion through the commands, from a tokenizer's training to an export."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

from tests.checks import checksums
from tests.making import evaluate, image, logged, refusal, tiger
from tiger_gan import Tiger, TigerError
from tiger_gan.pipeline.config.recipes import RECIPES, dump_config, load_config, read_table, stored_config
from tiger_gan.pipeline.inference.serving.app import make_app
from tiger_gan.pipeline.inference.serving.steps import Steps
from tiger_gan.pipeline.networks.vq import TOY, build_autoencoder, load_tokenizer, packed, unpacked
from tiger_gan.pipeline.runs.run import find_checkpoint
from tiger_gan.pipeline.train.starting import check_start, first_state, tuning_config

TINY = ("--config", "vq_diffusion_tiny", "--checkpoint.every", 2, "--tracking.prompts", "[a rose]")
TOKENIZER = ("--config", "vq_tokenizer", "--model.size=64", "--vqvae.widths=[4,4,4,4]", "--vqvae.layers=1")
TOKENIZER += ("--vqvae.levels=[3,4,2]", "--towers.dino=null", "--train.batch_size=8", "--train.steps=2")


@pytest.fixture(scope="module")
def runs(shards, tmp_path_factory):
    """`whole` has taken 4 steps. So has `resumed`, which lost its tokenizer's run after 2."""
    root = tmp_path_factory.mktemp("vq")
    tiger("train", *TOKENIZER, "--data", shards, "--run", root / "tokenizer")
    for name, steps in (("whole", 4), ("resumed", 2)):
        flags = ("--vq.tokenizer", root / "tokenizer", "--train.steps", steps)
        tiger("train", *TINY, *flags, "--data", shards, "--run", root / name)
    shutil.move(root / "tokenizer", root / "moved")
    tiger("train", "--run", root / "resumed", "--train.steps", 4)
    return root


@pytest.fixture
def files(tmp_path):
    image(1, (64, 64)).save(tmp_path / "image.png")
    (mask := Image.new("L", (64, 64))).paste(255, (8, 16, 25, 32))
    mask.save(tmp_path / "mask.png")
    return tmp_path / "image.png", tmp_path / "mask.png"


def test_a_resumed_run_equals_a_whole_one_bit_for_bit(runs):
    assert checksums(runs / "resumed") == checksums(runs / "whole")
    assert [record["skipped_steps"] for record in logged(runs / "resumed")] == [0] * 4


def test_an_export_carries_its_tokenizer_and_names_no_path(runs, tmp_path):
    tiger("export", runs / "whole", out := tmp_path / "export")
    assert str(runs) not in (out / "config.json").read_text() + (out / "README.md").read_text()
    exported, own = (np.stack(Tiger.load(model).generate("a rose", count=2)) for model in (out, runs / "whole"))
    assert np.array_equal(exported, own)
    assert not np.array_equal(*exported)
    record = json.loads((out / "config.json").read_text())
    record["config"]["vq"]["tokenizer"] = str(tmp_path / "elsewhere")
    (out / "config.json").write_text(json.dumps(record))
    assert [tuning_config(str(model), []).vq.tokenizer for model in (out, runs / "whole")] == [None, None]


def test_the_server_gives_the_samplers_images_at_any_step(runs):
    client, wish = TestClient(make_app(Steps(str(runs / "whole")), ["*"])), {"prompt": "a rose", "seed": 3, "step": 2}
    served = client.post("/v1/images/generations", json=wish | {"n": 2}).json()["data"]
    own = Tiger.load(runs / "whole/checkpoints/00000002").generate("a rose", seed=3, count=2)
    for entry, expected in zip(served, own, strict=True):
        found = np.asarray(Image.open(io.BytesIO(base64.b64decode(entry["b64_json"]))), int)
        assert np.abs(found - expected).max() <= 1
    assert "Interpolation does not apply" in client.post("/api/interpolations", json=wish | {"other": "a"}).text


def test_fine_tuning_is_held_to_the_models_tokenizer_and_process(runs):
    model = str(runs / "whole")
    same, other = (tuning_config(model, [f"--vq.tokenizer={name}"]) for name in (runs / "moved", "random"))
    assert "tokenizer_settings" in first_state(check_start(same), same, 0)["generator"]
    with pytest.raises(TigerError, match="another tokenizer"):
        first_state(check_start(other), other, 0)
    with pytest.raises(TigerError, match=r"vq.mask_rate is 0.99999 in"):
        check_start(tuning_config(model, ["--vq.mask_rate=0.5"]))
    with pytest.raises(TigerError, match="another model family"):
        check_start(load_config("tiny", [f"--train.start_from={model}"]))


def test_the_sampling_steps_reach_the_scores_and_their_protocol(runs, images):
    flags = (runs / "whole", "--data", images, "--samples", 8, "--metrics", "fd_dinov2")
    usual, fewer = evaluate(*flags), evaluate(*flags, "--eval.sampling_steps", 2)
    assert (usual["protocol"].get("sampling_steps"), fewer["protocol"]["sampling_steps"]) == (None, 2)
    assert usual["scores"] != fewer["scores"]


@pytest.mark.parametrize("prompt", [(), ("a rose",)])
def test_inpainting_keeps_every_token_that_the_mask_does_not_touch(runs, files, tmp_path, monkeypatch, prompt):
    tokenizer, seen = Tiger.load(runs / "whole").tokenizer, []
    own = tokenizer.encode(torch.tensor(np.asarray(Image.open(files[0]))).permute(2, 0, 1)[None])
    decode = type(tokenizer).decode
    monkeypatch.setattr(type(tokenizer), "decode", lambda self, tokens: seen.append(tokens) or decode(self, tokens))
    flags = ("--image", files[0], "--mask", files[1], "--count", 6, "--steps", 3, "--out", tmp_path / "out")
    tiger("generate", runs / "whole", *prompt, *flags)
    (hole := torch.zeros(8, 8, dtype=torch.bool))[2:4, 1:4] = True
    assert torch.equal((torch.cat(seen) != own).any(0), hole)
    assert [Image.open(file).text["steps"] for file in (tmp_path / "out").iterdir()] == ["3"] * 6


@pytest.mark.parametrize(
    ("kind", "zero_to_one"), [({"norm_type": "spatial"}, False), ({"lookup_from_codebook": True}, True)]
)
def test_a_folder_of_diffusers_gives_what_diffusers_does(tmp_path, kind, zero_to_one):
    from diffusers import VQModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = VQModel(**blocks, block_out_channels=[32, 32], **kind).eval()
    model.quantize.embedding.weight.data.normal_(0, 0.3)
    model.save_pretrained(tmp_path / "vqvae")
    flags = [f"--vq.tokenizer={tmp_path}", "--vq.subfolder=vqvae", f"--vq.zero_to_one={zero_to_one}"]
    vq = load_config("vq_diffusion_tiny", flags).vq
    tokenizer, _ = unpacked(vq, packed(load_tokenizer(vq)))
    pixels = torch.tensor(np.asarray(image(2, (16, 16)))).permute(2, 0, 1)[None]
    expected = model(pixels / 255).sample if zero_to_one else (model(pixels / 127.5 - 1).sample + 1) / 2
    found = tokenizer.decode(tokenizer.encode(pixels)).permute(0, 3, 1, 2)
    assert (found - 255 * expected.clamp(0, 1)).abs().max() < 0.6 < found.float().std()


def test_a_folder_with_other_weights_is_refused(tmp_path):
    model = build_autoencoder(TOY).model
    del model.quantize
    model.save_pretrained(tmp_path)
    with pytest.raises(TigerError, match=r"is not a VQModel.*quantize"):
        load_tokenizer(load_config("vq_diffusion_tiny", [f"--vq.tokenizer={tmp_path}"]).vq)


def test_what_does_not_apply_to_a_command_is_refused_by_name(runs, trained, shards, files, tmp_path):
    model, out = runs / "whole", ("--out", tmp_path / "out")
    new = ("--data", shards, "--run", tmp_path / "run")
    for message, words in {
        "Interpolation": ("generate", model, "a", "b", "--interpolate", *out),
        "truncation": ("generate", model, "a", "--truncation", 1.5, *out),
        "vq.timesteps": ("generate", model, "a", "--steps", 5, *out),
        "--mask": ("generate", model, "--image", files[0], *out),
        "black where to keep": ("generate", model, "--image", files[0], "--mask", files[0], *out),
        "--steps": ("generate", trained, "a", "--steps", 2, *out),
        "is a tokenizer": ("generate", runs / "moved", "a", *out),
        "would make its base a GAN": ("train", "--config", "vq_diffusion_s", "--vq", "null", *new),
        "--onnx": ("export", model, tmp_path / "out", "--onnx"),
        "tiger bench": ("bench", "--config", "vq_diffusion_tiny"),
        "vq.tokenizer is missing": ("train", "--config", "vq_diffusion_s", *new),
    }.items():
        assert message in refusal(*words)
    assert not (tmp_path / "out").exists()
    assert find_checkpoint(model).record["towers"].keys() == {"clip.text", "tokenizer"}


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("vq_diffusion_s", "train.lr_d=1"),
        ("vq_diffusion_s", "model.width=8"),
        ("vq_diffusion_s", "towers.dino.weight=1"),
        ("vq_diffusion_s", "train.compile=true"),
        ("vq_diffusion_s", "vq.autoregressive=true"),
        ("vq_tokenizer", "train.crop=0.5"),
        ("tiny", "eval.sampling_steps=2"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_by_name(name, flag):
    key = flag.partition("=")[0].replace("vq.autoregressive", "conv")
    with pytest.raises(TigerError, match=f"{key} does not apply"):
        load_config(name, [f"--{flag}"])


def test_the_recipes_and_ablations_all_differ_and_read_back_the_same(tmp_path):
    names = [name for name in RECIPES if name.startswith("vq_")]
    names += [f"vq_ablations/{row}" for row in read_table("vq_ablations").rows if row != "base"]
    texts = {dump_config(load_config(name)): name for name in names}
    assert len(texts) == len(names)
    for text, name in list(texts.items())[:6]:
        (tmp_path / "config.yaml").write_text(text)
        assert stored_config(str(tmp_path / "config.yaml")) == load_config(name)
