import json

import pytest

from tests.checks import checksums
from tests.making import BIN, SHORT, contents, run_process, tiger
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.data.ranges import read_ranges


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return str(tmp_path / "a [b]*") if request.param == "local" else request.getfixturevalue("bucket")


def test_a_failed_write_publishes_nothing(folder):
    storage.write(f"{folder}/old", b"whole")
    for name in ("old", "new"):
        with pytest.raises(ZeroDivisionError), storage.writing(f"{folder}/{name}") as file:
            file.write(b"half")
            raise ZeroDivisionError
    assert storage.sizes(folder) == {"old": 5}


def test_listing_appending_and_removing(folder):
    assert storage.names(folder) == []
    for name in ("1/a", "10/a", "1.txt"):
        storage.write(f"{folder}/{name}", b"abc")
    storage.append(f"{folder}/1.txt", b"abc", b"def")
    storage.remove(f"{folder}/1"), storage.remove(f"{folder}/none")
    assert storage.sizes(folder) == {"1.txt": 6, "10/a": 3}
    assert read_ranges([(f"{folder}/1.txt", 2, 5), (f"{folder}/10/a", 0, 1)]) == [b"cde", b"a"]


def test_the_whole_job_runs_on_s3_and_gives_the_local_result(bucket, pictures, shards, trained):
    for name, data in contents(pictures).items():
        storage.write(f"{bucket}/in/{name}", data)
    sources = ("--source", f"{bucket}/in", "--eval_source", f"{bucket}/in")
    run_process(BIN / "tiger", "pretrain", *SHORT, *sources, "--run", f"{bucket}/run", "--train.steps", 3)
    assert storage.read(f"{bucket}/run/shards/manifest.json") == (shards / "manifest.json").read_bytes()
    assert storage.names(f"{bucket}/run/scores/1") == ["00000000.json", "00000003.json", "protocol.json"]
    tiger("train", *SHORT, "--data", f"{bucket}/run/shards", "--run", f"{bucket}/run")
    assert checksums(f"{bucket}/run") == checksums(trained)
    assert [json.loads(line)["step"] for line in storage.read(f"{bucket}/run/metrics.jsonl").splitlines()] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]
    tiger("generate", f"{bucket}/run", "a bird", "--out", f"{bucket}/drawn")
    assert storage.names(f"{bucket}/drawn") == ["a-bird_seed0.png"]
