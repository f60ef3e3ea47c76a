"""Finds the MLflow run that mirrors a run's folder, or makes it."""

import os
from importlib.metadata import version
from typing import Any

from mlflow.entities import Param, RunTag
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from ..config.changes import at
from ..config.schema import Config
from ..errors import TigerError
from ..runs.run import Run
from .description import users_part
from .registry import model_name
from .store import Store

DESCRIPTION, OUR_PART = "mlflow.note.content", "mlflow.note.tiger"  # the overview lists no tag with that prefix


def attach(client: Any, store: Store, run: Run, config: Config, facts: dict[str, Any], began: float | None) -> Any:
    """A copy of a folder gets an MLflow run of its own, and so does each attempt: MLflow cannot take points back."""
    with store.locked():
        experiment = _experiment(client, store, config.tracking.experiment)
        tags, attempt = {}, str(facts.get("attempt", 0))
        if sweep := run.sweep():
            parent = _find(client, experiment, *sweep)[0] or _make(client, experiment, *sweep, {}, began)
            tags["mlflow.parentRunId"] = parent.info.run_id
            client.set_terminated(parent.info.run_id)  # it only groups the others
        tracked, is_copy = _find(client, experiment, run.root, facts["id"])
        tags["tiger.model"] = model_name(run, is_copy and not tracked)
        if tracked and tracked.data.tags.get("tiger.attempt", "0") != attempt:
            tags, tracked = tags | _retire(client, tracked), None
        tracked = tracked or _make(client, experiment, run.root, facts["id"], tags | {"tiger.attempt": attempt}, began)
    # MLflow remembers each run's artifact folder for the whole process, also once the run has been copied or moved.
    _artifact_repos_cache.pop(tracked.info.run_id, None)
    _send_settings(client, tracked, config)
    return tracked


def _experiment(client: Any, store: Store, name: str) -> str:
    if not (experiment := client.get_experiment_by_name(name)):
        return client.create_experiment(name, store.artifacts, {"mlflow.experimentKind": "custom_model_development"})
    if experiment.lifecycle_stage != "active":
        raise TigerError(
            f"The experiment {name} is deleted in MLflow. Restore it with `mlflow experiments restore -x "
            f"{experiment.experiment_id}`, or change tracking.experiment"
            + (f", or delete {store.folder} to have it built again." if store.folder else ".")
        )
    return experiment.experiment_id


def _find(client: Any, experiment: str, folder: str, id: str) -> tuple[Any, bool]:
    """The folder's MLflow run if it has one, and whether any folder with that id has."""
    found = client.search_runs([experiment], f"tags.`tiger.id` = '{id}'")
    return next((one for one in found if one.data.tags.get("tiger.folder") == folder), None), bool(found)


def _make(client: Any, experiment: str, folder: str, id: str, tags: dict[str, str], began: float | None) -> Any:
    tags = {**tags, "tiger.id": id, "tiger.folder": folder, "tiger.version": version("tiger-gan")}
    return client.create_run(experiment, int(began * 1000) if began else None, tags, os.path.basename(folder))


def _retire(client: Any, tracked: Any) -> dict[str, str]:
    """Labels an abandoned attempt as one, and returns the tags that the next attempt takes over."""
    old, info = tracked.data.tags, tracked.info
    kept = {
        key: value for key, value in old.items() if key == "tiger.model" or not key.startswith(("tiger.", "mlflow."))
    }
    text = f"**Abandoned.** The run went back to an earlier checkpoint, and goes on as `{info.run_name}`."
    client.set_terminated(info.run_id, "KILLED")
    client.update_run(info.run_id, name=f"{info.run_name} (abandoned)")
    client.log_batch(info.run_id, tags=[RunTag(DESCRIPTION, text), RunTag("tiger.id", f"{old['tiger.id']}-abandoned")])
    return kept | {DESCRIPTION: users_part(old.get(DESCRIPTION, ""), old.get(OUR_PART)), OUR_PART: ""}


def _send_settings(client: Any, tracked: Any, config: Config) -> None:
    """The parameters are the first values. They cannot be changed, so a newer value becomes a tag."""
    first, newest = (
        {key: str(value)[:6000] for key, value in one.flat().items() if key not in ("changes", "tracking.uri")}
        for one in (at(config, 0), config)
    )
    had, tags = first | tracked.data.params, tracked.data.tags
    client.log_batch(
        tracked.info.run_id,
        params=[Param(key, value) for key, value in first.items() if key not in tracked.data.params],
        tags=[
            RunTag(f"resumed.{k}", value) for k, value in newest.items() if tags.get(f"resumed.{k}", had[k]) != value
        ],
    )
