import json
import logging
import random
import re
from importlib.metadata import version

import pytest
import torch

from tests.making import SHORT, refusal, tiger
from tests.tracked import only_run
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.runs.logs import logged
from tiger_gan.pipeline.storage import journal
from tiger_gan.pipeline.train.gan import Gan


def test_a_failure_leaves_its_remedy_in_the_run_and_mlflow_until_it_is_mended(shards, tmp_path, monkeypatch, capsys):
    def update(self, micro_batches, skipped, real=Gan.update):
        if len(micro_batches) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return real(self, micro_batches, skipped)

    monkeypatch.setattr(Gan, "update", update)
    command, remedy = ("train", *SHORT, "--train.steps", 1, "--data", shards, "--run", tmp_path), "micro_batch 2"
    assert remedy in refusal(*command)
    assert "Traceback" not in capsys.readouterr().err
    assert remedy in json.loads((tmp_path / "run.json").read_text())["reason"]
    assert remedy in only_run(tmp_path)[1].data.tags["mlflow.note.content"]
    (log,) = (tmp_path / "logs").iterdir()
    assert re.search(r"(?s)\d\dT\d\d:\d\d:\d\dZ rank0 ERROR Out of memory.*in update", log.read_text())
    tiger(*command, "--train.micro_batch", 2)
    assert "reason" not in json.loads((tmp_path / "run.json").read_text())
    assert only_run(tmp_path)[1].data.tags["tiger.reason"] == ""


def test_debug_shows_the_traceback_and_version_the_release(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TIGER_DEBUG", "1")
    assert "many" in refusal("train", *SHORT, "--train.steps", "many", "--data", tmp_path, "--run", tmp_path)
    assert re.search("(?s)Traceback.*ValidationError.*TigerError", capsys.readouterr().err)
    with pytest.raises(SystemExit):
        tiger("--version")
    assert capsys.readouterr().out == f"tiger-gan {version('tiger-gan')}\n"


def test_a_log_on_s3_is_one_file_without_passwords(bucket, monkeypatch):
    monkeypatch.setattr(journal, "PART_BYTES", 64)
    with logged(bucket, 3):
        logging.getLogger("tiger_gan.any").debug("%s at http://me:secret@host/x", "word" * 30)
    (name,) = storage.sizes(f"{bucket}/logs")
    assert storage.read_text(f"{bucket}/logs/{name}").endswith(f"rank3 DEBUG {'word' * 30} at http://***@host/x\n")


def test_a_journal_on_s3_is_read_as_it_grows_and_uploads_only_its_end(bucket, monkeypatch):
    monkeypatch.setattr(journal, "PART_BYTES", 64)
    path, whole, sent = f"{bucket}/file", b"earlier\n" * 20, []
    growing = journal.Journal(path, whole)
    monkeypatch.setattr(storage, "write", lambda p, data, real=storage.write: sent.append(len(data)) or real(p, data))
    for line in (b"x" * length + b"\n" for length in (3, 27, 200, 0, 10, 50)):
        growing.append(line)
        assert journal.read(path, len(whole)) == line
        whole += line
        assert journal.read(path) == whole
    assert max(sent) == 64
    growing.join()
    assert (storage.read(path), list(storage.sizes(bucket))) == (whole, ["file"])
    growing.append(b"more")
    assert journal.read(path) == whole + b"more"


@pytest.mark.parametrize("first", [0, 300])
def test_a_long_journal_on_s3_has_few_objects_and_uploads_no_byte_again_later(bucket, monkeypatch, first):
    monkeypatch.setattr(journal, "PART_BYTES", 64)
    monkeypatch.setattr(journal, "BLOCK_BYTES", 256)
    path, whole, sent, rng = f"{bucket}/file", b"x" * first, [], random.Random(0)
    growing = journal.Journal(path, whole)
    monkeypatch.setattr(storage, "write", lambda p, data, real=storage.write: sent.append(len(data)) or real(p, data))
    for more in map(rng.randbytes, (70, 100, 86, 1, 600, 64, 150, 30, 700)):
        growing.append(more)
        assert journal.read(path, len(whole)) == more
        whole += more
        assert journal.read(path) == whole
        assert len(storage.sizes(bucket)) <= len(whole) // 256 + 5
    assert max(sent) == 256 and sum(sent) < 2 * len(whole)
    journal.Journal(path, whole[:99])
    assert (journal.read(path), list(storage.sizes(bucket))) == (whole[:99], ["file"])
