import hashlib
import json

import webdataset

from tests.making import contents, encoded, picture, picture_folder, put, refusal, sample_tar, shard, tar_of, tiger
from tiger_gan.pipeline.data.shards import Shards

TARS = {f"{i}.tar": sample_tar(range(i * 3, i * 3 + 3)) for i in range(3)}


def manifest(root):
    return json.loads((root / "manifest.json").read_text())


def test_stock_webdataset_and_our_index_read_the_same_samples(shards):
    stock = list(webdataset.WebDataset(str(shards / "000000.tar"), shardshuffle=False))
    ours = Shards(str(shards)).read(range(40))
    assert len({sample["__key__"] for sample in stock}) == manifest(shards)["samples"] == 40
    for number, sample in enumerate(stock):
        assert sample["jpg"] == ours[number].jpg
        assert json.loads(sample["json"]) == {"captions": ours[number].captions, "source": ours[number].source}
        assert sample["txt"].decode() == f"picture {ours[number].source.removeprefix('train/').removesuffix('.png')}"
    (entry,), data = manifest(shards)["shards"], (shards / "000000.tar").read_bytes()
    assert (entry["size"], entry["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())


def test_every_row_is_a_sample_or_has_a_reason(tmp_path, capsys):
    source = picture_folder(tmp_path / "in [1]", 6)
    put(source, {"0.png": b"<html>", "1.png": encoded(picture(1, (20, 20))), "extra.png": encoded(picture(9))})
    (source / "2.png").unlink()
    tiger("shard", source, tmp_path / "out*", "--dry_run")
    assert json.loads(capsys.readouterr().out) == {"layout": "folder", "split": None, "rows": 7, "shards": 1}
    assert not (tmp_path / "out*").exists()
    out = shard(source, tmp_path / "out*")
    reasons = {"0.png": "broken picture", "1.png": "too small", "2.png": "missing picture", "extra.png": "no caption"}
    assert {
        r["source"]: r["reason"] for r in map(json.loads, (out / "rejected.jsonl").read_text().splitlines())
    } == reasons
    assert (manifest(out)["samples"], manifest(out)["rejected"]) == (3, dict.fromkeys(reasons.values(), 1))


def test_a_failed_job_has_no_manifest_and_resumes_to_the_same_bytes(tmp_path):
    whole, out = shard(put(tmp_path / "whole", TARS), tmp_path / "expected"), tmp_path / "out"
    source = put(tmp_path / "in", {**TARS, "2.tar": TARS["2.tar"][:3000]})
    assert "2.tar is cut short" in refusal("shard", source, out, "--size", 64)
    assert not (out / "manifest.json").exists()
    assert not (out / "000002.tar").exists()
    finished = {path: path.stat().st_mtime_ns for path in out.glob("*.tar")}
    assert len(finished) == 2
    assert contents(shard(put(source, TARS), out)) == contents(whole)
    assert {path: path.stat().st_mtime_ns for path in finished} == finished


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    source = put(tmp_path / "in", TARS)
    out, mine = shard(source, tmp_path / "out"), put(tmp_path / "mine", {"000000.tar": "precious"})
    before = contents(tmp_path)
    assert "holds something else" in refusal("shard", source, mine)
    assert "another source" in refusal("shard", source, out, "--size", 128)
    assert "another source" in refusal("shard", source / "0.tar", out, "--size", 64)
    shard(source, out)
    assert contents(tmp_path) == before
    put(source, {"3.tar": sample_tar([20])})
    assert "another source" in refusal("shard", source, out, "--size", 64)


def test_a_source_without_captions_says_so_and_can_be_mended(tmp_path):
    source = put(tmp_path / "in", {"0.tar": tar_of({"a.png": encoded(picture(0))})})
    assert "no captions" in refusal("shard", source, tmp_path / "out")
    assert manifest(shard(put(source, TARS), tmp_path / "out"))["samples"] == 9
