import gzip
import json

import pytest

from tests.making import encoded, image, manifest, parquet_of, put, refusal, shard, stored, tar_of

pytestmark = pytest.mark.usefixtures("no_ray")
FILES = {f"00{n}.jpg": encoded(image(n), "JPEG") for n in range(3)}
FILES |= {f"00{n}.json": json.dumps({"caption": f"old {n}", "url": f"http://a.invalid/{n}"}) for n in range(3)}
TAR = tar_of(dict(sorted(FILES.items())))
URLS, NEW = [f"http://a.invalid/{n}" for n in (2, 0, 2, 9)], ["new 2", "new 0", "also 2", "unused"]


def recaptioned(tmp_path, files, table, *flags):
    put(tmp_path, {"table": table})
    return shard(put(tmp_path / "in", files), tmp_path / "out", "--captions", tmp_path / "table", *flags)


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        ("Key;Caption\r\n2;new 2\r\n0;new 0\r\n002.jpg;also 2\r\n1;\r\n", []),
        ("".join(f"{url}\t{text}\n" for url, text in zip(URLS, NEW, strict=True)), []),
        (parquet_of({"key": [1, 1, 1, 1], "url": URLS, "caption": URLS, "long": NEW}), ["--caption_column", "long"]),
        (gzip.compress(b'{"key": 2, "recaption": ["new 2", "also 2"]}\n{"key": "000", "recaption": "new 0"}'), []),
    ],
    ids=["keys from a spreadsheet", "urls", "urls before keys", "jsonl.gz"],
)
def test_a_side_table_replaces_the_captions_that_it_has(tmp_path, table, flags):
    out = recaptioned(tmp_path, {"0.tar": TAR}, table, *flags)
    assert [captions for _, captions in stored(out)] == [["new 0"], ["old 1"], ["new 2", "also 2"]]
    assert manifest(out)["recaptioned"] == 2
    assert not (out / "index/captions").exists()
    assert "another source" in refusal("shard", tmp_path / "in", out, "--size", 64)


def test_it_captions_images_that_have_none_and_lists(tmp_path, web):
    out = recaptioned(tmp_path, {"a/1.jpg": FILES["001.jpg"]}, "file_name,text\na\\1.jpg,new\n")
    assert stored(out) == [("a/1.jpg", ["new"])]
    table = f"url,text\n{web.url}/1.jpg,new\n"
    out = recaptioned(tmp_path / "list", {"a.tsv": web.listing(["1.jpg"])}, table, "--allow_private")
    assert stored(out) == [(f"{web.url}/1.jpg", ["new"])]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("key,caption,caption_long\n0,old,new\n", "--caption_column"),
        ("key,text\n77,new\n", "No key or URL"),
        ("key,text\n0,new\n", "share their key"),
    ],
)
def test_a_table_that_would_give_wrong_captions_or_none_is_refused(tmp_path, table, cause):
    with pytest.raises(SystemExit, match=cause):
        recaptioned(tmp_path, {"0.tar": TAR, "1.tar": TAR}, table)
    assert not (tmp_path / "out/manifest.json").exists()
