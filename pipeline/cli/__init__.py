"""The `tiger` command line."""

import os
import re
import sys
import traceback
from collections.abc import Sequence

from ..errors import Stopped, TigerError
from ..jobs.api import set_environment_defaults
from ..runs.logs import log_to_stderr
from ..storage.secrets import redacted
from . import commands
from .arguments import make_parser


def main(argv: Sequence[str] | None = None) -> None:
    log_to_stderr()
    set_environment_defaults()
    # `deepspeed` and `torch.distributed.launch` add this flag, and also set LOCAL_RANK.
    words = [word for word in (sys.argv[1:] if argv is None else argv) if not re.match("--local[_-]rank=", word)]
    try:
        words, dotted = _without_settings(words)
        args, settings = make_parser().parse_known_args(words)
        if args.work is commands.finetune and not args.source and settings and not settings[0].startswith("-"):
            args.source = settings.pop(0)  # argparse takes no optional argument after a flag
        if args.work is commands.generate:  # argparse takes no more of a list after a flag
            args.prompts += [word for word in settings if not word.startswith("--")]
            settings = [word for word in settings if word.startswith("--")]
        if (
            settings := settings + dotted
        ) and not args.parser.epilog:  # only the commands that take settings say so in their help
            hint = "" if settings[0].startswith("-") else " (put a pattern of files in quotes)"
            args.parser.error(f"unknown arguments: {' '.join(settings)}{hint}")
        args.settings = settings
        args.work(args)
    except (TigerError, OSError) as error:
        _show_traceback(error)
        sys.exit(redacted(f"tiger: {error}"))
    except Stopped as stop:
        print(f"tiger: {stop}", file=sys.stderr)
        sys.exit(Stopped.STATUS)
    except KeyboardInterrupt as interrupt:
        _show_traceback(interrupt)
        print("\ntiger: Interrupted. The same command again goes on from what was saved.", file=sys.stderr)
        sys.exit(130)


def _without_settings(words: list[str]) -> tuple[list[str], list[str]]:
    """Takes out each `--section.key VALUE`, whose value argparse would take for an optional argument of the command."""
    rest, settings, pending = list[str](), list[str](), False
    for word in words:
        flag = re.match(r"--\w+\.[\w.]+(=|$)", word)
        (settings if flag or (pending and not word.startswith("--")) else rest).append(word)
        pending = bool(flag) and "=" not in word
    return rest, settings


def _show_traceback(error: BaseException) -> None:
    """With `TIGER_DEBUG=1`, shows where an expected error came from, and the library's error behind it."""
    if os.environ.get("TIGER_DEBUG", "0") not in ("", "0"):
        error.__suppress_context__ = False
        print(redacted("".join(traceback.format_exception(error))), end="", file=sys.stderr)
