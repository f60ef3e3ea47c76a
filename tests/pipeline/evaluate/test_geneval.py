import json

import numpy as np
import pytest
from PIL import Image

from tests.making import ROOT, contents, put, refusal, tiger
from tiger_gan import Tiger

MODEL = ROOT / "tests/released/2/export"
ROWS = [
    {"tag": "single_object", "include": [{"class": "kite", "count": 1}], "prompt": "a photo of a kite"},
    {"tag": "counting", "include": [], "exclude": [{"class": "cup", "count": 3}], "prompt": "two café cups"},
]


def test_each_prompt_gets_a_numbered_folder_with_its_row_and_its_images(tmp_path):
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
    command = ("geneval", MODEL, put(tmp_path, {"p.jsonl": text}) / "p.jsonl", "--out", out := tmp_path / "out")
    tiger(*command, "--count", 2, "--seed", 3)
    names = ("metadata.jsonl", "samples/00000.png", "samples/00001.png")
    assert list(contents(out)) == [f"0000{index}/{name}" for index in range(2) for name in names]
    for index, row in enumerate(ROWS):
        assert json.loads((out / f"0000{index}/metadata.jsonl").read_text("ascii")) == row
        (expected,) = Tiger.load(MODEL).generate(row["prompt"], 4)
        assert np.array_equal(Image.open(out / f"0000{index}/samples/00001.png"), expected)
    assert "already holds something" in refusal(*command)


@pytest.mark.parametrize("line", ["a photo of a kite", '{"prompt": "a kite"}', "[" * 5000])
def test_a_row_that_the_scorer_could_not_use_is_named(tmp_path, line):
    file = put(tmp_path, {"p.jsonl": f"{json.dumps(ROWS[0])}\n{line}\n"}) / "p.jsonl"
    assert "line 2, should be" in refusal("geneval", MODEL, file, "--out", tmp_path / "out")
