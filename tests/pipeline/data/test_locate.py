import gzip

import pytest

from tests.making import contents, put, refusal, sample_tar, shard
from tiger_gan import TigerError
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.data.sources import open_source

TARS = {f"x-train-{i:02d}.tar": sample_tar([2 * i, 2 * i + 1]) for i in range(3)}


def numbers(path):
    return [int(row.captions[0].split()[1]) for row in open_source(str(path)).rows()]


@pytest.mark.parametrize("place", ["local", "s3"])
def test_patterns_name_what_a_shell_would(request, tmp_path, place):
    root = str(tmp_path) if place == "local" else request.getfixturevalue("bucket")
    others = {"x-test-00.tar": sample_tar([8]), "a/b/x-train-09.tar": sample_tar([9]), "c/data": sample_tar([7])}
    for name, data in {**TARS, **others, "c/packed": gzip.compress(sample_tar([6]))}.items():
        storage.write(f"{root}/{name}", data)
    assert numbers(f"{root}/x-train-{{01..02}}.tar") == [2, 3, 4, 5]
    assert numbers(f"{root}/*.tar") == [0, 1, 2, 3, 4, 5]
    assert numbers(f"{root}/**/*0[09].tar") == [9, 0, 1]
    assert (numbers(f"{root}/c/*"), numbers(f"{root}/c/packed")) == ([7, 6], [6])
    for pattern, cause in (("x-train-{00..03}.tar", r"no .*x-train-03\.tar"), ("{0..999999999}", "more than")):
        with pytest.raises(TigerError, match=cause):
            numbers(f"{root}/{pattern}")


@pytest.mark.parametrize("ranges", [True, False])
def test_tars_over_http_give_the_local_shards_though_the_stream_breaks(web, tmp_path, ranges, no_ray):
    def breaking(request):
        data, asked = TARS[request.path[1:].partition("?")[0]], request.headers.get("Range")
        start = int(asked[6:-1]) if asked else 0
        request.answer(data[start:], 206) if ranges and asked else request.answer(data, sent=None if asked else 3000)

    web.pages = {f"/{name}?token=a": breaking for name in TARS}
    remote = shard(f"{web.url}/x-train-{{00..02}}.tar?token=a", tmp_path / "remote")
    assert contents(remote) == contents(shard(put(tmp_path / "in", TARS), tmp_path / "local"))


def test_a_stream_that_never_gets_further_is_an_error_that_names_it(web, tmp_path):
    web.pages["/a.tar"] = lambda request: request.answer(sample_tar(range(40)), sent=70_000)
    assert f"{web.url}/a.tar cannot be read: it ends at byte" in refusal("shard", f"{web.url}/a.tar", tmp_path)
    assert not list(tmp_path.glob("*.*"))
    assert "b.tar cannot be read: HTTP Error 404" in refusal("shard", f"{web.url}/b.tar", tmp_path)
