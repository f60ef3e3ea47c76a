"""Writes a model as one ONNX graph, from tokens and noise to images."""

import logging
import warnings

import torch

from .sampler import Tiger


def write_onnx(model: str, path: str) -> int:
    """Writes a graph that takes any batch size, and returns its number of tokens for each prompt."""
    tiger = Tiger.load(model, "cpu")
    example = tiger.tokens(["a red bird", "a train"]), torch.zeros(2, tiger.generator.noise_dim)
    batch = torch.export.Dim("batch")
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # all about the exporter's own insides
        torch.onnx.export(
            tiger.sampler.eval(),
            example,
            path,
            input_names=["tokens", "noise"],
            output_names=["pictures"],
            dynamic_shapes=({0: batch}, {0: batch}),
            external_data=False,
            verbose=False,
        )
    return example[0].shape[1]
