import os
import runpy

import pytest

from tests.making import ROOT, put, refusal, tiger


def test_the_scripts_are_written_to_run_and_an_edited_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        tiger("scripts")
    for name in ("train.py", "pretrain_cc12m.py", "train.sbatch", "eval.sbatch"):
        assert (tmp_path / "launch" / name).read_bytes() == (ROOT / "launch" / name).read_bytes()
        assert os.access(tmp_path / "launch" / name, os.X_OK)
    put(tmp_path, {"launch/train.sbatch": "mine"})
    assert "train.sbatch is there already" in refusal("scripts")
    assert (tmp_path / "launch/train.sbatch").read_text() == "mine"


@pytest.mark.parametrize("flag", ["--local_rank=1", "--local-rank=1"])
def test_a_launchers_own_flag_is_let_through(flag, tmp_path):
    assert "new run needs --config" in refusal(flag, "train", flag, "--run", tmp_path)


def test_a_checkout_without_symlinks_does_not_build(tmp_path, monkeypatch):
    links = {f"tiger_gan/{name}": f"../{name}" for name in ("configs", "launch", "models", "pipeline")}  # as git does
    monkeypatch.chdir(put(tmp_path, links))
    with pytest.raises(SystemExit, match=r"core\.symlinks=true"):
        runpy.run_path(str(ROOT / "setup.py"))
