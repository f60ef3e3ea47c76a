"""Refuses to build from a checkout without symlinks, which would give a package with no code. See pyproject.toml."""

from pathlib import Path

from setuptools import setup

for name in ("configs", "launch", "models", "pipeline"):
    if not Path("tiger_gan", name).is_dir():
        raise SystemExit(
            f"tiger_gan/{name} should be a symlink to ../{name}. Clone again with `git clone -c core.symlinks=true`."
        )
setup()
