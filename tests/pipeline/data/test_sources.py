import csv
import gzip
import io
import json
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.making import coco_folder, encoded, image, image_folder, put, sample_tar, tar_of
from tiger_gan import TigerError
from tiger_gan.pipeline.data.sources import open_source

PNG = encoded(image(0))
TWO = {"a.png": PNG, "sub/b.png": PNG}
CAPTIONS = {"a.png": ('a "red" café, small',), "sub/b.png": ("blue; big",)}


def captions(root, **options):
    return {row.source: row.captions for row in open_source(str(root), **options).rows()}


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": 'file_name,text\na.png,"a ""red"" café, small"\nsub/b.png,blue; big\n'},
        {
            "Metadata.CSV": "\ufeffMy images\r\n\r\nCaption;File Name;;\r\n"
            '"a ""red"" café, small";A.PNG;;\r\n;;;\r\n"blue; big";sub\\b.png;;'
        },
        {"metadata.csv": 'file_name, text\ra.png, "a ""red"" café, small"\r./sub/b.png, blue; big\r'},
        {"metadata.tsv": 'file_name\ttext\na.png\ta "red" café, small\n\nsub/b.png\tblue; big\n'},
        {
            "metadata.jsonl": '\ufeff{"file_name": "a.png", "Text": "a \\"red\\" café, small"}\r\n\r\n'
            '{"file_name": "sub/b.png", "caption": ["blue; big"]}'
        },
        {"a.TXT": '\ufeffa "red" café, small\r\n\r\n', "sub/b.txt": "blue; big", "._a.png": b"", ".cache/c.png": PNG},
    ],
    ids=["csv", "spreadsheet", "typed", "tsv", "jsonl", "txt"],
)
def test_captions_as_users_save_them_give_the_clean_result(tmp_path, files):
    assert captions(put(tmp_path, {**TWO, **files})) == CAPTIONS


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text('ab ,;"\n\r\\é', min_size=1).filter(str.strip), min_size=2, max_size=2), st.sampled_from(",;\t")
)
def test_any_caption_survives_a_spreadsheets_quoting(tmp_path_factory, texts, separator):
    table = io.StringIO()
    csv.writer(table, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(
        [("file_name", "text"), *zip(TWO, texts, strict=True)]
    )
    root = put(tmp_path_factory.mktemp("csv"), {**TWO, "metadata.csv": table.getvalue()})
    assert captions(root) == {name: (text,) for name, text in zip(TWO, texts, strict=True)}


def test_a_tsv_caption_that_opens_a_quote_swallows_no_rows(tmp_path):
    put(tmp_path, {**TWO, "metadata.tsv": 'file_name\ttext\na.png\t"Hello\nsub/b.png\tworld"\n'})
    assert captions(tmp_path) == {"a.png": ('"Hello',), "sub/b.png": ('world"',)}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"metadata.csv": "file_name,text\na.png,red, small\n"}, "line 2, has more cells"),
        ({"metadata.csv": 'file_name,text\na.png,"red\nsub/b.png,blue\n'}, "line 2, has a stray quote"),
        ({"metadata.csv": "which,text\na.png,red\n"}, "no header"),
        ({"metadata.csv": "file_name,caption,prompt\na.png,red,blue\n"}, "exactly one"),
        ({"metadata.jsonl": '{"file_name": "a.png", "text": "x"}\n{"file_name": "a.p'}, "line 2"),
        ({"metadata.jsonl": '{"file_name": "a.png", "text": 3}'}, "line 1, should hold"),
        ({}, "have no captions"),
        ({"a.txt": "red", "x.tar": b""}, "both tars"),
    ],
)
def test_ambiguous_captions_get_the_cause(tmp_path, files, cause):
    with pytest.raises(TigerError, match=cause):
        captions(put(tmp_path, {**TWO, **files}))


def test_a_caption_file_cannot_name_an_image_outside_its_folder(tmp_path):
    put(tmp_path, {"secret.png": PNG, "in/a.png": PNG, "in/metadata.csv": "file_name,text\n../secret.png,x\na.png,y"})
    assert {row.source: row.image is None for row in open_source(str(tmp_path / "in")).rows()} == {
        "../secret.png": True,
        "a.png": False,
    }


def test_splits_are_never_mixed_unasked(images):
    assert {name.split("/")[0] for name in captions(images)} == {"train"}
    assert {name.split("/")[0] for name in captions(images, held_out=True)} == {"test"}
    assert len(captions(images, split="TEST")) == 10
    assert len(captions(images, split="all")) == 50
    with pytest.raises(TigerError, match="has the splits test, train"):
        captions(images, split="val")


def test_a_class_named_train_is_not_taken_for_the_split(tmp_path):
    image_folder(tmp_path / "train", 1), image_folder(tmp_path / "bus", 1)
    with pytest.raises(TigerError, match="or `all`"):
        captions(tmp_path)


def test_folders_come_mixed_and_through_links(tmp_path):
    image_folder(tmp_path / "in/cats", 20), image_folder(tmp_path / "dogs", 20)
    os.symlink(tmp_path / "dogs", tmp_path / "in/dogs"), os.symlink(tmp_path / "in", tmp_path / "in/cats/loop")
    classes = [name.split("/")[0] for name in captions(tmp_path / "in")]
    assert sorted(classes) == ["cats"] * 20 + ["dogs"] * 20
    assert len(set(classes[:10])) == 2


def test_coco_takes_the_split_that_has_images(tmp_path):
    put(coco_folder(tmp_path, "val2014", [1, 2]), {"annotations/captions_train2014.json": "{}"})
    assert open_source(str(tmp_path)).layout == "coco"
    assert captions(tmp_path)["val2014/2.jpg"] == ("caption 0 of 2", "caption 1 of 2")
    coco_folder(tmp_path, "train2014", [3])
    assert list(captions(tmp_path)) == ["train2014/3.jpg"]
    assert len(captions(tmp_path, split="val")) == len(captions(tmp_path, held_out=True)) == 2


def cub(root):
    files = {"CUB_200_2011/images.txt": "1 x/a.jpg\n2 x/b.jpg\n", "CUB_200_2011/train_test_split.txt": "1 0\n2 1\n"}
    files["CUB_200_2011/bounding_boxes.txt"] = "2 0.0 0.0 8.0 8.0\n1 30.0 20.0 40.0 20.0\n"
    for split, name in (("train", "x/a"), ("test", "x/b")):
        files |= {f"{split}/filenames.pickle": pickle.dumps([name], 0), f"text/{name}.txt": "a bird\nthis bird\n"}
        files[f"CUB_200_2011/images/{name}.jpg"] = PNG
    return put(root, files)


def test_cub_follows_its_pickles_and_boxes(tmp_path):
    cub(tmp_path / "birds")
    (row,) = open_source(str(tmp_path)).rows()
    assert (row.source, row.captions) == ("birds/CUB_200_2011/images/x/a.jpg", ("a bird", "this bird"))
    assert row.box == (20, 0, 80, 60)


def test_a_cub_pickle_runs_no_code(tmp_path):
    put(cub(tmp_path), {"train/filenames.pickle": f"cos\nmkdir\n(V{tmp_path}/ran\ntR."})
    with pytest.raises(TigerError, match=r"would call os\.mkdir"):
        captions(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_tars_give_a_row_for_every_image_and_caption(tmp_path):
    files = {"./a.1.JPG": PNG, "./a.1.txt": "two\nlines", "b.json": json.dumps({"caption": "b"}), "b.webp": PNG}
    put(tmp_path, {"x-train-0.tar.gz": gzip.compress(tar_of({**files, "c.png": PNG, "d.txt": "d"}))})
    put(tmp_path, {"x-validation-0.tar": sample_tar([1]), "preview.png": PNG})
    assert list(captions(tmp_path).values()) == [("two", "lines"), ("b",), (), ("d",)]
    assert list(captions(tmp_path / "x-validation-0.tar").values()) == [("image 1",)]


def test_a_tar_cut_anywhere_is_an_error(tmp_path):
    data = sample_tar(range(2))
    end = -(-len(data.rstrip(b"\0")) // 512) * 512
    for length in [*range(0, end + 1, 128), *range(1, end, 211)]:
        with pytest.raises(TigerError, match=r"x\.tar is cut short"):
            captions(put(tmp_path, {"x.tar": data[:length]}))


@pytest.mark.parametrize("tail", [sample_tar([5]), bytes(2**21)], ids=["joined", "unfinished download"])
def test_a_tar_that_goes_on_after_its_end_is_an_error(tmp_path, tail):
    with pytest.raises(TigerError, match="more after its end"):
        captions(put(tmp_path, {"x.tar": sample_tar([1]) + tail}))
