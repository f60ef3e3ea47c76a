"""What each command does. Each imports what it needs when it runs, so that help and mistakes come at once."""

import io
import json
import re
from argparse import Namespace
from itertools import count

from . import cluster, storage
from .errors import TigerError
from .recipes import load_config, with_flags
from .run import Run, find_checkpoint


def demo(args: Namespace) -> None:
    from .demo import demo

    demo(args.out, args.settings)


def shard(args: Namespace) -> None:
    from .data import sharding
    from .data.sources import open_source

    cluster.check_lasting(args.out)
    source = open_source(args.source, args.split)
    if args.dry_run:
        rows = sum(1 for _ in source.rows())
        print(json.dumps({"layout": source.layout, "split": source.split, "rows": rows, "shards": len(source.parts)}))
    else:
        sharding.shard(sharding.plan(source, args.out, args.size, args.min_size))


def train(args: Namespace) -> None:
    from . import job

    job.train(load_config(args.config, args.settings), args.data, args.run)


def pretrain(args: Namespace) -> None:
    from . import job

    job.pretrain(
        load_config(args.config, args.settings), args.source, args.eval_source, args.run, args.split, args.eval_split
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
        names = (f"{stem}_seed{seed}{f'_{copy}' if copy > 1 else ''}.png" for copy in count(1))
        taken.add(name := next(name for name in names if name not in taken))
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
