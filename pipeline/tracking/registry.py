"""A generator as a model in MLflow's registry, which `mlflow.pyfunc.load_model` opens."""

import re
import tempfile
import uuid
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from .. import registry as loader
from ..inference.export import export
from ..runs.checkpoint import Checkpoint
from ..runs.run import Run

# The package's own code goes with the model, since it is on no registry.
NEEDS = (
    "torch",
    "torchvision",
    "open_clip_torch",
    "timm",
    "diffusers",
    "pydantic",
    "ruamel.yaml",
    "fsspec",
    "psutil",
    "mlflow",
    "braceexpand",
)
warnings.filterwarnings("ignore", message=".*An input example was not provided")  # one would run the model, in the job


def model_name(run: Run, copy: bool = False) -> str:
    """A `copy` of a run's folder has the run's id, and must not move the aliases of its model."""
    id = uuid.uuid4().hex if copy else run.facts()["id"]
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '-', run.root.rpartition('/')[2])[:40]}-{id[:6]}"


def save_model(checkpoint: Checkpoint, out: str) -> None:
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec

    size, truncation = checkpoint.config.model.size, checkpoint.config.eval.truncation or 0.0
    params = [
        ParamSpec("seed", "long", 0),
        ParamSpec("count", "long", 1),
        ParamSpec("truncation", "double", truncation),
    ]
    images = TensorSpec(np.dtype(np.uint8), (-1, size, size, 3))
    with tempfile.TemporaryDirectory(prefix="tiger-") as folder:
        export(checkpoint, f"{folder}/export")
        mlflow.pyfunc.save_model(
            out,
            loader_module=loader.__name__,
            data_path=f"{folder}/export",
            code_paths=[str(Path(__file__).parents[2])],
            pip_requirements=[f"{package}=={version(package).partition('+')[0]}" for package in NEEDS],
            signature=ModelSignature(Schema([ColSpec("string")]), Schema([images]), ParamSchema(params)),
        )


def register(client: Any, info: Any, name: str, path: str, alias: str, description: str) -> None:
    """Makes `alias` name the version of the model `name` that holds the checkpoint at `path`."""
    step = (checkpoint := Checkpoint(path)).step
    place = f"models/{step:08d}"
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(
            name, description="Give `predict` prompts. It returns (n, height, width, 3) bytes, or served, PNGs."
        )
    versions = client.search_model_versions(f"name = '{name}'")
    found = [one for one in versions if (one.run_id, one.tags.get("step")) == (info.run_id, str(step))]
    if not found:
        with tempfile.TemporaryDirectory(prefix="tiger-") as folder:
            save_model(checkpoint, f"{folder}/model")
            client.log_artifacts(info.run_id, f"{folder}/model", place)
        source, tags = f"{info.artifact_uri}/{place}", {"step": str(step)}
        found = [client.create_model_version(name, source, info.run_id, tags, description=description)]
    client.set_registered_model_alias(name, alias, found[0].version)
