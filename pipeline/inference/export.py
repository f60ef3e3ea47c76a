"""An export: a checkpoint's averaged generator, with what it takes to generate and a model card."""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .. import storage
from ..config.changes import images_seen
from ..config.schema import Config
from ..errors import TigerError
from ..runs.checkpoint import EXPORT_MARKER, Checkpoint, save_parts
from ..runs.run import Run
from ..runs.scores import all_series

CARD = """---
library_name: tiger-gan
pipeline_tag: text-to-image
---

# {kind}, at {size} px

{origin} It was exported by tiger-gan {version}. Captions are encoded by `{text}`.

```python
from tiger_gan import Tiger

Tiger.load("PATH or HUB/ID").generate(["a red bird"], seed=0)[0].save("bird.png")
```
{onnx}
## Scores

Compare a score only with others of the same protocol.

{scores}
"""
KINDS = {"gan": "A text-to-image GAN", "vq": "VQ-Diffusion", "vqvae": "A tokenizer for VQ-Diffusion"}
ONNX = """
Or without torch, in this folder:

```sh
pip install onnxruntime "tokenizers==1.*" ftfy pillow
python generate.py "a red bird" bird.png
```

`model.onnx` takes `tokens` and `noise`, and gives `pictures` as (batch, height, width, 3) bytes. `tokens` are int64,
(batch, {context}) and padded with zeros; `tokenizer.json` makes them. A seed's noise, as float32 and
before any truncation, is
`numpy.random.default_rng(numpy.random.SeedSequence(seed, spawn_key=[3])).standard_normal({noise})`.
"""


def export(checkpoint: Checkpoint, out: str, onnx: bool = False) -> None:
    parts = {part: checkpoint.part(part) for part in ("ema", "text") if part in checkpoint.record["sha256"]}
    known = {key: checkpoint.record.get(key) for key in ("step", "towers", "data")}
    write_export(out, checkpoint.config, parts, {**known, "scores": _scores_of(checkpoint)}, onnx)


def write_export(out: str, config: Config, parts: dict[str, bytes], facts: dict[str, Any], onnx: bool = False) -> None:
    """Writes an export's files into `out`. `config.json` comes last, and marks it as complete."""
    if onnx and config.family != "gan":
        raise TigerError("--onnx applies only to a GAN. Leave it out.")
    if storage.is_file(out := storage.resolve(out)) or storage.names(out):
        raise TigerError(f"{out} already holds something. Name a new or empty folder.")
    with tempfile.TemporaryDirectory(prefix="tiger-") as folder:  # so that a failure leaves nothing in `out`
        save_parts(folder, parts.items(), {**facts, "config": config.public().model_dump(mode="json")}, EXPORT_MARKER)
        usage = ""
        if onnx:
            from .to_onnx import write_onnx

            usage = ONNX.format(context=write_onnx(folder), noise=config.model.noise_dim)
        Path(folder, "README.md").write_text(_card(config, facts, usage), "utf-8")
        for name in sorted(storage.names(folder), key=EXPORT_MARKER.__eq__):
            storage.write(f"{out}/{name}", storage.read(f"{folder}/{name}"))


def _scores_of(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    run = Run(checkpoint.path.rpartition("/checkpoints/")[0] or checkpoint.path)
    if run.checkpoint_path(checkpoint.step) != checkpoint.path:
        return checkpoint.record.get("scores", [])
    results = [series.results[checkpoint.step] for series in all_series(run) if checkpoint.step in series.results]
    digests = (None, *checkpoint.record["sha256"].values())  # earlier releases recorded none
    if any(result.get("weights_sha256") not in digests for result in results):
        raise TigerError(
            f"The run's scores for step {checkpoint.step} are of other weights than {checkpoint.path} now holds. "
            f"Remove {run.root}/scores, and score it again."
        )
    return [
        {key: r[key] for key in ("scores", "weights_sha256") if key in r}
        | {"protocol": {k: v for k, v in r["protocol"].items() if k != "checkpoint"}}
        for r in results
    ]


def _card(config: Config, facts: dict[str, Any], usage: str) -> str:
    tables = [
        "| Metric | Score |\n|---|---|\n"
        + "".join(f"| {name} | {value:.4g} |\n" for name, value in result["scores"].items())
        + f"\n```json\n{json.dumps(result['protocol'], indent=1)}\n```"
        for result in facts["scores"]
    ]
    origin = "These are weights from DF-GAN's own code."
    if data := facts["data"]:
        resized = any(change.key == "train.batch_size" for change in config.changes)
        batch = f"({images_seen(config, facts['step']):,} images)" if resized else f"of {config.train.batch_size}"
        origin = (
            f"These are the averaged weights after {facts['step']:,} steps {batch} on "
            f"{data['samples']:,} samples (fingerprint `{data['fingerprint'][:16]}`)"
            + (", starting from another model." if config.train.start_from else ".")
        )
    text = facts["towers"]["clip.text"]["name"]
    scores = "\n\n".join(tables) or "This checkpoint was not scored in its run."
    return CARD.format(
        kind=KINDS[config.family],
        size=config.model.size,
        origin=origin,
        version=version("tiger-gan"),
        text=text,
        onnx=usage,
        scores=scores,
    )
