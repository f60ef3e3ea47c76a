"""Works out the config and the data of a job. One that resumes has the run's own, but for what its command names."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from .. import storage
from ..config import recipes
from ..config.changes import steered
from ..config.recipes import Layer, Source, load_config, stored_config
from ..config.schema import MAY_CHANGE, Config, flatten
from ..config.secrets import HIDDEN, redacted
from ..data.mixture import Mix
from ..data.options import Options
from ..errors import TigerError
from .run import Run

Given = dict[str, dict[str, Any]]  # by the name of a recipe or a file, the settings that it had when it was last given


def resolve(run: Run, source: Source | None, flags: Sequence[str] = ()) -> tuple[Config, Given]:
    """The job's config, and what `remember` should keep of `source`. Only what the user has passed may import code."""
    name, own = recipes.split_source(source)
    layers = recipes.trusted(recipes.read_layers(name)) if name else []
    named = recipes.trusted([*own, *recipes.parse_flags(flags)])
    if not (latest := run.latest()):
        if source is not None:
            return load_config(source, flags), _given(layers)
        if not storage.is_file(run.marker):
            raise TigerError(f"{run.root} is not a run, so there is nothing to resume. Start one with --config.")
        return recipes.build(stored_config(run.config_path), named), {}
    earlier = storage.read_json(path) if storage.is_file(path := f"{run.root}/given.json") else {}
    stored = stored_config(run.config_path) if storage.is_file(run.config_path) else latest.config
    # A run that began before `demo` and `small` had token heads goes on under its own command, as it was.
    if name and not stored.heads.per_token and "heads.per_token" not in flatten(earlier.get(layers[-1][0], {})):
        layers = recipes.read_layers(name, former=True)
    given = _given(layers)
    if not layers or (origin := layers[-1][0]) == run.config_path:
        config = recipes.build(stored, named)
    elif origin in earlier:  # so only what has been edited in it since counts
        defaults = ("the defaults", Config().model_dump(mode="json"))
        before, now = (recipes.merged([defaults, (origin, tree[origin])]) for tree in (earlier, given))
        config = recipes.build(stored, [(origin, _edits(before, now)), *named])
    else:
        config = _with_new_source(run, stored, layers, named)
    uri = flatten(recipes.merged([*layers, *named])).get("tracking.uri")
    if uri and redacted(str(uri)) == config.tracking.uri:  # whose password is not stored
        config = recipes.with_values(config, {"tracking.uri": uri})
    return steered(config, latest.config, latest.step), given


def _given(layers: list[Layer]) -> Given:
    return {layers[-1][0]: _redacted(recipes.merged(layers))} if layers else {}


def _with_new_source(run: Run, stored: Config, layers: list[Layer], named: list[Layer]) -> Config:
    """A recipe or file that the run has not seen must describe this run. A file may set what is free to change."""
    whole = recipes.build(Config(), [*layers, *named])
    files = recipes.merged([layer for layer in layers if layer[0] not in recipes.RECIPES.values()])
    free = {key: value for key, value in flatten(files).items() if key.startswith(MAY_CHANGE)}
    config = recipes.build(recipes.with_values(stored, free), named)
    run.check_same(config, whole, ignored=("changes", "train.reseed"))
    return config


def _edits(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    edits: dict[str, Any] = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if value != old.get(key):
            edits[key] = (
                _edits(old[key], value) if isinstance(value, dict) and isinstance(old.get(key), dict) else value
            )
    return edits


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(inner) for key, inner in value.items()}
    return redacted(value) if isinstance(value, str) else value


def remember(run: Run, given: Given, fresh: bool) -> None:
    if given:
        known = storage.is_file(path := f"{run.root}/given.json") and not fresh
        storage.write_json(path, (storage.read_json(path) if known else {}) | given)


def portable(run: Run, path: str) -> str:
    """A path as `run.json` stores it: without credentials, and relative if it is inside the run, which may move."""
    return redacted(path if "://" in path else storage.resolve(path)).removeprefix(f"{run.root}/")


def stored_input(run: Run, key: str, flag: str) -> str | None:
    """The path of an input that an earlier job of the run was given as `flag`."""
    if not (path := run.inputs().get(key)):
        return None
    if HIDDEN in path:
        raise TigerError(f"The address {path} has credentials, which are not stored. Give it again as {flag}.")
    return path if "://" in path or path.startswith("/") else f"{run.root}/{path}"


def portable_shards(run: Run, data: str | Mix) -> dict[str, Any]:
    """The entries of `run.json`'s inputs from which `stored_shards` finds the data again."""
    if isinstance(data, str):
        return {"shards": portable(run, data), "mix": None}
    return {"mix": {"paths": list(map(storage.resolve, data.paths)), "weights": data.weights}}


def portable_share(run: Run, source: str, options: Options) -> dict[str, Any]:
    """The entries from which `stored_share` holds the same images out again."""
    captions = options.captions and portable(run, options.captions)
    chosen = {key: value for key, value in asdict(replace(options, captions=captions)).items() if key != "fetching"}
    return {"split_source": portable(run, source), "split_options": chosen}


def stored_share(run: Run) -> tuple[str, Options] | None:
    source = stored_input(run, "split_source", "the source")
    return (source, Options(**run.inputs()["split_options"])) if source else None


def stored_shards(run: Run, flag: str) -> str | Mix:
    if mix := run.inputs().get("mix"):
        return Mix(tuple(mix["paths"]), mix["weights"] and tuple(mix["weights"]))
    path = stored_input(run, "shards", flag) or f"{run.root}/shards"
    if not storage.is_file(f"{path}/manifest.json"):
        raise TigerError(f"{run.root} has no data to go on with: there are no finished shards in {path}. Give {flag}.")
    return path
