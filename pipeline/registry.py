"""Loads a model from MLflow's registry. Stored models name this module, so it cannot move."""

from typing import Any


class _Model:
    def __init__(self, path: str) -> None:
        from .inference.sampler import Tiger

        self.tiger = Tiger.load(path)

    def predict(self, model_input: Any, params: dict[str, int] | None = None) -> Any:
        """A prompt, a list of them, or a table of one column."""
        import numpy as np
        import pandas

        table = pandas.DataFrame([model_input] if isinstance(model_input, str) else model_input)
        if table.shape[1] != 1 or not all(isinstance(prompt, str) for prompt in table.iloc[:, 0]):
            raise ValueError("Give a prompt, a list of prompts, or a table with one column of them.")
        return np.stack(self.tiger.generate(list(table.iloc[:, 0]), **(params or {})))  # type: ignore[arg-type]


def _load_pyfunc(path: str) -> _Model:
    return _Model(path)
