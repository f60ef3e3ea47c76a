"""The package as `pip install` leaves it, with no checkout behind it."""

import shutil
import sys

from tests.making import ROOT, run_process


def copy_source(source):
    for folder in ("tiger_gan", "models", "pipeline", "configs", "launch"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    return source


def install(folder):
    """Returns the folder for PYTHONPATH, whose `bin` has `tiger`."""
    source, site = copy_source(folder / "source"), folder / "site"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
    run_process(sys.executable, "-m", "pip", "install", *offline, "--target", site, source)
    shutil.rmtree(source)
    return site
