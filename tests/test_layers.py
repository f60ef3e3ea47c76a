"""Imports run one way, down the list in docs/architecture.md."""

import ast
from importlib.util import resolve_name

from tests.making import ROOT

LAYERS = ["cli", "bench", "jobs", "tracking", "registry", "evaluate", "train", "inference", "networks", "runs", "data"]
LAYERS += ["distributed", "config", "storage", "plugins", "progress", "rng", "errors", "models"]


def imported(file):
    package = ".".join(("tiger_gan", *file.relative_to(ROOT).parts[:-1]))
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def layer(name):
    return name.removeprefix("tiger_gan.").removeprefix("pipeline.").partition(".")[0]


def test_no_package_imports_one_above_it_and_only_the_command_line_sees_arguments():
    upwards, files = [], [file for folder in ("pipeline", "models") for file in (ROOT / folder).rglob("*.py")]
    for file in files:
        own = layer(".".join(file.relative_to(ROOT).parts))
        for name in imported(file):
            target = "cli" if name.startswith("argparse") else layer(name) if name.startswith("tiger_gan") else own
            if LAYERS.index(target) < LAYERS.index(own):
                upwards.append(f"{file.relative_to(ROOT)} imports {name}")
    assert len(files) > 50
    assert upwards == []
