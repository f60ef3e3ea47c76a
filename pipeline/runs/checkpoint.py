"""A checkpoint: named tensors in safetensors files, and a JSON marker that is written last."""

import hashlib
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .. import storage
from ..config.schema import Config
from ..errors import Damaged, TigerError

if TYPE_CHECKING:  # the command line reads markers before it has loaded torch
    from ..distributed.backends.learner import Tensors

FORMAT = 1
MARKER = "checkpoint.json"
EXPORT_MARKER = "config.json"


def save_checkpoint(path: str, state: "dict[str, Tensors]", log: bytes, record: dict[str, Any]) -> None:
    from safetensors.torch import save

    storage.remove(path)  # what a killed job left of it
    storage.write(f"{path}/metrics.jsonl", log)
    parts = ((part, save(tensors)) for part, tensors in state.items())
    save_parts(path, parts, {**record, "metrics_sha256": hashlib.sha256(log).hexdigest()}, MARKER)


def save_parts(path: str, parts: Iterable[tuple[str, bytes]], record: dict[str, Any], marker: str) -> None:
    checksums = {}
    for part, data in parts:
        checksums[part] = hashlib.sha256(data).hexdigest()
        storage.write(f"{path}/{part}.safetensors", data)
    storage.write_json(f"{path}/{marker}", {"format": FORMAT, **record, "sha256": checksums})


class Checkpoint:
    """An export is one too, with another marker and fewer parts."""

    def __init__(self, path: str, marker: str = MARKER) -> None:
        self.path, data = path, storage.read(f"{path}/{marker}")
        try:
            record = json.loads(data)
        except ValueError:
            raise Damaged(f"{path}/{marker}") from None
        self.record = storage.versioned(record, f"{path}/{marker}", FORMAT)
        self.step: int = self.record["step"]
        self.config = Config.model_validate(self.record["config"])

    def tensors(self, part: str) -> "Tensors":
        from safetensors.torch import load

        return load(self.part(part))

    def log(self) -> bytes:
        """The run's `metrics.jsonl` up to this step."""
        return self._read("metrics.jsonl", self.record["metrics_sha256"])

    def verify(self) -> None:
        self.log()
        for part in self.record["sha256"]:
            self.part(part)

    def part(self, part: str) -> bytes:
        if part not in self.record["sha256"]:
            raise TigerError(f"{self.path} is an export, which has only the averaged weights. Name its run instead.")
        return self._read(f"{part}.safetensors", self.record["sha256"][part])

    def _read(self, name: str, sha256: str) -> bytes:
        path = f"{self.path}/{name}"
        data = storage.read(path) if storage.is_file(path) else b""
        if hashlib.sha256(data).hexdigest() != sha256:
            raise Damaged(path)
        return data

    def state(self) -> "dict[str, Tensors]":
        return {part: self.tensors(part) for part in self.record["sha256"] if part != "text"}
