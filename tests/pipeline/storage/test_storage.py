import json
import os
import ssl
import sys
from urllib.parse import unquote

import pytest

from tests.checks import checksums
from tests.making import SHORT, contents, run_process, shard, tiger
from tests.servers import need
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.data.sources.locate import locate
from tiger_gan.pipeline.storage.journal import Journal
from tiger_gan.pipeline.storage.ranges import read_ranges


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
    Journal(f"{folder}/1.txt", b"abc").append(b"def")
    storage.remove(f"{folder}/1"), storage.remove(f"{folder}/none")
    assert storage.sizes(folder) == {"1.txt": 6, "10/a": 3}
    assert read_ranges([(f"{folder}/1.txt", 2, 5), (f"{folder}/10/a", 0, 1)]) == [b"cde", b"a"]


def test_a_listing_goes_as_deep_as_asked(folder):
    for name in ("a", "b/c", "b/d/e", ".hidden/f"):
        storage.write(f"{folder}/{name}", b"x")
    found = [list(storage.sizes(folder, depth)) for depth in (1, 2, 3, None)]
    assert found == [["a"], ["a", "b/c"], ["a", "b/c", "b/d/e"], ["a", "b/c", "b/d/e"]]


@pytest.mark.parametrize(("status", "code"), [(500, "InternalError"), (403, "AccessDenied")])
def test_a_glob_never_leaves_out_a_prefix_that_cannot_be_listed(bucket, s3_rule, monkeypatch, status, code):
    for name in ("a/0.tar", "b/1.tar", "c/2.tar"):
        storage.write(f"{bucket}/{name}", b"x")
    failures = [(status, code, {})] * 2
    s3_rule(lambda request: failures and "/b/&" in unquote(f"{request.path}&") and failures.pop())
    with monkeypatch.context() as patch, pytest.raises(OSError, match=bucket):
        patch.setattr(storage, "OUTAGE_SECONDS", 0)
        locate(f"{bucket}/*/*.tar")
    if status == 500:  # which is waited out
        assert list(locate(f"{bucket}/*/*.tar").sizes) == ["a/0.tar", "b/1.tar", "c/2.tar"]


def test_uploads_over_tls_have_no_checksum_trailer(bucket, s3_rule, tmp_path):
    need("openssl")
    key, certificate, tls = tmp_path / "key", tmp_path / "certificate", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run_process("openssl", "req", "-x509", "-nodes", *subject, "-keyout", key, "-out", certificate)
    tls.load_cert_chain(certificate, key)
    s3_rule(
        lambda request: "X-Amz-Trailer" in request.headers and (403, "SignatureDoesNotMatch", {}),
        tls,
        client_kwargs={"verify": str(certificate)},
    )
    storage.write(f"{bucket}/a", b"abc")
    with storage.writing(f"{bucket}/b") as file:
        file.write(b"def")
    assert [storage.read(f"{bucket}/{name}") for name in "ab"] == [b"abc", b"def"]


READ_PUBLIC = """
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.storage.ranges import read_ranges
try:
    print(storage.size("s3://public/a"), read_ranges([("s3://public/a", 1, 3)]))
except OSError as error:
    print(error)
"""


def test_a_public_bucket_is_read_without_credentials_as_the_refusal_says(web, tmp_path):
    def page(request):
        assert "Authorization" not in request.headers
        request.answer(b"bc", 206) if "Range" in request.headers else request.answer(b"abcd", sent=0)

    web.pages["/public/a"] = page
    bare = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    bare |= {"HOME": str(tmp_path), "AWS_ENDPOINT_URL": web.url, "AWS_EC2_METADATA_DISABLED": "true"}
    assert "FSSPEC_S3_ANON=true" in run_process(sys.executable, "-c", READ_PUBLIC, env=bare).stdout
    assert run_process(sys.executable, "-c", READ_PUBLIC, env=bare | {"FSSPEC_S3_ANON": "true"}).stdout == "4 [b'bc']\n"


def test_a_job_on_s3_gives_the_local_result(bucket, images, shards, trained):
    for name, data in contents(images).items():
        storage.write(f"{bucket}/in/{name}", data)
    command = ("train", *SHORT, "--data", shard(f"{bucket}/in", f"{bucket}/shards"), "--run", f"{bucket}/run")
    tiger(*command, "--train.steps", 3)
    assert storage.read(f"{bucket}/shards/manifest.json") == (shards / "manifest.json").read_bytes()
    tiger(*command)
    assert checksums(f"{bucket}/run") == checksums(trained)
    lines = storage.read(f"{bucket}/run/metrics.jsonl").splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    tiger("generate", f"{bucket}/run", "a bird", "--out", f"{bucket}/drawn")
    assert storage.names(f"{bucket}/drawn") == ["a-bird_seed0.png"]
