"""Datasets as people have them, through `tiger shard`."""

import csv
import gzip
import io
import json
import os
import random
import tarfile
import tracemalloc
import unicodedata
import zipfile

import pyarrow
import pytest

from tests.making import contents, encoded, image, manifest, parquet_of, put, reasons, refusal, shard, stored, tar_of
from tiger_gan.pipeline.data.prompts import read_prompts
from tiger_gan.pipeline.data.shards import Shards
from tiger_gan.pipeline.data.sources import open_source, pairing

pytestmark = pytest.mark.usefixtures("no_ray")
JPG = [encoded(image(n), "JPEG") for n in range(24)]


def zip_of(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def arrow_of(columns):
    table = pyarrow.table(columns)
    with pyarrow.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 3)
    return file.getvalue()


def csv_of(rows, separator=","):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows(rows)
    return file.getvalue()


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def layouts(rng):
    """One random dataset with a test split, in every layout: its files, what to name as the source, and flags."""
    words = ["red", "café", "a, b", '"big"', "it’s", "12", "x;y", "[sic]"]  # noqa: RUF001
    data = [
        (f"{rng.choice(['é', 'v1.2_', 'a b', ''])}{n}", JPG[n], "test" if n % 4 == 0 else "train")
        for n in rng.sample(range(2, 24), 8)
    ] + [("t", JPG[0], "test"), ("u", JPG[1], "train")]
    texts = {n: [f"{' '.join(rng.choices(words, k=3))} one {i}" for i in range(rng.randint(1, 3))] for n, *_ in data}
    flat = {f"{n}.jpg": jpg for n, jpg, _ in data}
    below = {f"images/{name}": jpg for name, jpg in flat.items()}
    in_splits = {f"{split}/{n}.jpg": jpg for n, jpg, split in data}
    records = [{"file_name": f"{n}.jpg", "text": texts[n], "split": split} for n, _, split in data]
    long = [(f"{n}.jpg", text, split) for n, _, split in data for text in texts[n]]
    embedded = {"image": [{"bytes": jpg, "path": f"{n}.jpg"} for n, jpg, _ in data], "text": list(texts.values())}
    embedded["split"] = [split for *_, split in data]

    def beside(pattern, encoding="utf-8", form="NFC"):
        names = {n: unicodedata.normalize(form, pattern.format(split=split, n=n)) for n, _, split in data}
        return {names[n]: "\r\n".join(texts[n]).encode(encoding) for n in texts}

    def shuffled(files):
        return dict(rng.sample(list(files.items()), len(files)))

    def of(split):
        return [(n, jpg) for n, jpg, own in data if own == split]

    folder = in_splits | beside("{split}/{n}.txt")
    webdataset = {f"{n}.jpg": jpg for n, jpg, _ in data}
    webdataset |= {f"{n}.json": json.dumps({"long": texts[n], "split": split}) for n, _, split in data}
    karpathy = [
        {"filename": f"{n}.jpg", "split": split, "sentences": [{"raw": t} for t in texts[n]]} for n, _, split in data
    ]
    coco = {
        f"annotations/captions_{split}2014.json": json.dumps(
            {
                "images": [{"id": n, "file_name": f"{n}.jpg"} for n, _ in of(split)],
                "annotations": [{"image_id": n, "caption": text} for n, _ in of(split) for text in texts[n]],
            }
        )
        for split in ("train", "test")
    }
    lists = {f"Flickr.{split}Images.txt": "\n".join(f"{n}.jpg" for n, _ in of(split)) for split in ("train", "test")}
    tokens = "".join(f"{name}#{i}\t{text}\n" for i, (name, text, _) in enumerate(long))
    paths = {
        f"{split}.csv": csv_of([("filepath", "title"), *((f"images/{n}", t) for n, t, s in long if s == split)], "\t")
        for split in ("train", "test")
    }
    cells = [("raw", "split", "filename"), *((json.dumps(texts[n]), split, f"{n}.jpg") for n, _, split in data)]
    found = {
        "txt": (folder,),
        "windows-1252": (in_splits | beside("{split}/{n}.txt", "cp1252"),),
        "utf-16": (in_splits | beside("{split}/{n}.TXT", "utf-16"),),
        "macOS accents": (in_splits | beside("{split}/{n}.caption", form="NFD"),),
        "jpg.txt": (in_splits | beside("{split}/{n}.jpg.txt"),),
        "parallel folder": (in_splits | beside("text/class_1/{n}.txt"),),
        "split words in folders": ({f"seg_{name}": content for name, content in folder.items()},),
        "unsorted tar": ({"a.tar": tar_of(shuffled(folder))},),
        "tar.gz with a table": ({"a.tgz": gzip.compress(tar_of(flat | {"metadata.jsonl": jsonl(records)}))},),
        "tar with JSON fields": ({"a.tar": tar_of(shuffled(webdataset))}, "", "--caption_column", "long"),
        "zip": ({"a.zip": zip_of(shuffled(folder))}, "a.zip"),
        "zip beside metadata": ({"images.zip": zip_of(flat), "metadata.jsonl": jsonl(records)},),
        "metadata above images": (below | {"metadata.jsonl": jsonl(records)},),
        "split column": (flat | {"metadata.csv": csv_of([("file_name", "text", "split"), *long], ";")},),
        "Excel's Unicode text": (
            below | {"c.txt": csv_of([("image", "caption", "Set"), *long], "\t").encode("utf-16")},
        ),
        "JSON array": (below | {"data.json": json.dumps(records, indent=1)},),
        "JSON map": (
            flat | {"meta.json": json.dumps({n: {"caption": texts[n], "split": split} for n, _, split in data})},
        ),
        "Flickr8k": (below | lists | {"Flickr.token.txt": tokens},),
        "Flickr30k": (
            below | {"r.csv": csv_of([("image_name", "comment", "split"), *long], "|")},
            *("", "--captions", "r.csv", "--caption_column", "comment"),
        ),
        "lists in cells": (below | {"a.csv": csv_of(cells)}, "", "--captions", "a.csv", "--caption_column", "raw"),
        "Karpathy": (
            {f"val2014/{name}": jpg for name, jpg in flat.items()} | {"k.json": json.dumps({"images": karpathy})},
            *("", "--captions", "k.json"),
        ),
        "table of paths": (below | paths, "train.csv"),
        "a table for each split": (below | paths,),
        "coco": (coco | {name.replace("/", "2014/"): jpg for name, jpg in in_splits.items()},),
        "parquet": ({"train-0.parquet": parquet_of(embedded, row_group_size=4)},),
        "arrow": ({"train/data-0.arrow": arrow_of(embedded), "train/state.json": "{}", "dataset_dict.json": "{}"},),
    }
    return found, sorted(texts[n] for n, _ in of("train"))


@pytest.mark.parametrize("seed", range(3))
def test_one_random_dataset_gives_the_same_samples_in_every_layout(tmp_path, monkeypatch, seed):
    (found, expected), results = layouts(random.Random(seed)), {}
    for number, (layout, (files, *words)) in enumerate(found.items()):
        monkeypatch.chdir(put(tmp_path / f"in{number}", files))
        shards = Shards(str(shard("".join(words[:1]) or ".", tmp_path / f"out{number}", *words[1:])))
        results[layout] = sorted((s.captions, s.jpg) for s in shards.read(range(shards.samples)).values())
    assert [captions for captions, _ in results["txt"]] == expected
    assert [layout for layout, samples in results.items() if samples != results["txt"]] == []


def outcome(tmp_path, files, packing, *flags):
    """Each row's captions or reason, by its name within the folder or archive."""
    files = {"folder": files, "tar": {"a.tar": tar_of(files)}, "zip": {"a.zip": zip_of(files)}}[packing]
    out = shard(put(tmp_path / "in", files), tmp_path / "out", *flags)
    return {name.removeprefix(f"a.{packing}/"): value for name, value in [*stored(out), *reasons(out).items()]}


PROSE = "Here it is:\n\n**Subject**\nA rose."
ODD = {
    "prose.jpg": JPG[0],
    "prose.txt": PROSE.replace("\n", "\r\n") + "\r\n",
    "lines.jpg": JPG[1],
    "lines.txt": "one\ntwo\n",
    "s0.input.jpg": JPG[2],
    "s0.outputs.txt": "two parts",
    "img.1.jpg": JPG[3],
    "img.2.txt": "of another image",
    "s1.input.jpg": JPG[4],
    "s1.mask.png": JPG[5],
    "s1.txt": "whose?",
    "raw.cr2": b"raw",
    "deep.jpg": JPG[6],
    "deep.json": "[" * 2000 + "]" * 2000,
    "long.jpg": JPG[7],
    "long.txt": "a" * 60_000,
    "c.HEIC": None,
    "c.txt": "from a phone",
    "d.jfif": JPG[8],
    "d.txt": "from a browser",
    "README.txt": "no caption",
    "boxes.jpg": JPG[9],
    "labels/boxes.txt": "0 0.5 0.5 0.2 0.1",
    "__MACOSX/._prose.jpg": b"x",
}


@pytest.mark.parametrize("packing", ["folder", "tar", "zip"])
def test_every_file_that_looks_like_a_sample_is_one_or_has_its_reason(tmp_path, packing):
    import pillow_heif

    pillow_heif.from_pillow(image(20)).save(heic := io.BytesIO())
    found = outcome(tmp_path, ODD | {"c.HEIC": heic.getvalue()}, packing)
    assert {name.lower(): value for name, value in found.items()} == {
        "prose.jpg": [PROSE],
        "lines.jpg": ["one", "two"],
        "s0.input.jpg": ["two parts"],
        "img.1.jpg": "no caption",
        "img.2": "missing picture",
        "s1.input.jpg": "ambiguous caption",
        "s1.mask.png": "ambiguous caption",
        "raw.cr2": "unsupported format",
        "deep.jpg": "malformed row",
        "long.jpg": "caption too long",
        "c.heic": ["from a phone"],
        "d.jfif": ["from a browser"],
        "boxes.jpg": "no caption",
    }


def test_whole_captions_keeps_lines_together(tmp_path):
    assert outcome(tmp_path, {"a.jpg": JPG[0], "a.txt": "x\ny\n"}, "tar", "--whole_captions") == {"a.jpg": ["x\ny"]}


@pytest.mark.parametrize(
    "captions", [{"text/1.txt": "which?", "text/2.txt": "b"}, {"t.csv": "image,text\n1.jpg,which?\n2,b"}]
)
def test_a_name_that_fits_two_images_captions_neither(tmp_path, captions):
    found = outcome(tmp_path, {"cat/1.jpg": JPG[0], "dog/1.jpg": JPG[1], "dog/2.jpg": JPG[2]} | captions, "folder")
    assert found == {"cat/1.jpg": "ambiguous caption", "dog/1.jpg": "ambiguous caption", "dog/2.jpg": ["b"]}


def test_a_tar_may_repeat_a_name_and_hold_links(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, data in [("f.jpg", JPG[0]), ("f.txt", b"first"), ("f.jpg", JPG[1]), ("f.txt", b"second")]:
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
        for name in ("jpg", "txt"):
            link = tarfile.TarInfo(f"g.{name}")
            link.type, link.linkname = tarfile.LNKTYPE, f"f.{name}"
            tar.addfile(link)
    rows = [(row.image, *row.captions) for row in open_source(str(tmp_path)).rows()]
    assert rows == [(JPG[0], "first"), (JPG[1], "second"), (JPG[1], "second")]


def test_a_first_row_without_a_caption_and_a_dangling_link_are_rejections(tmp_path):
    table = jsonl([{"file_name": "0.jpg"}, *({"file_name": f"{n}.jpg", "text": "x"} for n in (1, 2))])
    os.symlink("nowhere", put(tmp_path / "in", {"0.jpg": JPG[0], "1.jpg": JPG[1], "metadata.jsonl": table}) / "2.jpg")
    assert reasons(shard(tmp_path / "in", tmp_path / "out")) == {"0.jpg": "no caption", "2.jpg": "missing picture"}


def pairs(*numbers, folder=""):
    return {name: c for n in numbers for name, c in {f"{folder}{n}.jpg": JPG[n], f"{folder}{n}.txt": f"x{n}"}.items()}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"train_station.tar": tar_of(pairs(0)), "test_tubes.tar": tar_of(pairs(1))}, "or `all`, with --split"),
        (pairs(0, folder="images/") | pairs(1, folder="test_images/"), "or `all`, with --split"),
        ({"0.jpg": JPG[0], "a.csv": "image,text\n0.jpg,a", "b.csv": "image,text\n0.jpg,b"}, "both have captions"),
        ({"0.jpg": JPG[0], "a.csv": "image,blurb,n\n0.jpg,a,1"}, "columns image, blurb, n. .*--caption_column"),
        ({"a.csv": "Image Path,raw_caption\nhttp://a.invalid/1,a"}, "columns Image Path, raw_caption"),
        ({"a.csv": "Where,text\nhttp://a.invalid/1,a,3"}, "first row has: Where, text. .*--url_column"),
        ({"a.json": "[" * 2000 + "]" * 2000}, "nested too deep"),
        (
            {"a.tar": tar_of(pairs(0) | {f"{n}.jpg": JPG[n] for n in range(1, 12)})},
            "collapsed: 1 of 12 .*11 no caption",
        ),
    ],
    ids=range(8),
)
def test_what_is_unclear_or_has_collapsed_is_refused_with_the_cause(tmp_path, files, cause):
    with pytest.raises(SystemExit, match=cause):
        shard(put(tmp_path / "in", files), tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()


def test_the_summary_names_the_layout_the_split_and_what_was_left_out(tmp_path, capsys):
    files = {f"{split}_{name}": content for split in ("train", "test") for name, content in pairs(0, 1).items()}
    out = shard(put(tmp_path / "in", files), tmp_path / "out")
    assert "as folder, split train. Left out: 2 rows of split test" in capsys.readouterr().err
    assert manifest(out)["left_out"] == {"rows of split test": 2}


def test_a_tar_of_test_images_among_others_is_left_out(tmp_path):
    files = {"0.tar": tar_of(pairs(0, folder="train/")), "1.tar": tar_of(pairs(1, folder="test/"))}
    assert reasons(shard(put(tmp_path / "in", files), tmp_path / "out")) == {"1.tar/test/1.jpg": "other split"}
    assert stored(shard(tmp_path / "in", tmp_path / "test", "--split", "test")) == [("1.tar/test/1.jpg", ["x1"])]
    assert "another source" in refusal("shard", tmp_path / "in", tmp_path / "out", "--size", 64, "--split", "test")


def test_a_tables_name_cannot_turn_a_test_folder_into_training_data(tmp_path):
    files = {"train/1.jpg": JPG[0], "test/2.jpg": JPG[1], "training_set.csv": "image,text\n1.jpg,a\n2.jpg,b\n"}
    assert outcome(tmp_path, files | {"logo.jpg": JPG[2]}, "folder") == {"train/1.jpg": ["a"], "logo.jpg": "no caption"}


def test_a_table_without_captions_still_gives_its_splits(tmp_path):
    table = json.dumps([{"image": "0.jpg", "split": "train"}, {"image": "1.jpg", "split": "test"}])
    assert outcome(tmp_path, pairs(0, 1) | {"splits.json": table}, "folder") == {"0.jpg": ["x0"]}


def test_a_tar_named_for_training_keeps_all_but_its_rows_marked_for_testing(tmp_path):
    marks = {"0.json": '{"split": "train"}', "1.json": '{"split": "test"}'}
    out = shard(put(tmp_path / "in", {"x-train.tar": tar_of(pairs(0, 1, 2) | marks)}), tmp_path / "out")
    assert reasons(out) == {"x-train.tar/1.jpg": "other split"}


def test_a_list_follows_its_split_column_and_its_named_url_column(web, tmp_path):
    table = f"Where,text,split\n{web.url}/1.jpg,a,train\n{web.url}/2.jpg,b,test\n"
    shard(put(tmp_path, {"a.csv": table}) / "a.csv", tmp_path / "out", "--url_column", "Where", "--allow_private")
    assert web.asked == ["/1.jpg"]


@pytest.mark.parametrize(
    "content", ['[{"id": 1, "prompt": "é"}, {"id": 2, "prompt": "b"}]', '["é", "b"]', '{"prompts": ["é", "b"]}']
)
def test_prompts_may_be_json(tmp_path, content):
    assert read_prompts(str(put(tmp_path, {"p.json": content.encode("utf-16")}) / "p.json")) == ["é", "b"]


def test_an_unsorted_tar_is_read_in_memory_for_its_index_alone(tmp_path):
    files = {f"{n}.jpg": bytes(50_000) for n in range(200)} | {f"{n}.txt": "a" for n in range(200)}
    source = open_source(str(put(tmp_path, {"a.tar": tar_of(files)})))
    tracemalloc.start()
    count, peak = sum(bool(row.captions) for row in source.rows()), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200
    assert peak < 2_500_000


def test_pairing_many_files_in_parallel_folders_is_not_quadratic():
    names = [f"{folder}/{n % 100}/{n // 100}.{kind}" for folder, kind in ("aj", "bt") for n in range(10_000)]
    found = pairing.pair([name.replace(".j", ".jpg").replace(".t", ".txt") for name in names])
    assert found.sidecars == {n: [10_000 + n] for n in range(10_000)}


@pytest.mark.parametrize("packed", [False, True])
def test_an_edit_of_the_same_size_is_noticed_and_a_mere_copy_is_not(tmp_path, packed):
    def write(files):
        put(tmp_path / "in", {"a.tar": tar_of({"filler": bytes(70_000)} | files)} if packed else files)

    write(files := pairs(0, 1))
    before = contents(out := shard(tmp_path / "in", tmp_path / "out"))
    write(files)
    assert contents(shard(tmp_path / "in", out)) == before
    write(files | ({"1.txt": "y1"} if packed else {"1.jpg": JPG[1][:-9] + bytes(7) + JPG[1][-2:]}))
    assert "source has changed" in refusal("shard", tmp_path / "in", out, "--size", 64)


def test_a_deleted_shard_is_noticed_and_can_be_made_again(tmp_path):
    before = contents(out := shard(put(tmp_path / "in", pairs(0)), tmp_path / "out"))
    (out / "000000.tar").unlink()
    assert "000000.tar or its index is missing" in refusal("shard", tmp_path / "in", out, "--size", 64)
    (out / "manifest.json").unlink()
    assert contents(shard(tmp_path / "in", out)) == before


def test_shards_of_the_first_release_are_kept_though_their_source_now_reads_differently(tmp_path):
    """That release did not see `.jfif`, and wrote no `reader` into its plan."""
    out = shard(put(tmp_path / "in", pairs(0, 1)), tmp_path / "out")
    put(tmp_path / "in", {"2.jfif": JPG[2], "2.txt": "x2"})
    assert "another source" in refusal("shard", tmp_path / "in", out, "--size", 64)
    before = contents(put(out, {"index/plan.json": '{"format": 1, "shards": ["000000"]}'}))
    assert contents(shard(tmp_path / "in", out)) == before
    other = put(tmp_path / "other", pairs(0, 1) | {"1.jpg": JPG[9]})
    assert "another source" in refusal("shard", other, out, "--size", 64)
    assert "another source" in refusal("shard", tmp_path / "in", out, "--size", 64, "--where", "width > 1")
