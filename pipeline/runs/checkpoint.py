"""A checkpoint: named tensors in safetensors files, and a JSON marker that is written last."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from .. import storage
from ..config.schema import Config
from ..errors import Damaged, TigerError

if TYPE_CHECKING:  # the command line reads markers before it has loaded torch
    from ..distributed.backends.learner import Tensors

FORMAT = 2
MARKER = "checkpoint.json"
EXPORT_MARKER = "config.json"
OWN_FILE = re.compile(
    r"(((generator|heads)(_adam)?|ema|text)\.safetensors|metrics\.jsonl|checkpoint\.json(\.damaged)?)(\.\w+\.partial)?"
)


def save_checkpoint(path: str, state: "dict[str, Tensors]", record: dict[str, Any]) -> None:
    from safetensors.torch import save

    remove_checkpoint(path)  # what a killed job left of it
    save_parts(path, ((part, save(tensors)) for part, tensors in state.items()), record, MARKER)


def remove_checkpoint(path: str) -> None:
    """Removes the files that a checkpoint consists of, and no other. Of a link, it removes only the link."""
    if storage.is_link(path):
        storage.remove(path)
        return
    for name in filter(OWN_FILE.fullmatch, storage.names(path, unfinished=True)):
        storage.remove(f"{path}/{name}")
    storage.remove_if_empty(path)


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
        if missing := {"step", "config", "sha256"} - self.record.keys():
            raise TigerError(f"{path}/{marker} lacks `{min(missing)}`. Restore it, or use another checkpoint.")
        if not all(part.isidentifier() for part in self.record["sha256"]):  # they become file names
            raise Damaged(f"{path}/{marker}")
        self.step: int = self.record["step"]
        try:
            config = Config.model_validate(self.record["config"])
        except ValidationError as error:
            fault = error.errors()[0]
            raise TigerError(
                f"This release cannot use the setting {'.'.join(map(str, fault['loc']))} in {path}/{marker}: "
                f"{fault['msg']}. Upgrade tiger-gan if a later release wrote it, or else restore the file."
            ) from None
        # An export may be a stranger's, who must not choose a TorchScript file to run or a folder to write in.
        self.config = config.public() if marker == EXPORT_MARKER else config

    def tensors(self, part: str) -> "Tensors":
        from safetensors.torch import load

        return load(self.part(part))

    def log(self) -> bytes:
        """The run's `metrics.jsonl` up to this step, of which a checkpoint of format 1 has a copy."""
        return self._read("metrics.jsonl", self.record["metrics_sha256"])

    def verify(self) -> None:
        if "metrics_sha256" in self.record:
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
