from urllib.parse import unquote

import pytest

from tiger_gan.pipeline import storage
from tiger_gan.pipeline.storage import ranges
from tiger_gan.pipeline.storage.ranges import read_ranges

DATA = bytes(range(256)) * 1000
SPANS = [(0, 1), (5, 200_000), (255_990, 256_000), (5, 9)]
EXPECTED = [DATA[start:end] for start, end in SPANS]


@pytest.fixture(autouse=True)
def nothing_remembered():
    for remembered in (ranges._region, ranges._warn_once):
        remembered.cache_clear()


def client(bucket):
    return storage.filesystem(bucket, storage.region("s3://tests"))


def written(folder):
    storage.write(path := f"{folder}/a b+c%20é&[1].tar", DATA)
    return [(path, *span) for span in SPANS]


def test_local_ranges(tmp_path):
    assert read_ranges(written(tmp_path)) == EXPECTED


def test_s3_serves_them_by_an_address_that_is_signed_anew_in_time(bucket, monkeypatch):
    asked, s3, signed = written(bucket), client(bucket), []
    sign = s3._url
    monkeypatch.setattr(s3, "_cat_file", None)
    monkeypatch.setattr(s3, "cat_file", None)
    monkeypatch.setattr(s3, "_url", lambda path: signed.append(path) or sign(path))
    monkeypatch.setattr(ranges, "SIGNED_SECONDS", 10**12)
    assert [part for one in asked for part in read_ranges([one])] == EXPECTED
    assert len(signed) == 1
    monkeypatch.setattr(ranges, "SIGNED_SECONDS", 1)
    assert read_ranges(asked[:1]) == EXPECTED[:1]
    assert len(signed) == 2
    assert "X-Amz-Signature=" in s3.url(asked[0][0])


def test_a_refused_address_gives_the_bytes_and_not_the_refusal(bucket, monkeypatch):
    asked, s3, warnings = written(bucket), client(bucket), []
    monkeypatch.setattr(ranges.log, "warning", lambda text, *values: warnings.append(text % values))
    unsigned = s3.url(asked[0][0]).partition("?")[0]
    monkeypatch.setattr(ranges, "_addresses", lambda *_: {asked[0][0]: unsigned})
    plain, read = [], s3._cat_file
    monkeypatch.setattr(s3, "_cat_file", lambda path, **span: plain.append(path) or read(path, **span))
    assert read_ranges(asked) == EXPECTED
    assert len(plain) == len(asked)
    assert [warning.partition(",")[0] for warning in warnings] == ["s3://tests refuses presigned reads (HTTP 403)"]


def test_addresses_are_signed_for_the_buckets_region(bucket, s3_rule):
    asked, reads, where = written(bucket), [], {"x-amz-bucket-region": "eu-west-1"}

    def as_aws(request):
        if request.command == "GET":
            reads.append("X-Amz-Signature" in request.path)
        if "/eu-west-1/s3/" not in unquote(request.path) + request.headers.get("Authorization", ""):
            return 400, "AuthorizationHeaderMalformed", where
        return request.path == "/tests" and (403, "AccessDenied", where)  # the keys are for one prefix

    s3_rule(as_aws)
    assert read_ranges(asked) == EXPECTED
    assert reads == [True] * len(asked)


def test_a_missing_file_is_named(bucket):
    with pytest.raises(FileNotFoundError, match=r"gone\.tar"):
        read_ranges([*written(bucket), (f"{bucket}/gone.tar", 0, 1)])
