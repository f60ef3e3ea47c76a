"""The `tiger` command line."""

import logging
import os
import sys
from collections.abc import Sequence

from ..errors import Stopped, TigerError
from . import commands
from .arguments import make_parser


def main(argv: Sequence[str] | None = None) -> None:
    logger = logging.getLogger("tiger_gan")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # OpenMP reads it when torch is imported
    # `deepspeed` adds this flag, and also sets LOCAL_RANK.
    words = [word for word in (sys.argv[1:] if argv is None else argv) if not word.startswith("--local_rank=")]
    try:
        args, settings = make_parser().parse_known_args(words)
        if args.work is commands.generate:  # argparse takes no more of a list after a flag
            args.prompts += [word for word in settings if not word.startswith("--")]
            settings = [word for word in settings if word.startswith("--")]
        if settings and not args.parser.epilog:  # only the commands that take settings say so in their help
            hint = "" if settings[0].startswith("-") else " (put a pattern of files in quotes)"
            args.parser.error(f"unknown arguments: {' '.join(settings)}{hint}")
        args.settings = settings
        args.work(args)
    except (TigerError, OSError) as error:
        sys.exit(f"tiger: {error}")
    except Stopped as stop:
        print(f"tiger: {stop}", file=sys.stderr)
        sys.exit(Stopped.STATUS)
    except KeyboardInterrupt:
        print("\ntiger: Interrupted. The same command again goes on from what was saved.", file=sys.stderr)
        sys.exit(130)
