"""What each command does. Each imports what it needs when it runs, so that help and mistakes come at once."""

import json
from argparse import Namespace
from pathlib import Path

from .. import storage
from ..config.recipes import load_config
from ..errors import TigerError
from ..runs.resuming import resolve
from ..runs.run import SWEEP_MARKER, Run, find_checkpoint, find_runs
from .scripts import write_scripts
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
    elif storage.is_file(f"{run.root}/{SWEEP_MARKER}"):
        from ..runs.comparing import compare

        lines = iter([compare(find_runs([run.root]))])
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

    if not storage.is_file((run := Run(args.run)).marker) and not (args.config and args.data):
        args.parser.error("a new run needs --config and --data")
    config, given = resolve(run, args.config, args.settings)
    training.train(config, training_data(args), args.run, given)


def pretrain(args: Namespace) -> None:
    from ..jobs import training

    run = Run(args.run)
    if not storage.is_file(run.marker) and not (args.config and args.source and (args.eval_source or args.hold_out)):
        args.parser.error("a new run needs --config, --source, and --eval_source or --hold_out")
    config, given = resolve(run, args.config, args.settings)
    training.pretrain(config, args.source, args.eval_source, args.run, source_options(args), args.eval_split, given)


def finetune(args: Namespace) -> None:
    from ..jobs import training
    from ..train.starting import tuning_config

    if not storage.is_file((run := Run(args.run)).marker) and not (args.model and args.source):
        args.parser.error("a new run needs a model and a source")
    if args.model and run.latest_step() is None:
        config = tuning_config(args.model, ["--train.device=auto", *args.settings])  # wherever the model was trained
    else:  # it no longer needs the model, which may be gone
        config, _ = resolve(run, None, [*([f"--train.start_from={args.model}"] if args.model else ()), *args.settings])
    training.pretrain(config, args.source, args.eval_source, args.run, source_options(args), args.eval_split)


def branch(args: Namespace) -> None:
    from ..config.changes import describe
    from ..runs.advice import resume_command
    from ..runs.branching import branch

    step, config = branch(Run.existing(args.run), new := Run(args.new), args.step, args.settings)
    print(f"{new.root} is a new run, at step {step:,} of {config.train.steps:,}.")
    for change in config.changes:
        if change.step >= step:
            print(f"After step {change.step:,}, {describe(change)}.")
    print(f"Train it with: {resume_command(new)}")


def compare(args: Namespace) -> None:
    from ..runs.comparing import compare

    print(compare(find_runs(args.runs)))


def doctor(args: Namespace) -> None:
    if args.data and args.source:
        args.parser.error("give --data for `tiger train` or --source for `tiger pretrain`, and not both")
    if args.run and storage.is_file((run := Run(args.run)).marker):
        config, _ = resolve(run, args.config, args.settings)
    else:
        config = load_config(args.config or "cc12m", args.settings)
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


def serve(args: Namespace) -> None:
    from .serve import serve

    serve(args)


def geneval(args: Namespace) -> None:
    from ..evaluate.geneval import write_geneval

    count = write_geneval(args.model, args.prompts, args.out, args.seed, args.count, args.truncation)
    print(f"{count:,} images are in {storage.resolve(args.out)}. Give that to GenEval's evaluate_images.py.")


def scripts(args: Namespace) -> None:
    write_scripts(Path(args.out).expanduser())


def export(args: Namespace) -> None:
    from ..inference.export import export
    from ..runs.scores import all_series, in_use

    model = args.model
    if args.best:
        if not (series := in_use(all_series(run := Run.existing(model)))) or not series.best:
            raise TigerError(
                f"{run.root} has no scores after step 0, so no best. "
                "Score it with `tiger eval --watch`, or leave --best out."
            )
        model = run.checkpoint_path(series.best)
    export(checkpoint := find_checkpoint(model), args.out, args.onnx)
    print(f"Step {checkpoint.step} is exported to {storage.resolve(args.out)}")


def import_dfgan(args: Namespace) -> None:
    from ..inference.importing import import_dfgan

    import_dfgan(storage.resolve(args.checkpoint), args.out, args.text_encoder, args.vocabulary)
    print(f"It is now an export, in {storage.resolve(args.out)}")


def dashboard(args: Namespace) -> None:
    runs = find_runs(args.runs)
    from ..tracking.dashboard import open_dashboard
    from ..tracking.permission import check_server

    if not args.local:
        check_server(runs)
    open_dashboard(runs, args.port, args.local)


def bench(args: Namespace) -> None:
    from .bench import bench

    bench(args)
