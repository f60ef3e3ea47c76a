"""`tiger generate`: images, a grid or an animation, as files that say how they were generated."""

import json
import re
from argparse import Namespace
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from .. import storage
from ..config.schema import Config
from ..data.prompts import read_prompts
from ..errors import TigerError
from ..runs.run import find_checkpoint

MAX_JOINED = 1024  # images in one grid or animation
MAX_FILES = 1_000_000
FRAME_MILLISECONDS = 60


def generate(args: Namespace) -> None:
    prompts = [*args.prompts, *(read_prompts(args.prompt_file) if args.prompt_file else ())]
    prompts = prompts or [""] * bool(args.image)
    count, out = len(prompts) * args.count, storage.resolve(args.out)
    if not prompts:
        raise TigerError("There is no prompt. Give some, or a file of them with --prompts.")
    if storage.is_file(out):
        raise TigerError(f"{out} is a file. Name a folder with --out.")
    if args.interpolate and count < 2:
        raise TigerError("--interpolate needs two or more prompts, or --count 2 or more for seeds.")
    if (joined := (count - 1) * args.frames + 1 if args.interpolate else count * args.grid) > MAX_JOINED:
        raise TigerError(f"One file can hold {MAX_JOINED:,} images, not {joined:,}. Ask for fewer.")
    if count > MAX_FILES:
        raise TigerError(f"One command can write {MAX_FILES:,} images, not {count:,}. Ask for fewer.")
    wanted = [(prompt, args.seed + i) for prompt in prompts for i in range(args.count)]
    checkpoint = find_checkpoint(args.model)
    _check_family(args, checkpoint.config, prompts)
    import numpy as np

    from ..data.grid import captioned_grid, png
    from ..inference.sampler import Tiger
    from ..inference.vq_sampler import VqSampler

    tiger, taken = Tiger.load(checkpoint.path), set(storage.names(out))
    truncation, more_notes = args.truncation or tiger.truncation, {}
    if isinstance(tiger, VqSampler) and (steps := args.steps or tiger.steps):
        tiger.steps, more_notes = steps, {"steps": str(steps)}
    images = tiger.arrays(prompts, args.seed, args.count, truncation)
    if isinstance(tiger, VqSampler) and args.image:
        image, mask = _read_image(args.image), _read_image(args.mask)
        images = (np.asarray(tiger.inpaint(image, mask, prompt, seed, truncation)) for prompt, seed in wanted)

    def save(image: Image.Image, stem: str, prompt: str, seed: str, **options: Any) -> None:
        taken.add(name := storage.unused_name(taken, stem, ".png"))
        notes = {"prompt": prompt, "seed": seed, **({"truncation": str(truncation)} if truncation else {})}
        storage.write(f"{out}/{name}", png(image, pnginfo=_text(notes | more_notes), **options))
        print(f"{out}/{name}", flush=True)

    together = json.dumps(prompts, ensure_ascii=False), json.dumps(list(range(args.seed, args.seed + args.count)))
    if args.interpolate:
        first, *rest = tiger.interpolate(wanted, args.frames, truncation)
        save(first, "interpolation", *together, save_all=True, append_images=rest, duration=FRAME_MILLISECONDS)
    elif args.grid:
        save(captioned_grid(prompts, list(images), columns=max(1, 8 // args.count)), "grid", *together)
    else:
        for (prompt, seed), pixels in zip(wanted, images, strict=True):
            stem = "-".join(re.findall(r"\w+", prompt.lower()))[:50] or "picture"
            save(Image.fromarray(pixels), f"{stem}_seed{seed}", prompt, str(seed))


def _check_family(args: Namespace, config: Config, prompts: list[str]) -> None:
    if not config.vq and (flags := [flag for flag in ("steps", "image", "mask") if getattr(args, flag)]):
        raise TigerError(f"--{flags[0]} is for VQ-Diffusion, which this model is not. Leave it out.")
    if bool(args.image) != bool(args.mask):
        raise TigerError("Inpainting takes both --image and --mask.")
    if config.vq and not config.vq.text and any(prompts):
        raise TigerError('This model was trained without text, as vq.text is false. Give "" as the prompt.')


def _read_image(path: str) -> Image.Image:
    from ..data.images import decode
    from ..data.sources.rows import Rejected, Row

    try:
        return decode(Row(path, ("",), storage.read(storage.resolve(path))))
    except Rejected as reason:
        raise TigerError(f"{path} cannot be used ({reason}). Name a PNG or JPEG file.") from None


def _text(notes: dict[str, str]) -> PngInfo:
    info = PngInfo()
    for key, text in notes.items():
        info.add_text(key, text.encode(errors="replace").decode())
    return info
