import shutil

import numpy as np
import pytest
from PIL import Image

from tests.making import ROOT, encoded, image, put, refusal, shard, tiger


def test_the_report_has_counts_reasons_lengths_and_a_sheet_that_overwrites_nothing(tmp_path, capsys, monkeypatch):
    red = encoded(Image.new("RGB", (80, 80), (200, 0, 0)))
    files = {"a.png": red, "a.txt": "red\n" + "word " * 99, "b.png": encoded(image(1)), "b.txt": "one two\nx y z"}
    out = shard(put(tmp_path / "in", {**files, "c.png": red}), tmp_path / "out")
    monkeypatch.chdir(put(tmp_path, {"contact-sheet.png": "mine"}))
    tiger("inspect", out)
    report = capsys.readouterr().out
    for fact in ("Rows        3", "2 (66.7%)", "1 no caption", "least 1, median 2", "most 99", "25.0% run past"):
        assert fact in report
    assert (abs(np.asarray(Image.open("contact-sheet_2.png")) - np.array([200, 0, 0])).sum(2) < 9).sum() == 256**2
    assert "there already" in refusal("inspect", out, "--sheet", "contact-sheet.png")
    assert (tmp_path / "contact-sheet.png").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "at"), [("000000.tar", 10), ("000000.tar", 900), ("000000.tar", -1), ("index/000000.idx", 30)]
)
def test_any_changed_byte_is_found(shards, tmp_path, file, at):
    copy = shutil.copytree(shards, tmp_path / "copy")
    data = bytearray((copy / file).read_bytes())
    data[at] ^= 1
    assert f"{file} is damaged" in refusal("inspect", put(copy, {file: bytes(data)}), "--sheet", tmp_path / "a.png")
    (copy / file).unlink()
    assert "it is missing" in refusal("inspect", copy, "--sheet", tmp_path / "a.png")


def test_released_shards_and_runs_verify(tmp_path, capsys):
    tiger("inspect", ROOT / "tests/released/1/shards", "--sheet", tmp_path / "a.png")
    tiger("inspect", run := shutil.copytree(ROOT / "tests/released/1/run", tmp_path / "run"))
    assert capsys.readouterr().out.count("Verified") == 2
    assert "ema.safetensors is missing or" in refusal("inspect", put(run, {"checkpoints/00000002/ema.safetensors": ""}))
