"""Reads a config from a recipe or a YAML file, with `--section.key VALUE` flags on top."""

import io
import posixpath
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from . import storage
from .config import Config, flatten
from .errors import TigerError

RECIPES = {path.stem: str(path) for path in sorted((Path(__file__).parents[1] / "configs").glob("*.yaml"))}

Layer = tuple[str, dict[str, Any]]  # where some settings came from, and the settings


def load_config(name: str, flags: Sequence[str] = ()) -> Config:
    return _build(Config(), [*_read(name, seen=()), *_parse_flags(flags)])


def with_flags(config: Config, flags: Sequence[str]) -> Config:
    return _build(config, _parse_flags(flags))


def _build(base: Config, changes: list[Layer]) -> Config:
    layers = [("the defaults", base.model_dump(mode="json")), *changes]
    tree: dict[str, Any] = {}
    for _, settings in layers:
        tree = _merge(tree, settings)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        # A misspelt key also leaves others missing; the spelling is the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise TigerError(_explain(dict(fault), layers)) from None


def dump_config(config: Config) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.dump(config.model_dump(mode="json"), text)
    return text.getvalue()


def _read(name: str, seen: tuple[str, ...]) -> list[Layer]:
    """A file's settings, after those of the files that its `base` leads to."""
    path = RECIPES.get(name) or storage.resolve(name)
    if path in seen:
        raise TigerError(f"{path} is its own base. Remove one `base` line.")
    if not storage.is_file(path):
        raise TigerError(f"There is no config {name}. Name a YAML file, or one of the recipes: {', '.join(RECIPES)}.")
    settings = _yaml(storage.read_text(path), path)
    if not isinstance(settings, dict):
        raise TigerError(f"{path} should hold `key: value` lines, such as `base: small`.")
    if "base" not in settings:
        return [(path, settings)]
    if not isinstance(base := settings.pop("base"), str):
        raise TigerError(f"`base` in {path} should name a recipe or a file.")
    if base not in RECIPES and "://" not in base:
        base = posixpath.join(posixpath.dirname(path), base)
    return [*_read(base, (*seen, path)), (path, settings)]


def _yaml(text: str, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}," if mark else origin
        raise TigerError(f"{where} is not valid YAML: {getattr(error, 'problem', error)}.") from None


def _parse_flags(flags: Sequence[str]) -> list[Layer]:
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
        value: Any = _yaml(text, flag) if text == "null" or text.startswith("[") else text
        for key in reversed(flag[2:].split(".")):
            value = {key: value}
        layers.append(("the command line", value))
    return layers


def _merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    merged = dict(old)
    for key, value in new.items():
        both = isinstance(value, dict) and isinstance(old.get(key), dict)
        merged[key] = _merge(old[key], value) if both else value
    return merged


def _explain(fault: dict[str, Any], layers: list[Layer]) -> str:
    key = ".".join(part for part in fault["loc"] if isinstance(part, str) and part != "[key]")
    if fault["type"] == "missing":
        return f"{key} is missing. A new tower needs `name` and `layers`; otherwise, check the tower's spelling."
    typed = [(origin, k) for origin, settings in layers for k in flatten(settings) if f"{k}.".startswith(f"{key}.")]
    origin, spelt = typed[-1] if typed else (layers[-1][0], key)
    if fault["type"] == "extra_forbidden":
        known = list(Config().flat())
        if spelt in known:
            return f"In {origin}, write {spelt} as a key indented under its section, not with dots."
        close = [k for k in known if k.endswith(f".{spelt}")] or get_close_matches(spelt.lower(), known, n=1)
        remedy = f"Did you mean {' or '.join(close)}?" if close else "docs/configuration.md lists the settings."
        return f"Unknown setting {spelt} in {origin}. {remedy}"
    if fault["type"] in ("model_type", "dict_type"):
        return f"{key} in {origin} is a section, so it should hold keys, not {fault['input']!r}."
    got = "" if isinstance(fault["input"], dict) else f" (got {fault['input']!r})"
    return f"{key} in {origin}: {fault['msg'].removeprefix('Value error, ')}{got}."
