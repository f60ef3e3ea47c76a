import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.making import encoded, image, parquet_of, put
from tiger_gan import TigerError
from tiger_gan.pipeline.data.opening import open_with
from tiger_gan.pipeline.data.options import Options
from tiger_gan.pipeline.data.sources import open_source, parquet

A, B = "http://a.invalid/1.jpg?w=1,2;3", "HTTPS://b.invalid/2"
CLEAN = [(A, ('a "red" café, small',)), (B, ("blue; big",))]
TSV = f'{A}\ta "red" café, small\n{B}\tblue; big\n'
QUOTED = '"a ""red"" café, small"'


def rows(tmp_path, content, name="list", **options):
    source, _ = open_with(str(put(tmp_path, {name: content}) / name), Options(**options))
    found = list(source.rows())
    assert sum(part.count() for part in source.parts) == len(found)
    return [(row.source, row.fault or row.captions) for row in found]


@pytest.mark.parametrize(
    "content",
    [
        TSV,
        TSV.encode("utf-16"),
        TSV.encode("cp1252"),
        gzip.compress(TSV.encode()),
        f"```tsv\n{TSV}```\n",
        f'a "red" café, small\t{A}\nblue; big\t{B}',
        f"\ufeffMy list\t\r\n\t\r\n{A} \t{QUOTED}\t\r\n\r\n{B}\tblue; big\t\r\n",
        f"url\tcaption\n{TSV}url\tcaption\n",
        f'"{A}",{QUOTED}\r{B},blue; big\r',
        f'{QUOTED};"{A}"\n"blue; big";{B}\n',
        f'sep=;\r\nNo.;Alt Text;Image URL\r\n1;{QUOTED};"{A}"\r\n;;\r\n2;"blue; big";{B}',
        "\ufeff" + "\r\n\r\n".join(json.dumps({"URL": url, "caption": text[0]}) for url, text in CLEAN),
        parquet_of({"SIZE": [1, 2], "TEXT": [text[0] for _, text in CLEAN], "URL": [A, B]}),
    ],
    ids=[
        "cc12m",
        "utf-16",
        "cp1252",
        "gzip",
        "markdown",
        "cc3m",
        "excel tsv",
        "joined",
        "csv",
        "semicolons",
        "spreadsheet",
        "jsonl",
        "parquet",
    ],
)
def test_a_list_as_users_save_it_gives_the_clean_rows(tmp_path, content):
    assert rows(tmp_path, content) == CLEAN


TEXTS = st.lists(st.text('ab ,;"\n\r\\é', min_size=1).filter(str.strip), min_size=1, max_size=5)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(TEXTS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), st.sampled_from([1, -1]))
def test_any_caption_survives_a_csv_writer(tmp_path_factory, texts, separator, quoting, order):
    table, texts = io.StringIO(), [text.lstrip(" ") for text in texts]
    pairs = [("url", "caption"), *((f"{B}{n}", text) for n, text in enumerate(texts))]
    csv.writer(table, delimiter=separator, quoting=quoting).writerows(pair[::order] for pair in pairs)
    assert rows(tmp_path_factory.mktemp("csv"), table.getvalue()) == [(url, (text,)) for url, text in pairs[1:]]


def test_a_tsv_without_quoting_keeps_every_quote_and_row(tmp_path):
    texts = ['"Hello', 'world"', '"A title"', 'a 12" record', "line\u2028separator\x85", "<PERSON> NULL"]
    listing = "".join(f"{B}{n}\t{text}\n" for n, text in enumerate(texts))
    assert rows(tmp_path, listing) == [(f"{B}{n}", (text,)) for n, text in enumerate(texts)]


def test_odd_rows_are_kept_to_be_rejected(tmp_path):
    found = rows(tmp_path, f"no address\ttext\n{TSV}{A}\n{B}\tone\ttwo\n")
    assert found == [("no address", ("text",)), *CLEAN, (A, ()), (B, "malformed row")]
    assert rows(tmp_path, parquet_of({"url": [None, A], "text": ["x", None]})) == [("", ("x",)), (A, ())]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{B}\n{B},1.jpg\n{B}\n", "no header with the columns `url` and `text`"),
        (f"1\t{A}\tred\n", "Add a header"),
        (f"{B};red, small\n", "Add a header"),
        (f"url,one,two\n{B},red,blue\n", "--caption_column"),
        (f'url,text\n{B},"red\n{B},blue\n', "line 2, has a stray quote"),
        (b"PK\x03\x04....", "workbook"),
        (gzip.compress(TSV.encode() * 9999)[:-20], "cut short"),
        (parquet_of({"url": [A], "text": ["x"]})[:-9], "cut short"),
        ("x" * 2**21, "a line of over"),
        ("", "no header"),
    ],
    ids=range(10),
)
def test_an_unclear_list_gets_the_cause(tmp_path, content, cause):
    with pytest.raises(TigerError, match=cause):
        rows(tmp_path, content)


def test_the_captions_column_can_be_named(tmp_path):
    assert rows(tmp_path, f"url,text,Long One\n{B},red,blue\n", caption_column="long_one") == [(B, ("blue",))]


def test_parquet_with_images_comes_in_parts_and_by_split(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "PART_ROWS", 4)
    files = [encoded(image(n)) for n in range(9)]
    images = [{"bytes": data, "path": f"{n}.png"} for n, data in enumerate(files)] + [None]
    train = parquet_of({"image": images, "text": [[f"a {n}", "b"] for n in range(10)]}, row_group_size=2)
    test = parquet_of({"jpg": files[:1], "caption": ["held out"]})
    put(tmp_path, {"data/train-00000-of-00001.parquet": train, "data/test-00000-of-00001.parquet": test})
    source = open_source(str(put(tmp_path, {"README.md": "", "preview.png": files[0]})))
    assert (source.layout, source.split, [part.count() for part in source.parts]) == ("parquet", "train", [4, 4, 2])
    expected = [(data, (f"a {n}", "b")) for n, data in enumerate([*files, None])]
    assert [(row.image, row.captions) for row in source.rows()] == expected
    assert len({row.source for row in source.rows()}) == 10
    assert [row.captions for row in open_source(str(tmp_path), held_out=True).rows()] == [("held out",)]
