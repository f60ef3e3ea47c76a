"""The whole pipeline on one machine, on emoji."""

import logging
import os
import shlex
import shutil
import sys
from collections.abc import Sequence

from .. import storage
from ..data import twemoji
from ..data.options import Options
from ..data.sources import open_source
from ..distributed import cluster
from ..errors import TigerError
from ..runs.resuming import resolve
from ..runs.run import Run
from . import training

log = logging.getLogger(__name__)


def demo(out: str, flags: Sequence[str]) -> None:
    out = storage.resolve(out)
    images, run = f"{out}/twemoji", Run(f"{out}/run")
    cluster.check_lasting(out)
    if storage.is_file(out) or set(storage.names(out)) - {"twemoji", "run"} or not twemoji.is_ours(images):
        raise TigerError(f"{out} already holds something else. Name a new folder with --out.")
    config, given = resolve(run, "demo", flags)
    run.check(config)
    log.info("%s", twemoji.CREDIT)
    twemoji.write_folder(images)
    # The grids show one held-out caption for each colour.
    captions = sorted((row.captions[0] for row in open_source(images, "test").rows()), key=len, reverse=True)
    prompts = config.tracking.prompts or sorted({caption.split()[0]: caption for caption in captions}.values())
    config = config.model_copy(update={"tracking": config.tracking.model_copy(update={"prompts": tuple(prompts)})})
    os.environ.pop("RAY_ADDRESS", None)
    training.pretrain(config, images, images, run.root, Options(min_size=64), None, given)
    tiger = "tiger" if shutil.which("tiger") == sys.argv[0] else shlex.quote(sys.argv[0])
    print(f"Images:     {run.grid_path(config.train.steps)}")
    print(f"Generate:   {tiger} generate {shlex.quote(run.root)} 'green heart' --out pictures")
    print(f"Dashboard:  {tiger} dashboard {shlex.quote(run.root)}")
