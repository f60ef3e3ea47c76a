"""VQ-Diffusion's and its tokenizer's steps, alone and under the backends."""

from functools import cache

import pytest
import torch
from numpy.random import default_rng

from tests.checks import assert_all_near, assert_near
from tests.forking import on_ranks
from tests.making import random_batch
from tiger_gan.models.transformer import encode_caption
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.loader import Batch
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.networks.fastpath import FastPath, randomised
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.networks.vq import build_autoencoder, trained_tokenizer
from tiger_gan.pipeline.train.family import family_of

ALONE = Ranks(torch.device("cpu"))
# With 2 timesteps, those of the last step are sampled by importance.
VQ = ("vq_diffusion_tiny", "--vq.timesteps=2", "--vq.mask_rate=0.6", "--vq.caption_dropout=0.3", "--vq.weight_decay=5")
TOKENIZER = ("vq_tokenizer", "--model.size=64", "--vqvae.widths=[4,4,4]", "--vqvae.layers=1", "--vqvae.levels=[3,4,2]")
TOKENIZER += ("--towers.dino.name=toy-vit.random", "--towers.dino.size=64", "--towers.dino.layers=[1]")
TOKENIZER += ("--train.batch_size=4", "--train.group_size=2", "--train.warmup_steps=0")
BACKENDS = [
    ("--parallel.backend=ddp",),
    ("--parallel.backend=fsdp",),
    *(("--parallel.backend=deepspeed", f"--parallel.zero_stage={stage}") for stage in (1, 2, 3)),
]


def trainer_of(name, *flags, ranks=ALONE):
    config = load_config(name, flags)
    return family_of(config).trainer(config, load_frozen(config), ranks, None, FastPath())


def after_steps(ranks, words, steps):
    trainer = trainer_of(*words, ranks=ranks)
    for step in range(1, steps + 1):
        batch = Batch(*(tensor.chunk(ranks.size)[ranks.rank] for tensor in random_batch(trainer.config, step)))
        metrics = trainer.step(batch, step)
    state = trainer.state()
    trainer.close()
    # As whole vectors: the gradient of a key's bias is nothing but rounding.
    joined = {
        part: torch.cat([tensor.flatten().float() for name, tensor in sorted(tensors.items()) if keep(name)])
        for part, tensors in state.items()
        for keep in [lambda name: not name.endswith((".step", "visits", "kl_squares")) and "tokenizer" not in name]
    }
    history = {name: state["ema"][name] for name in ("visits", "kl_squares") if name in state.get("ema", ())}
    return joined | history | {"norm": metrics["grad_norm/g"]}


def cases():
    for backend in BACKENDS:
        yield VQ, (*backend, "--train.group_size=4", "--train.micro_batch=4"), 3
    yield (*VQ, "--vq.text=false"), BACKENDS[-1], 2
    yield ("vq_diffusion_tiny", "--vq.autoregressive=true", "--vq.timesteps=100"), BACKENDS[-1], 2
    yield from ((TOKENIZER, backend, 1) for backend in (BACKENDS[1], BACKENDS[-1]))


def all_cases(ranks):
    return [after_steps(ranks, words + backend, steps) for words, backend, steps in cases()]


def test_two_ranks_equal_one_process_under_every_backend(tmp_path):
    trainer = trainer_of(*VQ)
    assert len(trainer.tokenizer.encode(random_batch(trainer.config, 1).images).unique()) > 4
    alone = cache(lambda words, steps: after_steps(ALONE, words, steps))
    assert alone(VQ, 2)["visits"].min() > 10
    for (words, _, steps), found in zip(cases(), on_ranks(tmp_path, 2, all_cases)[0], strict=True):
        assert_all_near(found, alone(words, steps), 2e-4)


def test_weights_decay_apart_from_their_gradient():
    trainer = trainer_of(*VQ, "--vq.mask_rate=0")  # so the mask's embedding has no gradient
    before = (mask := trainer.model.transformer.tokens.weight[-1].detach()).clone()
    trainer.step(random_batch(trainer.config, 1), 1)
    assert_near(mask, before * (1 - 5 * trainer.config.train.lr_g), 1e-6)


def test_a_caption_counts_and_the_padding_beside_a_longer_one_does_not():
    trainer = trainer_of(*VQ)
    transformer, text = randomised(trainer.model.transformer), trainer.text

    def logits(*captions):
        tokens, caption = torch.arange(16).expand(len(captions), -1), encode_caption(text, text.tokenize(captions), 1)
        return transformer(tokens, torch.tensor([1]), caption, {})[0]

    assert_near(logits("a rose", "a much longer caption than that"), logits("a rose"), 1e-5)
    assert not torch.allclose(logits("a lily"), logits("a rose"), atol=1e-3)


def test_the_share_of_captions_that_is_dropped_is_the_setting(monkeypatch):
    trainer, seen = trainer_of(*VQ, "--train.batch_size=256", "--train.micro_batch=256"), []
    monkeypatch.setattr("tiger_gan.pipeline.train.trainer.Trainer.step", lambda _, batch, step: seen.append(batch))
    trainer.step(random_batch(trainer.config, 1), 1)
    assert float((seen[0].tokens.count_nonzero(1) == 2).float().mean()) == pytest.approx(0.3, abs=0.08)


def test_a_trained_tokenizer_rounds_and_decodes_as_it_did_in_training():
    config = load_config(TOKENIZER[0], TOKENIZER[1:])
    torch.manual_seed(0)
    autoencoder, images = build_autoencoder(config.vqvae), random_batch(config, 0).images
    autoencoder.model.quant_conv.weight.data *= 5  # so that latents reach beyond the lattice
    tokenizer = trained_tokenizer(config.vqvae, autoencoder.state_dict())
    assert len((tokens := tokenizer.encode(images)).unique()) > 4
    expected = ((autoencoder(images / 127.5 - 1)[0] + 1) * 127.5).round().clamp(0, 255).permute(0, 2, 3, 1)
    assert (tokenizer.decode(tokens) - expected).abs().max() <= 1 < expected.std()


@pytest.mark.parametrize(("flag", "reads"), [("--vq.autoregressive=true", True), ("--vq.text=false", False)])
def test_the_other_decoders_generate_and_only_one_with_text_reads_the_prompt(flag, reads):
    trainer = trainer_of("vq_diffusion_tiny", "--vq.timesteps=100", "--vq.blocks=1", flag)
    randomised(trainer.model.transformer).head.weight.data *= 20
    sampler = family_of(trainer.config).sampler(
        trainer.config, trainer.state()["generator"], trainer.text, ALONE.device
    )
    rose, again, lily = (sampler.sample_tokens([text], [default_rng(0)], 1) for text in ("rose", "rose", "lily"))
    assert torch.equal(rose, again)
    assert torch.equal(rose, lily) != reads
