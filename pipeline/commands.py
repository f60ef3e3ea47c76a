"""What each command does. Each imports what it needs when it runs, so that help and mistakes come at once."""

import io
import json
import re
from argparse import Namespace

from . import storage
from .data.options import Fetching, Options
from .errors import TigerError
from .recipes import load_config, with_flags
from .run import Run, find_checkpoint


def demo(args: Namespace) -> None:
    from .demo import demo

    demo(args.out, args.settings)


def shard(args: Namespace) -> None:
    from .data.plan import plan, survey
    from .data.sharding import shard

    options = _sharding(args, size=args.size, min_size=args.min_size)
    if args.dry_run:
        print(json.dumps(survey(args.source, options)))
    else:
        shard(plan(args.source, args.out, options))


def _sharding(args: Namespace, **sizes: int) -> Options:
    fetching = Fetching(args.allow_private, args.per_host, args.deadline, args.min_yield)
    return Options(args.split, captions=args.captions, caption_column=args.caption_column, fetching=fetching, **sizes)


def inspect(args: Namespace) -> None:
    run = Run(args.path)
    if storage.is_file(run.marker):
        from .overview import inspect_run

        lines = inspect_run(run)
    else:
        from .data.inspection import inspect_shards
        from .data.shards import Shards

        sheet = storage.resolve(args.sheet or storage.unused_name(storage.names("."), "contact-sheet", ".png"))
        if storage.exists(sheet):
            raise TigerError(f"{sheet} is there already. Name a new file with --sheet.")
        lines = inspect_shards(Shards(args.path), sheet)
    for line in lines:
        print(line, flush=True)


def train(args: Namespace) -> None:
    from . import job

    job.train(load_config(args.config, args.settings), args.data, args.run)


def pretrain(args: Namespace) -> None:
    from . import job

    job.pretrain(
        load_config(args.config, args.settings),
        args.source,
        args.eval_source,
        args.run,
        _sharding(args),
        args.eval_split,
    )


def evaluate(args: Namespace) -> None:
    from .data.sources import open_source

    run = Run.existing(args.model) if args.watch else None
    checkpoint = None if run else find_checkpoint(args.model)
    if foreign := [flag for flag in args.settings if flag.startswith("--") and not flag.startswith("--eval.")]:
        raise TigerError(
            f"{foreign[0]} is not a flag of `tiger eval`. Of the settings, it takes only `--eval.KEY VALUE`."
        )
    flags = [*args.settings, *(["--eval.samples", str(args.samples)] if args.samples else [])]
    config = with_flags(checkpoint.config, flags) if checkpoint else load_config(Run(args.model).config_path, flags)
    source = open_source(args.data, args.split, held_out=True)
    from .evaluate.scorer import Scorer

    scorer = Scorer(config, source, args.metrics)
    if checkpoint:
        print(json.dumps(scorer.score(checkpoint)))
    elif run:
        from .evaluate.watch import watch
        from .tracking import Mirror

        mirror = Mirror(run, config)
        for result in watch(scorer, run, config.train.steps):
            print(json.dumps(result), flush=True)
            if run.facts()["status"] != "RUNNING":  # until then the training job sends them, as the only writer
                mirror.try_sync()


def generate(args: Namespace) -> None:
    checkpoint, out = find_checkpoint(args.model), storage.resolve(args.out)
    if storage.is_file(out):
        raise TigerError(f"{out} is a file. Name a folder with --out.")
    from PIL import Image
    from PIL.PngImagePlugin import PngInfo

    from .drawing import Tiger

    taken = set(storage.names(out))
    wanted = ((prompt, args.seed + i) for prompt in args.prompts for i in range(args.count))
    for (prompt, seed), pixels in zip(
        wanted, Tiger.load(checkpoint.path).pixels(args.prompts, args.seed, args.count), strict=True
    ):
        stem = "-".join(re.findall(r"\w+", prompt.lower()))[:50] or "picture"
        taken.add(name := storage.unused_name(taken, f"{stem}_seed{seed}", ".png"))
        png, notes = io.BytesIO(), PngInfo()
        notes.add_text("prompt", prompt.encode(errors="replace").decode())
        notes.add_text("seed", str(seed))
        Image.fromarray(pixels).save(png, "PNG", pnginfo=notes)
        storage.write(f"{out}/{name}", png.getvalue())
        print(f"{out}/{name}")


def dashboard(args: Namespace) -> None:
    run = Run.existing(args.run)
    from .dashboard import open_dashboard

    open_dashboard(run, args.port)


def bench(args: Namespace) -> None:
    config = load_config(args.config, args.settings)
    from .bench import bench

    print(json.dumps(bench(config, args.steps)))
