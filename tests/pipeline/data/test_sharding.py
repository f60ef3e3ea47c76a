import hashlib
import json
import tarfile
import threading
from contextlib import suppress

import psutil
import pytest
import webdataset

from tests.checks import checksums
from tests.forking import fork_tiger
from tests.making import (
    SHORT,
    contents,
    encoded,
    image,
    image_folder,
    manifest,
    put,
    reasons,
    refusal,
    sample_tar,
    shard,
    stored,
    tar_of,
    tiger,
    wait_until,
)
from tiger_gan.pipeline.data.shards import Shards
from tiger_gan.pipeline.distributed import cluster

TARS = {f"{i}.tar": sample_tar(range(i * 3, i * 3 + 3)) for i in range(3)}


def test_stock_webdataset_and_our_index_read_the_same_samples(shards):
    stock = list(webdataset.WebDataset(str(shards / "000000.tar"), shardshuffle=False))
    ours = Shards(str(shards)).read(range(40))
    assert len({sample["__key__"] for sample in stock}) == manifest(shards)["samples"] == 40
    for number, sample in enumerate(stock):
        assert sample["jpg"] == ours[number].jpg
        assert json.loads(sample["json"]) == {"captions": ours[number].captions, "source": ours[number].source}
        assert sample["txt"].decode() == f"image {ours[number].source.removeprefix('train/').removesuffix('.png')}"
    (entry,), data = manifest(shards)["shards"], (shards / "000000.tar").read_bytes()
    assert (entry["size"], entry["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())


def test_every_row_is_a_sample_or_has_a_reason(tmp_path, capsys):
    source = image_folder(tmp_path / "in [1]", 6)
    put(source, {"0.png": b"<html>", "1.png": encoded(image(1, (20, 20))), "extra.png": encoded(image(9))})
    (source / "2.png").unlink()
    tiger("shard", source, tmp_path / "out*", "--dry_run")
    assert json.loads(capsys.readouterr().out) == {"layout": "folder", "split": None, "rows": 7, "shards": 1}
    assert not (tmp_path / "out*").exists()
    out = shard(source, tmp_path / "out*")
    expected = {"0.png": "broken picture", "1.png": "too small", "2.png": "missing picture", "extra.png": "no caption"}
    assert (reasons(out), len(stored(out))) == (expected, 3)


@pytest.mark.ray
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


@pytest.mark.ray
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


@pytest.mark.ray
def test_a_source_without_captions_says_so_and_can_be_mended(tmp_path):
    source = put(tmp_path / "in", {"0.tar": tar_of({"a.png": encoded(image(0))})})
    assert "no captions" in refusal("shard", source, tmp_path / "out")
    assert manifest(shard(put(source, TARS), tmp_path / "out"))["samples"] == 9


@pytest.mark.ray
def test_one_process_and_ray_write_the_same_bytes(tmp_path, monkeypatch):
    on_ray, pool = shard(put(tmp_path / "in", TARS), tmp_path / "ray"), cluster.TaskPool
    monkeypatch.setattr(cluster, "TaskPool", lambda jobs, **options: pool(jobs, small=True, most=2))
    assert contents(shard(tmp_path / "in", tmp_path / "alone")) == contents(on_ray)


@pytest.mark.ray
def test_a_killed_job_resumes_without_redoing_finished_shards(web, tmp_path):
    tars = {f"/{i}.tar": sample_tar(range(i * 40, i * 40 + 40)) for i in range(3)}
    out, killed, source = tmp_path / "out", threading.Event(), f"{web.url}/{{0..2}}.tar"

    def stalling(request):
        request.answer(tars["/2.tar"], sent=80_000)
        killed.wait(120)

    web.pages = {**tars, "/2.tar": stalling}
    job = fork_tiger("shard", source, out, "--size", 64)
    wait_until(lambda: len(list(out.glob("index/0*.json"))) == 2 and list(out.glob("000002*")))
    workers = psutil.Process(job.pid).children(recursive=True)
    job.kill()
    job.join()  # or the next job may find its claim alive, and wait
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    killed.set()
    finished = {path: path.stat().st_mtime_ns for path in out.glob("*.tar")}
    assert len(finished) == 2
    web.pages = tars
    assert contents(shard(source, out)) == contents(shard(source, tmp_path / "whole"))
    assert {path: path.stat().st_mtime_ns for path in finished} == finished


def test_a_run_keeps_its_samples_when_more_links_are_fetched(web, tmp_path):
    source = put(tmp_path, {"list": web.listing(f"{n}.jpg" for n in range(40))}) / "list"
    web.pages = {f"/{n}.jpg": 503 for n in range(20)}
    command = ("train", *SHORT, "--data", shard(source, tmp_path / "out", "--allow_private"), "--run")
    tiger(*command, tmp_path / "whole", "--train.steps", 3)
    tiger(*command, tmp_path / "run", "--train.steps", 1)
    web.pages = {}
    assert len(stored(shard(source, tmp_path / "out", "--allow_private"))) == 40
    tiger(*command, tmp_path / "run", "--train.steps", 3)
    assert checksums(tmp_path / "run") == checksums(tmp_path / "whole")


def test_headers_are_tarfiles_own(shards):
    data = (shards / "000000.tar").read_bytes()
    with tarfile.open(shards / "000000.tar") as tar:
        assert [m.tobuf(tarfile.USTAR_FORMAT) for m in tar] == [data[m.offset : m.offset_data] for m in tar]
        assert len(tar.getmembers()) == 120
