"""The commands' arguments and help."""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from typing import NoReturn

from ..config.metrics import METRICS
from ..config.recipes import RECIPES, TABLES
from ..data.options import Options
from ..errors import TigerError
from . import commands
from .source_flags import Once, add_data_flags, add_hold_out, add_source_flags, number_within

SETTINGS = "Any setting can follow as --section.key VALUE, such as --train.steps 100 or --seed 1."
SPLIT = "where the source has several: one of them, or `all`"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TigerError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} should be a whole number, {least} or more")
        return int(text)

    return number


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tiger", description="Train the TIGER text-to-image GAN. Any path may be local or s3://.")
    parser.add_argument("--version", action="version", version=f"tiger-gan {version('tiger-gan')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, work: Callable[..., None], summary: str, settings: str | None = None
    ) -> Callable[..., object]:
        sub = subparsers.add_parser(name, help=summary, description=summary, epilog=settings, allow_abbrev=False)
        sub.set_defaults(work=work, parser=sub)
        return sub.add_argument

    config = f"a YAML file, or a recipe: {', '.join(RECIPES)}"
    run = "the run's folder; this flag alone resumes it, as does the same command again"
    several = "a run, or a folder of runs such as a sweep"
    model = "a run, one of its checkpoints, or an export by its path or Hugging Face id"

    add = command("demo", commands.demo, "run the whole pipeline on emoji, in minutes on a CPU", SETTINGS)
    add("--out", default="runs/demo", help="the folder to fill (default: %(default)s)")

    add = command("shard", commands.shard, "turn captioned images into training shards, on Ray")
    add("source", help="webdataset tars (a quoted pattern or HTTP too), a list of URLs, Parquet, images, COCO or CUB")
    add("out", help="a new folder, or that of an earlier try")
    add(
        "--size",
        type=_at_least(64),
        default=Options.size,
        help="the stored images' shorter side (default: %(default)s)",
    )
    add("--dry_run", action="store_true", help="print the layout and the number of rows as JSON, and write nothing")
    add_source_flags(add)

    add = command("inspect", commands.inspect, "verify shards or a run, and show what is in them")
    add("path", help="a folder that `tiger shard` made, a run or a sweep")
    add("--sheet", help="a new PNG for the shards' contact sheet (default: contact-sheet.png, here)")

    add = command("train", commands.train, "train on shards", SETTINGS)
    add("--config", help=config)
    add_data_flags(add, "a folder that `tiger shard` made")
    add("--run", required=True, help=run)

    add = command("pretrain", commands.pretrain, "shard, train and score, on Ray", SETTINGS)
    add("--config", help=config)
    add("--source", action=Once, help="what `tiger shard` takes, or what it made")
    add("--eval_source", action=Once, help="held-out captioned images, such as COCO")
    add_hold_out(add)
    add("--run", required=True, help=run)
    add("--eval_split", help=f"of --eval_source, {SPLIT} (default: the validation or test one)")
    add_source_flags(add)

    add = command(
        "doctor", commands.doctor, "check that a job would start: alone, under a launcher or on Ray", SETTINGS
    )
    add("--config", help=f"{config} (default: the run's own, or else cc12m)")
    add("--download", action="store_true", help="fetch every weight that the config needs, scoring's too")
    add_data_flags(add, "the shards of a `tiger train` job")
    add_hold_out(add)
    add("--source", action=Once, help="the source of a `tiger pretrain` job")
    add("--eval_source", action=Once, help="the held-out images that it scores on")
    add("--run", help="the job's folder, which is left as it is")
    add("--eval_split", help=f"of --eval_source, {SPLIT} (default: the validation or test one)")
    add_source_flags(add)

    add = command("finetune", commands.finetune, "shard your own images, and train a model further on them", SETTINGS)
    add("model", nargs="?", help=model)
    add("source", nargs="?", help="what `tiger shard` takes, or what it made")
    add("--run", required=True, help=run)
    add("--eval_source", action=Once, help="held-out captioned images, to score each checkpoint on")
    add_hold_out(add)
    add("--eval_split", help=f"of --eval_source, {SPLIT} (default: the validation or test one)")
    add_source_flags(add)

    add = command("branch", commands.branch, "make a new run that goes on from a step of another", SETTINGS)
    add("run", help="the run to branch from, which is left as it is")
    add("new", help="a new folder")
    add("--step", type=_at_least(0), help="one of the run's checkpoints (default: the newest)")

    add = command("compare", commands.compare, "print the settings that differ between runs, and their scores")
    add("runs", nargs="+", metavar="run", help=several)

    add = command("sweep", commands.sweep, "train and score every row of a table, or search for towers", SETTINGS)
    add("table", help=f"a YAML file, or one of: {', '.join(TABLES)}")
    add("--config", help=f"{config}, to which each row's changes are applied (default: the table's base)")
    add("--source", action=Once, required=True, help="what `tiger shard` takes, or what it made")
    add("--eval_source", action=Once, required=True, help="held-out captioned images")
    add("--out", required=True, help="the sweep's folder; the same command again resumes it")
    add("--rows", help="only these, with commas between them")
    add("--eval_split", help=f"of --eval_source, {SPLIT} (default: the validation or test one)")
    add_source_flags(add)

    add = command("eval", commands.evaluate, "score a model, as JSON", "Settings can follow as --eval.key VALUE.")
    add("model", help=f"{model}; or a folder of another model's images")
    add("--data", required=True, action=Once, help="held-out captioned images, in any layout that `tiger shard` takes")
    add("--split", help=f"{SPLIT} (default: the validation or test one)")
    add("--samples", type=_at_least(2), help="images to generate (default: one a caption, 30,000 at most)")
    add("--metrics", help=f"any of {','.join(METRICS)} (default: the config's)")
    add("--protocol", help="clean, or galip to compare with the papers' tables (default: the config's)")
    add("--prompts", metavar="FILE", help="one a line, in place of the captions of --data")
    add("--config", help="for a folder of images: the recipe or file whose size and networks count (default: cc12m)")
    add("--watch", action="store_true", help="score every checkpoint of a run as it appears, into the run and MLflow")

    add = command("generate", commands.generate, "generate images")
    add("model", help=model)
    add("prompts", nargs="*", metavar="prompt")
    add("--prompts", dest="prompt_file", metavar="FILE", help="more of them, one a line")
    add("--out", required=True, help="the folder for the PNGs; nothing in it is overwritten")
    add("--seed", type=_at_least(0), default=0, help="the first seed (default: %(default)s)")
    add("--count", type=_at_least(1), default=1, help="images for each prompt (default: %(default)s)")

    add(
        "--truncation",
        type=number_within(float, 0.01, 2),
        help="lower gives less variety and more typical images (default: the model's)",
    )
    add("--steps", type=_at_least(1), help="for VQ-Diffusion: fewer are faster (default: the model's)")
    add("--image", metavar="FILE", help="for VQ-Diffusion: an image to inpaint, with or without a prompt")
    add("--mask", metavar="FILE", help="of that image: white where to generate, and black where to keep")
    add("--grid", action="store_true", help="one captioned sheet, in place of a file each")
    add("--interpolate", action="store_true", help="one animated PNG that passes through all the prompts and seeds")
    add("--frames", type=_at_least(1), default=24, help="of that, from one to the next (default: %(default)s)")

    add = command("serve", commands.serve, "open a page to try prompts on, and OpenAI's images API")
    add("model", help=f"{model}; a run's checkpoints can all be tried, as they appear")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=number_within(int, 0, 65535), default=8000, help="0 takes a free one (default: %(default)s)")

    add = command("geneval", commands.geneval, "generate the images that GenEval's scorer reads")
    add("model", help=model)
    add("prompts", help="GenEval's evaluation_metadata.jsonl")
    add("--out", required=True, help="a new folder")
    add("--seed", type=_at_least(0), default=0, help="the first seed of each prompt (default: %(default)s)")
    add("--count", type=_at_least(1), default=4, help="images for each prompt (default: %(default)s)")
    add("--truncation", type=number_within(float, 0.01, 2), help="as for `tiger generate` (default: the model's)")

    add = command("export", commands.export, "write a model as a folder to take away")
    add("model", help=model)
    add("out", help="a new folder")
    add("--best", action="store_true", help="take the run's best scored checkpoint, not its newest")
    add("--onnx", action="store_true", help="add model.onnx, its tokenizer and an example that needs no torch")

    add = command("import", commands.import_dfgan, "make an export of a generator that DF-GAN's own code saved")
    add("checkpoint", help="its state_epoch_*.pth")
    add("out", help="a new folder")
    add("--text_encoder", required=True, help="AttnGAN's text_encoder*.pth, which it was trained with")
    add("--vocabulary", required=True, help="that dataset's captions_DAMSM.pickle or captions.pickle")

    add = command("scripts", commands.scripts, "write the scripts for sbatch, deepspeed and `ray job submit`")
    add("out", nargs="?", default="launch", help="their folder (default: %(default)s)")

    add = command("dashboard", commands.dashboard, "open runs in MLflow")
    add("runs", nargs="+", metavar="run", help=several)
    add("--local", action="store_true", help="use a store on this machine, and not the tracking server")
    add("--port", type=_at_least(1), default=5000, help="on 127.0.0.1 (default: %(default)s)")

    add = command(
        "bench", commands.bench, "time each stage on this machine, and project a recipe's cost, as JSON", SETTINGS
    )
    add("--config", default="cc12m", help=f"{config} (default: %(default)s)")
    add("--steps", type=_at_least(1), help="training steps to time, after the warm-up (default: a few seconds' worth)")
    add("--only", help="any of training,drawing,scoring,sharding,loading (default: all)")
    add("--plain", action="store_true", help="also time the plain fp32 formula, for the step and for an image")
    add("--profile", action="store_true", help="also list the step's largest costs, by kernel")
    add("--compile", action="store_true", help="generate with the compiled generator")
    add("--table", action="store_true", help="on a GPU: time whole jobs at four batch sizes, in 9 minutes at most")
    return parser
