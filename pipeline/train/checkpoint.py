"""A checkpoint: named tensors in safetensors files, and a JSON marker that is written last."""

import hashlib
import json
from typing import TYPE_CHECKING, Any

from .. import storage
from ..config import Config
from ..errors import Damaged

if TYPE_CHECKING:  # the command line reads markers before it has loaded torch
    from .backends.learner import Tensors

FORMAT = 1
MARKER = "checkpoint.json"


def save_checkpoint(path: str, state: "dict[str, Tensors]", log: bytes, record: dict[str, Any]) -> None:
    from safetensors.torch import save

    storage.remove(path)  # what a killed job left of it
    checksums = {}
    for part, tensors in state.items():
        data = save(tensors)
        checksums[part] = hashlib.sha256(data).hexdigest()
        storage.write(f"{path}/{part}.safetensors", data)
    storage.write(f"{path}/metrics.jsonl", log)
    digests = {"sha256": checksums, "metrics_sha256": hashlib.sha256(log).hexdigest()}
    storage.write_json(f"{path}/{MARKER}", {"format": FORMAT, **record, **digests})


class Checkpoint:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            json.loads(storage.read(f"{path}/{MARKER}"))
        except ValueError:
            raise Damaged(f"{path}/{MARKER}") from None
        self.record = storage.read_versioned(f"{path}/{MARKER}", FORMAT)
        self.step: int = self.record["step"]
        self.config = Config.model_validate(self.record["config"])

    def tensors(self, part: str) -> "Tensors":
        from safetensors.torch import load

        return load(self._part(part))

    def log(self) -> bytes:
        """The run's `metrics.jsonl` up to this step."""
        return self._read("metrics.jsonl", self.record["metrics_sha256"])

    def verify(self) -> None:
        self.log()
        for part in self.record["sha256"]:
            self._part(part)

    def _part(self, part: str) -> bytes:
        return self._read(f"{part}.safetensors", self.record["sha256"][part])

    def _read(self, name: str, sha256: str) -> bytes:
        path = f"{self.path}/{name}"
        data = storage.read(path) if storage.is_file(path) else b""
        if hashlib.sha256(data).hexdigest() != sha256:
            raise Damaged(path)
        return data

    def state(self) -> "dict[str, Tensors]":
        return {part: self.tensors(part) for part in self.record["sha256"]}
