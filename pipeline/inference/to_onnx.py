"""Writes what it takes to generate without torch: one ONNX graph, its tokenizer and an example."""

import json
import logging
import shutil
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from .sampler import Sampler, Tiger
from .tokenizer_json import tokenizer_json


class _Bytes(nn.Module):
    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.sampler = sampler

    def forward(self, tokens: Tensor, noise: Tensor) -> Tensor:
        return self.sampler(tokens, noise).to(torch.uint8)


def write_onnx(folder: str) -> int:
    """Adds them to an export. The graph takes any batch size. Returns its number of tokens for each prompt."""
    tiger = Tiger.load(folder, "cpu")
    tiger.generate("a")  # the graph cannot refuse output that is not finite, as this does
    example = tiger.tokens(["a red bird", "a train"]), torch.zeros(2, tiger.generator.noise_dim)
    batch = torch.export.Dim("batch")
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # all about the exporter's own insides
        program = torch.onnx.export(
            _Bytes(tiger.sampler).eval(),
            example,
            input_names=["tokens", "noise"],
            output_names=["pictures"],
            dynamic_shapes=({0: batch}, {0: batch}),
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(f"{folder}/model.onnx", external_data=False)
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer_json(tiger.text)), "utf-8")
    shutil.copyfile(Path(__file__).with_name("onnx_example.py"), f"{folder}/generate.py")
    return example[0].shape[1]
