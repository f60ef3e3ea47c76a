import json

import pytest
import webdataset

from tests.making import contents, encoded, image, parquet_of, put, reasons, shard, stored, tar_of
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.data import placeholders
from tiger_gan.pipeline.data.sources import lists

pytestmark = pytest.mark.usefixtures("no_ray")
SORRY = encoded(image(999), "JPEG")


def mirror(numbers, dead):
    files = {}
    for n in numbers:
        files[f"{n}.jpg"] = SORRY if n in dead else encoded(image(n), "JPEG")
        files[f"{n}.json"] = json.dumps({"caption": f"image {n}", "url": f"http://a.invalid/{n}"})
    return tar_of(files)


def test_a_placeholder_is_found_across_shards_and_leaves_the_tars(web, tmp_path, monkeypatch):
    monkeypatch.setattr(lists, "PART_ROWS", 4)
    dead = [*range(0, 20, 4), 20, 21, 22, 23]
    web.pages = {f"/{n}.jpg": SORRY for n in dead}
    listing = web.listing(f"{n}.jpg" for n in range(24)) + "".join(f"{web.url}/1.jpg\tview {n}\n" for n in range(9))
    out = shard(put(tmp_path, {"list": listing}) / "list", tmp_path / "out", "--allow_private")
    assert reasons(out) == {f"{web.url}/{n}.jpg": "placeholder" for n in dead}
    stock = webdataset.WebDataset(sorted(map(str, out.glob("*.tar"))), shardshuffle=False)
    assert [json.loads(sample["json"])["source"] for sample in stock] == [source for source, _ in stored(out)]
    assert len(stored(out)) == 24


def test_a_row_for_each_caption_is_no_placeholder(tmp_path):
    table = {"image": [encoded(image(max(n, 9))) for n in range(30)], "text": [f"caption {n}" for n in range(30)]}
    assert reasons(shard(put(tmp_path / "in", {"a.parquet": parquet_of(table)}), tmp_path / "out")) == {}


def test_without_urls_an_image_under_a_hundred_captions_is_one(tmp_path):
    table = {"image": [SORRY] * 100 + [encoded(image(n)) for n in range(30)], "text": list(map(str, range(130)))}
    assert len(stored(shard(put(tmp_path / "in", {"a.parquet": parquet_of(table)}), tmp_path / "out"))) == 30


@pytest.mark.parametrize("writes", range(3))
def test_taking_them_out_can_be_cut_short_anywhere(tmp_path, monkeypatch, writes):
    source = put(tmp_path / "in", {"0.tar": mirror(range(12), range(2, 10))})
    whole, left, write, take_out = shard(source, tmp_path / "whole"), [writes], storage.write, placeholders.take_out

    def failing(path, data):
        if not path.endswith(".claim") and (left.append(left[-1] - 1) or left[-1] < 0):
            raise ZeroDivisionError
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(placeholders, "take_out", lambda *a: patch.setattr(storage, "write", failing) or take_out(*a))
        shard(source, tmp_path / "out")
    assert contents(shard(source, tmp_path / "out")) == contents(whole)
    assert set(reasons(whole).values()) == {"placeholder"}
