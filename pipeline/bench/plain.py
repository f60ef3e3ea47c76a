"""The model as the paper writes it, with none of the rewrites, on the product's parameters.

The tests hold the fast path equal to it, and `tiger bench` times the two side by side.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.towers import Features, crop
from ..config.sections import Train
from ..data.loader import Batch
from ..data.tokens import padded
from ..networks.pretrained import FrozenEncoders


def lrelu(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2)


def conv(layer: Any, x: Tensor, **options: Any) -> Tensor:
    return F.conv2d(x, layer.weight, layer.bias, **options)


def encode(text: Any, tokens: Tensor) -> Tensor:
    return text(padded(tokens, text.context))


def modulate(x: Tensor, values: Any) -> Tensor:
    scale_1, shift_1, scale_2, shift_2 = (value[..., None, None] for value in values)
    return lrelu(lrelu(x * scale_1 + shift_1) * scale_2 + shift_2)


def generate(generator: Any, noise: Tensor, sentence: Tensor) -> Tensor:
    condition = torch.cat([noise, sentence], 1)
    x = generator.stem(noise).view(len(noise), 4, 4, -1).permute(0, 3, 1, 2).contiguous()
    for block in generator.blocks:
        h = x = F.interpolate(x, scale_factor=2, mode="nearest")
        for deep in block.deep:
            values = [mlp(condition) for affine in deep.affines for mlp in (affine.scale, affine.shift)]
            h = conv(deep.conv, modulate(h, values), padding=1)
        wide, groups = h, h.shape[1]
        shapes = {"local": {"padding": 1, "groups": groups}, "dilated": {"padding": 6, "dilation": 3, "groups": groups}}
        for name, layer in block.fusion.named_children():
            wide = conv(layer, wide, **shapes.get(name, {}))
        x = block.shortcut(x) + (h + wide if len(block.fusion) else h)
    x = conv(generator.to_rgb, lrelu(x), padding=1)
    return x.tanh() if generator.tanh else x


def see(frozen: FrozenEncoders, images: Tensor, crops: Tensor | None) -> tuple[Features, Tensor]:
    """Runs every tower to its end, and returns the tapped maps and CLIP's embedding."""
    images = images if crops is None else crop(images, crops)
    seen = {name: tower(images, pooled=True) for name, tower in frozen.towers.items()}
    return {name: maps for name, (maps, _) in seen.items()}, seen["clip"][1]


def residual(block: Any, x: Tensor) -> Tensor:
    return block.shortcut(x) + block.gain * lrelu(block.second(lrelu(block.first(x))))


def score(head: Any, maps: list[Tensor], sentence: Tensor) -> Tensor:
    adapter, assessor = head.adapter, head.assessor
    if hasattr(adapter, "gains"):
        x = maps[0]
        for block, gain, level in zip(adapter.blocks, adapter.gains, maps[1:], strict=True):
            x = residual(block, x) + gain * level
    else:
        x = torch.stack([lrelu(layer(level)) for layer, level in zip(adapter.convs, maps, strict=True)]).sum(0)
    x = residual(adapter.last, x)
    tiled = sentence[..., None, None].expand(-1, -1, *x.shape[2:])
    result = assessor.score(lrelu(assessor.joint(torch.cat([x, tiled], 1)))).mean((1, 2, 3))
    if assessor.projection is not None:
        result = result + torch.einsum("bs,cs,bc->b", sentence, assessor.projection, x.mean((2, 3)))
    return result


def discriminator_loss(discriminator: Any, real: Features, fake: Features, sentence: Tensor, wrong: Tensor) -> Tensor:
    total = sentence.new_zeros(())
    for name, head in discriminator.heads.items():
        inputs = [x.detach().requires_grad_() for x in (*real[name], sentence)]
        matched = score(head, inputs[:-1], inputs[-1])
        gradient = torch.cat([g.flatten(1) for g in torch.autograd.grad(matched.sum(), inputs, create_graph=True)], 1)
        total = total + head.weight * (
            (1 - matched).clamp(min=0).mean()
            + 0.5 * (1 + score(head, fake[name], sentence)).clamp(min=0).mean()
            + 0.5 * (1 + score(head, real[name], wrong)).clamp(min=0).mean()
            + 2 * (gradient.norm(dim=1) ** 6).mean()
        )
    return total


def step(
    generator: Any, discriminator: Any, adam_g: Any, adam_d: Any, frozen: FrozenEncoders, batch: Batch, train: Train
) -> tuple[Tensor, Tensor]:
    """Takes one training step of TIGER's own model: heads with the adapters A and B, and the cosine."""
    sentence = encode(frozen.text, batch.tokens)
    neighbours = [i - 1 if i % train.group_size else i + train.group_size - 1 for i in range(len(sentence))]
    real_crops, fake_crops = (batch.real_crops, batch.fake_crops) if train.crop < 1 else (None, None)
    real, _ = see(frozen, batch.images.to(sentence.dtype) / 255 * 2 - 1, real_crops)
    with torch.no_grad():
        fake, _ = see(frozen, generate(generator, batch.noise, sentence), fake_crops)
    adam_d.zero_grad()
    loss_d = discriminator_loss(discriminator, real, fake, sentence, sentence[neighbours])
    loss_d.backward()
    adam_d.step()

    fake, embedding = see(frozen, generate(generator, batch.noise, sentence), fake_crops)
    heads = discriminator.heads.items()
    adversarial = -sum(head.weight * score(head, fake[name], sentence).mean() for name, head in heads)
    cosine = ((embedding * sentence).sum(1) / embedding.norm(dim=1) / sentence.norm(dim=1)).mean()
    adam_g.zero_grad()
    loss_g = adversarial - train.clip_weight * cosine
    loss_g.backward()
    adam_g.step()
    return loss_d, loss_g
