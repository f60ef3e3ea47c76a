"""What each command does. Each imports what it needs when it runs, so that help and mistakes come at once."""

import json
from argparse import Namespace

from .. import storage
from ..config.recipes import load_config
from ..errors import TigerError
from ..runs.run import SWEEP_MARKER, Run, find_checkpoint
from .source_flags import source_options, training_data


def demo(args: Namespace) -> None:
    from ..jobs.demo import demo

    demo(args.out, args.settings)


def shard(args: Namespace) -> None:
    from ..data.plan import plan, survey
    from ..data.sharding import shard

    options = source_options(args)
    if args.dry_run:
        print(json.dumps(survey(args.source, options)))
    else:
        shard(plan(args.source, args.out, options))


def inspect(args: Namespace) -> None:
    run = Run(args.path)
    if storage.is_file(run.marker):
        from ..runs.overview import inspect_run

        lines = inspect_run(run)
    else:
        from ..data.inspection import inspect_shards
        from ..data.shards import Shards

        sheet = storage.resolve(args.sheet or storage.unused_name(storage.names("."), "contact-sheet", ".png"))
        if storage.exists(sheet):
            raise TigerError(f"{sheet} is there already. Name a new file with --sheet.")
        lines = inspect_shards(Shards(args.path), sheet)
    for line in lines:
        print(line, flush=True)


def train(args: Namespace) -> None:
    from ..jobs import training

    data = training_data(args)
    assert data
    training.train(load_config(args.config, args.settings), data, args.run)


def pretrain(args: Namespace) -> None:
    from ..jobs import training

    if not args.eval_source and not args.hold_out:
        args.parser.error("give --eval_source or --hold_out, for images to score on")
    training.pretrain(
        load_config(args.config, args.settings),
        args.source,
        args.eval_source,
        args.run,
        source_options(args),
        args.eval_split,
    )


def finetune(args: Namespace) -> None:
    from ..jobs import training
    from ..train.starting import tuning_config

    config = tuning_config(args.model, ["--train.device=auto", *args.settings])  # wherever the model was trained
    training.pretrain(config, args.source, args.eval_source, args.run, source_options(args), args.eval_split)


def doctor(args: Namespace) -> None:
    if args.data and args.source:
        args.parser.error("give --data for `tiger train` or --source for `tiger pretrain`, and not both")
    config = load_config(args.config, args.settings)
    from ..jobs.doctor import doctor
    from ..jobs.preflight import Inputs

    inputs = Inputs(training_data(args), args.source, source_options(args), args.eval_source, args.eval_split)
    doctor(config, args.run, inputs, args.download)


def sweep(args: Namespace) -> None:
    from ..jobs.sweep import Request, sweep

    sweep(
        Request(
            args.table, args.source, args.eval_source, args.out, args.config, args.rows, args.eval_split, args.settings
        ),
        source_options(args),
    )


def evaluate(args: Namespace) -> None:
    from .evaluate import evaluate

    evaluate(args)


def generate(args: Namespace) -> None:
    from .generate import generate

    generate(args)


def export(args: Namespace) -> None:
    from ..inference.export import export
    from ..runs.scores import all_series, in_use

    model = args.model
    if args.best:
        if not (series := in_use(all_series(run := Run.existing(model)))):
            raise TigerError(
                f"{run.root} has no scores, so no best. Score it with `tiger eval --watch`, or leave --best out."
            )
        model = run.checkpoint_path(series.best)
    export(checkpoint := find_checkpoint(model), args.out, args.onnx)
    print(f"Step {checkpoint.step} is exported to {storage.resolve(args.out)}")


def import_dfgan(args: Namespace) -> None:
    from ..inference.importing import import_dfgan

    import_dfgan(storage.resolve(args.checkpoint), args.out, args.text_encoder, args.vocabulary)
    print(f"It is now an export, in {storage.resolve(args.out)}")


def dashboard(args: Namespace) -> None:
    root = storage.resolve(args.run)
    rows = [Run(f"{root}/{name}") for name in storage.names(root)] if storage.is_file(f"{root}/{SWEEP_MARKER}") else []
    runs = [run for run in rows if storage.is_file(run.marker)] or [Run.existing(root)]
    from ..tracking.dashboard import open_dashboard

    open_dashboard(runs, args.port)


def bench(args: Namespace) -> None:
    from .bench import bench

    bench(args)
