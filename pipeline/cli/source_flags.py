"""The flags that say what data a command takes and how it is read, and their conversion to `Options`."""

import argparse
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..data.options import Fetching, Options
from ..errors import TigerError

if TYPE_CHECKING:
    from ..data.mixture import Mix

Add = Callable[..., object]


class Once(argparse.Action):
    """Refuses a second value, where argparse would silently keep the last."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if getattr(args, self.dest) not in (None, value):
            mix = " To mix sources, shard each and give `tiger train` several --data." if flag == "--source" else ""
            raise TigerError(f"{flag} is given twice, and takes one value.{mix}")
        setattr(args, self.dest, value)


def number_within(kind: type, least: float, most: float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} should be from {least:g} to {most:g}")
        return kind(text)

    return number


def add_source_flags(add: Add) -> None:
    for name, metavar, meaning in (
        ("split", "NAME", "where the source has several: one of them, or `all` (default: the training one)"),
        ("captions", "TABLE", "a side table whose captions replace the source's, by URL or key"),
        ("caption_column", "NAME", "the column or JSON field with the captions: the side table's, if there is one"),
        ("url_column", "NAME", "the column with the images' URLs"),
        ("file_column", "NAME", "the column with the images' paths"),
        ("caption_template", "TEXT", "for images without a caption, such as 'a photo of {folder}'"),
        ("where", "CONDITION", "keep the rows that meet it, in SQL, such as 'score > 5 AND width >= 512'"),
    ):
        add(f"--{name}", metavar=metavar, action=Once, help=meaning)
    add("--whole_captions", action="store_true", help="a caption file is one caption, not one for each line")
    add(
        "--min_size",
        type=number_within(int, 1, 100_000),
        help="reject an image whose shorter side is below this (default: half the stored size, and at least 64)",
    )
    add("--allow_private", action="store_true", help="also fetch URLs whose addresses are not public")
    for name, kind, meaning in (
        ("per_host", number_within(int, 1, 100_000), "connections to one host"),
        ("deadline", number_within(float, 0.1, 3600), "seconds for one URL"),
        ("min_yield", number_within(float, 0, 1), "stop if a smaller share of the rows gives a sample"),
    ):
        add(f"--{name}", type=kind, default=getattr(Fetching, name), help=f"{meaning} (default: %(default)s)")


def add_hold_out(add: Add) -> None:
    meaning = "in place of --eval_source: score on this share of the source, such as 0.05, and train on the rest"
    add("--hold_out", metavar="SHARE", type=number_within(float, 0.0001, 0.9), help=meaning)


def add_data_flags(add: Add, meaning: str, required: bool = False) -> None:
    add("--data", action="append", required=required, help=f"{meaning}; give it again to mix several")
    add("--data_weights", metavar="3,1", help="each --data's share of the batches (default: by their sizes)")


def source_options(args: argparse.Namespace) -> Options:
    hold_out = getattr(args, "hold_out", None)
    if hold_out and args.eval_source:
        raise TigerError("Give --hold_out or --eval_source, and not both.")
    if args.url_column and args.file_column:
        raise TigerError("Give --url_column or --file_column, and not both.")
    names = "split min_size captions caption_column url_column file_column whole_captions caption_template where"
    return Options(
        size=getattr(args, "size", Options.size),
        hold_out=hold_out,
        fetching=Fetching(args.allow_private, args.per_host, args.deadline, args.min_yield),
        **{name: getattr(args, name) for name in names.split()},
    )


def training_data(args: argparse.Namespace) -> "str | Mix | None":
    """The one folder of shards, or a mix of several."""
    from ..data.mixture import Mix

    paths, weights = args.data or [], None
    if args.data_weights:
        try:
            weights = tuple(map(float, args.data_weights.split(",")))
        except ValueError:
            weights = ()
        if not paths or len(weights) != len(paths) or not all(0 < weight < math.inf for weight in weights):
            raise TigerError(
                f"--data_weights should be {len(paths)} positive numbers with commas: one for each --data."
            )
    return Mix(tuple(paths), weights) if len(paths) > 1 else next(iter(paths), None)
