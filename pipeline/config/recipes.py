"""Reads a config from a recipe or a YAML file, with `--section.key VALUE` flags on top."""

import io
import json
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML

from .. import plugins, storage
from ..errors import TigerError
from ..storage.secrets import redacted
from .documents import parse_yaml
from .schema import Config, flatten
from .sections import Loss, Pixels, Text
from .vq import Vq, Vqvae

RECIPES, TABLES = (
    {path.stem: str(path) for path in sorted(Path(__file__).parents[2].glob(f"{folder}/*.yaml"))}
    for folder in ("configs", "configs/tables")
)
FORMER = {"demo": "paper_demo", "small": "paper_small"}  # what these names meant in release 0.1.0
ROW_NAME = r"(?!shards$|cache$|mlflow$)\w[\w-]*"  # it names a folder beside those three
NAMES_CODE = r"\.(generator|function|name|metrics)$"  # in any other setting, `a:b` may be a stranger's file name

Source = str | os.PathLike[str] | Mapping[str, Any]  # a recipe's name, a YAML file, or what such a file holds
Layer = tuple[str, dict[str, Any]]  # where some settings came from, and the settings


@dataclass(frozen=True)
class Table:
    """What `tiger sweep` runs: rows of changes to a base, or towers to search among."""

    path: str
    base: str
    rows: dict[str, dict[str, Any]]
    paper: dict[str, dict[str, float]]
    towers: dict[str, dict[str, Any]]
    weights: list[float]


def load_config(source: Source, flags: Sequence[str] = (), *changes: Layer) -> Config:
    """A config that the user has passed, so the modules that it names may be imported."""
    name, own = split_source(source)
    return build(
        Config(), trusted([*(read_layers(name) if name is not None else ()), *own, *changes, *parse_flags(flags)])
    )


def split_source(source: Source | None) -> tuple[str | None, list[Layer]]:
    """The name of a recipe or file, and for a dict, whose `base` that is, its own settings."""
    if not isinstance(source, Mapping):
        return None if source is None else os.fspath(source), []
    try:  # a copy, in the types that a file would give
        settings = json.loads(json.dumps(dict(source), default=os.fspath))
    except (TypeError, ValueError) as error:
        raise TigerError(f"A config holds only plain values, and names code as `module:name`: {error}.") from None
    if not isinstance(base := settings.pop("base", None), str | None):
        raise TigerError("`base` in the config should name a recipe or a file.")
    return base, [("the config", settings)]


def stored_config(path: str) -> Config:
    """A run's own config, which may be someone else's. So it cannot lead to another file by a `base`."""
    return build(Config(), [(path, _read_settings(path, path))])


def trusted(layers: list[Layer]) -> list[Layer]:
    """Allows the modules that the layers name to be imported."""
    values = (v for _, settings in layers for key, v in flatten(settings).items() if re.search(NAMES_CODE, key))
    words = (word for value in values for word in re.findall(r"[\w.:]+", str(value)))
    plugins.allow(word.partition(":")[0] for word in words if plugins.is_plugin(word))
    return layers


def read_table(name: str) -> Table:
    if not storage.is_file(path := TABLES.get(name) or storage.resolve(name)):
        raise TigerError(f"There is no table {name}. Name a YAML file, or one of: {', '.join(TABLES)}.")
    tree = parse_yaml(storage.read_text(path), path)
    try:
        rows, towers = (
            {str(key): {**(row or {})} for key, row in tree.get(part, {}).items()} for part in ("rows", "towers")
        )
        paper = {key: {m: float(score) for m, score in row.pop("paper", {}).items()} for key, row in rows.items()}
        weights = [float(weight) for weight in tree.get("weights", ())]
        if tree.keys() not in ({"base", "rows"}, {"base", "towers", "weights"}) or not (rows or (towers and weights)):
            raise ValueError
        if odd := [key for key in rows | towers if not re.fullmatch(ROW_NAME, key)]:
            raise TigerError(f"{odd[0]!r} in {path} cannot name a row's folder. Use letters, digits, _ and -.")
        return Table(path, _beside(path, tree["base"]), rows, paper, towers, weights)
    except (AttributeError, TypeError, ValueError):
        raise TigerError(f"{path} should have `base` and `rows`, or `base`, `weights` and `towers`.") from None


def _beside(path: str, base: str) -> str:
    shipped = base in RECIPES or (base.partition("/")[0] in TABLES and "." not in base)
    return base if shipped or "://" in base else posixpath.join(posixpath.dirname(path), base)


def with_flags(config: Config, flags: Sequence[str]) -> Config:
    return build(config, trusted(parse_flags(flags)))


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """The config with other values for some dotted keys."""
    return build(config, [("the run's record", _nested(key, value)) for key, value in values.items()])


def build(base: Config, changes: list[Layer]) -> Config:
    """The `base` with the layers on top, or an error that names the setting and where it came from."""
    if flatten(merged(changes)).get("parallel.backend", "deepspeed") != "deepspeed":  # its settings go with it
        unset = base.parallel.model_copy(update={"zero_stage": None, "deepspeed_config": None})
        base = base.model_copy(update={"parallel": unset})
    layers = [("the defaults", base.model_dump()), *changes]
    for key in ("vq", "vqvae"):  # a section whose lines are all commented out is null
        if merged(layers)[key] is None and any(settings.get(key) is not None for _, settings in layers):
            raise TigerError(f"`{key}` is empty, which would make its base a GAN. Remove that line, or fill it.")
    try:
        return Config.model_validate(merged(layers))
    except ValidationError as error:
        # A misspelt key also leaves others missing; the spelling is the cause.
        fault = min(error.errors(), key=lambda f: (f["type"] != "extra_forbidden", "not_called" in f["type"]))
        raise TigerError(redacted(_explain(dict(fault), layers))) from None


def dump_config(config: Config) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.dump(config.model_dump(mode="json"), text)
    return text.getvalue()


def read_layers(name: str, seen: tuple[str, ...] = (), former: bool = False) -> list[Layer]:
    """A file's settings, after those of the files that its `base` leads to. With `former`, as `FORMER` has them."""
    name = FORMER.get(name, name) if former else name
    if (shipped := name.partition("/"))[0] in TABLES and not storage.is_file(storage.resolve(name)):
        table = read_table(shipped[0])
        if shipped[2] not in table.rows:
            raise TigerError(f"There is no config {name}. The rows of {shipped[0]} are: {', '.join(table.rows)}.")
        return [*read_layers(table.base, seen, former), (name, table.rows[shipped[2]])]
    path = RECIPES.get(name) or storage.resolve(name)
    if path in seen:
        raise TigerError(f"{path} is its own base. Remove one `base` line.")
    if "base" not in (settings := _read_settings(path, name)):
        return [(path, settings)]
    if not isinstance(base := settings.pop("base"), str):
        raise TigerError(f"`base` in {path} should name a recipe or a file.")
    return [*read_layers(_beside(path, base), (*seen, path), former), (path, settings)]


def _read_settings(path: str, name: str) -> dict[str, Any]:
    if not storage.is_file(path):
        raise TigerError(f"There is no config {name}. Name a YAML file, or one of the recipes: {', '.join(RECIPES)}.")
    if not isinstance(settings := parse_yaml(storage.read_text(path), path), dict):
        raise TigerError(f"{path} should hold `key: value` lines, such as `base: small`.")
    return settings


def parse_flags(flags: Sequence[str]) -> list[Layer]:
    layers, words = [], list(flags)
    while words:
        flag, joined, text = words.pop(0).partition("=")
        if not flag.startswith("--"):
            raise TigerError(f"Unexpected argument {flag + joined + text!r}. Settings look like `--train.steps 100`.")
        if not joined:
            if not words or words[0].startswith("--"):
                raise TigerError(f"{flag} is not a flag of this command, or is a setting that lacks its value.")
            text = words.pop(0)
        # Anything else stays text until the key's own type reads it.
        value: Any = parse_yaml(text, flag) if text == "null" or text.startswith("[") else text
        layers.append(("the command line", _nested(flag[2:], value)))
    return layers


def _nested(key: str, value: Any) -> dict[str, Any]:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def merged(layers: list[Layer]) -> dict[str, Any]:
    return reduce(_merge, (settings for _, settings in layers), {})


def _merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    tree = dict(old)
    for key, value in new.items():
        both = isinstance(value, dict) and isinstance(old.get(key), dict)
        tree[key] = _merge(old[key], value) if both else value
    return tree


def all_keys() -> list[str]:
    """With those of the sections that are off by default."""
    sections: dict[str, Any] = {"text": Text, "pixels": Pixels, "losses.NAME": Loss, "vq": Vq, "vqvae": Vqvae}
    optional = [f"{name}.{key}" for name, section in sections.items() for key in section.model_fields]
    return [key for key in Config().flat() if key not in sections] + optional


def _explain(fault: dict[str, Any], layers: list[Layer]) -> str:
    key = ".".join(part for part in fault["loc"] if isinstance(part, str) and part != "[key]")
    if fault["type"] == "missing":
        hint = (
            "A new tower needs a `name`; otherwise, check the tower's spelling."
            if key.startswith("towers")
            else "Set it."
        )
        return f"{key} is missing. {hint}"
    if not key:
        return f"The settings do not fit together: {fault['msg'].removeprefix('Value error, ')}."
    typed = [(origin, k) for origin, settings in layers for k in flatten(settings) if f"{k}.".startswith(f"{key}.")]
    origin, spelt = typed[-1] if typed else (layers[-1][0], key)
    if fault["type"] == "extra_forbidden":
        known = all_keys()
        if spelt in known:
            return f"In {origin}, write {spelt} as a key indented under its section, not with dots."
        close = [k for k in known if k.endswith(f".{spelt}")] or get_close_matches(spelt.lower(), known, n=1)
        remedy = f"Did you mean {' or '.join(close)}?" if close else "docs/configuration.md lists the settings."
        return f"Unknown setting {spelt} in {origin}. {remedy}"
    if fault["type"] in ("model_type", "dict_type"):
        return f"{key} in {origin} is a section, so it should hold keys, not {fault['input']!r}."
    got = "" if isinstance(fault["input"], dict) else f" (got {fault['input']!r})"
    return f"{key} in {origin}: {fault['msg'].removeprefix('Value error, ')}{got}."
