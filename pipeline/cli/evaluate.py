"""`tiger eval`: scores a model, another model's images, or every checkpoint of a run."""

import json
import logging
from argparse import Namespace

from .. import storage
from ..config.metrics import METRICS
from ..config.recipes import load_config, merged, parse_flags, stored_config, with_flags
from ..config.schema import Config
from ..data.sources import open_source
from ..errors import TigerError
from ..evaluate.reference import held_out
from ..evaluate.selection import load_metrics
from ..runs.run import Run, find_checkpoint, is_model

log = logging.getLogger(__name__)
# A recipe's say where it trains. They are not taken over, so that images can be scored anywhere.
ELSEWHERE = ("--eval.workers=null", "--eval.gpus=0")


def evaluate(args: Namespace) -> None:
    if foreign := [flag for flag in args.settings if flag.startswith("--") and not flag.startswith("--eval.")]:
        raise TigerError(
            f"{foreign[0]} is not a flag of `tiger eval`. Of the settings, it takes only `--eval.KEY VALUE`."
        )
    named = {key: value for key in ("samples", "metrics", "prompts", "protocol") if (value := getattr(args, key))}
    flags = [*ELSEWHERE, *args.settings, *(f"--eval.{key}={value}" for key, value in named.items())]
    if args.watch or is_model(args.model):
        if args.config:
            raise TigerError("A model brings its own config. Leave --config out, and change it with --eval.KEY VALUE.")
        (_watch if args.watch else _score_model)(args, flags)
    else:
        _score_images(args, flags)


def _stored_with_flags(stored: Config, flags: list[str]) -> Config:
    """A stored model may be someone else's, so only the flags can name a file, a folder or code."""
    for key in ("statistics", "prompts"):  # without these, the scores would silently be other ones
        if (path := getattr(stored.eval, key)) and key not in merged(parse_flags(flags))["eval"]:
            raise TigerError(
                f"The model's config names the file {path}, which is not read unless you ask. "
                f"Give it as --eval.{key}, or do without it: --eval.{key} null."
            )
    public = stored.public()
    config = with_flags(public.model_copy(update={"eval": public.eval.without_plugins()}), flags)
    if left_out := [name for name in stored.eval.metrics if name not in (*METRICS, *config.eval.metrics)]:
        log.warning("Leaving out %s: code is imported only if --metrics names it.", ", ".join(left_out))
    return config


def _score_model(args: Namespace, flags: list[str]) -> None:
    checkpoint = find_checkpoint(args.model)
    (config := _stored_with_flags(checkpoint.config, flags)).check_retrieval()
    source = held_out(config, args.data, args.split)
    from ..evaluate.pool import working
    from ..evaluate.scorer import Scorer

    with working(config) as pool:
        print(json.dumps(Scorer(config, source, pool, storage.user_cache()).score(checkpoint)))


def _score_images(args: Namespace, flags: list[str]) -> None:
    images, config = (
        open_source(args.model, "all", held_out=True, needs_captions=False),
        load_config(args.config or "cc12m"),
    )
    # By default, what any images allow; a recipe's sample count and prompts are for generating.
    captioned = args.prompts or all(row.captions for row in images.rows())
    known = load_metrics(config.eval.metrics)
    left_out = known.needing("pairs") if captioned else known.needing("pairs", "text", "distractors")
    metrics = ",".join(name for name in known if name not in left_out)
    config = with_flags(config, [f"--eval.metrics={metrics}", "--eval.samples=null", "--eval.prompts=null", *flags])
    source = held_out(config, args.data, args.split)
    from ..evaluate.pool import working
    from ..evaluate.scorer import Scorer

    with working(config) as pool:
        scorer = Scorer(config, source, pool, storage.user_cache())
        print(json.dumps(scorer.score_images(images, storage.resolve(args.model))))


def _watch(args: Namespace, flags: list[str]) -> None:
    run = Run.existing(args.model)
    own = stored_config(run.config_path)
    (config := _stored_with_flags(own, flags)).check_retrieval()
    source = held_out(config, args.data, args.split)
    from ..evaluate.pool import working
    from ..evaluate.scorer import Scorer
    from ..evaluate.watch import watch
    from ..tracking.mirror import Mirror
    from ..tracking.permission import check_server

    try:
        check_server([run])
        mirror = Mirror(run, own)
    except TigerError as error:
        log.warning("The scores stay in the run. %s", error)
        mirror = None
    with working(config) as pool:
        for result in watch(Scorer(config, source, pool, run.cache), run, config.train.steps):
            print(json.dumps(result), flush=True)
            # Until then the training job sends them, as the only writer.
            if mirror and run.facts()["status"] != "RUNNING":
                mirror.try_sync()
