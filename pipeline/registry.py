"""Loads a model from MLflow's registry. Stored models name this module, so it cannot move."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

MAX_BYTES = 2**30  # of one call's images


class Images(np.ndarray):
    """A batch of images, as (n, size, size, 3) bytes. MLflow's server sends the `tolist` of whatever it gets."""

    def tolist(self) -> Any:
        """For the batch, one base64 PNG an image."""
        if self.ndim != 4 or self.shape[3] != 3 or self.dtype != np.uint8:
            return super().tolist()
        files = [io.BytesIO() for _ in self]
        for pixels, file in zip(self, files, strict=True):
            Image.fromarray(pixels).save(file, "PNG")
        return [base64.b64encode(file.getvalue()).decode() for file in files]


class _Model:
    def __init__(self, path: str) -> None:
        from .inference.sampler import Tiger

        self.tiger = Tiger.load(path)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Images:
        """A prompt, a list of them, or a table of one column. A `truncation` of 0 stands for the model's own."""
        import pandas
        from mlflow.exceptions import MlflowException

        from .errors import TigerError

        table = pandas.DataFrame([model_input] if isinstance(model_input, str) else model_input)
        if table.shape[1] != 1 or table.empty or not all(isinstance(prompt, str) for prompt in table.iloc[:, 0]):
            raise ValueError("Give a prompt, a list of prompts, or a table with one column of them.")
        params = params or {}
        seed, count, truncation = params.get("seed", 0), params.get("count", 1), params.get("truncation")
        try:
            if len(table) * count > (most := MAX_BYTES // (3 * self.tiger.config.model.size**2)):
                raise TigerError(f"One call can give {most:,} images, not {len(table) * count:,}. Ask for fewer.")
            images = list(self.tiger.arrays(list(table.iloc[:, 0]), seed, count, truncation or None))
        except TigerError as error:  # which the server then answers with 400 and no traceback
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return np.stack(images).view(Images)


def _load_pyfunc(path: str) -> _Model:
    return _Model(path)
