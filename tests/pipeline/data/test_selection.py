import json

import pytest

from tests.making import SHORT, encoded, image, image_folder, manifest, put, reasons, refusal, shard, stored
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.holding import held_out_share
from tiger_gan.pipeline.data.options import Options
from tiger_gan.pipeline.data.plan import plan
from tiger_gan.pipeline.data.sharding import shard as write
from tiger_gan.pipeline.jobs.preflight import Inputs, Preflight
from tiger_gan.pipeline.runs.run import Run

SIZES = {"a": (96, 72), "b": (200, 100), "c": (100, 200)}
FILES = {f"{name}.png": encoded(image(n, size)) for n, (name, size) in enumerate(SIZES.items())}
TABLE = "file_name,text,Aesthetic Score,lang,nsfw,code\n"
TABLE += "a.png,x,10,en,False,007\nb.png,y,4.5,de,True,7\nc.png,z,,en,False,n/a\n"


@pytest.fixture
def source(tmp_path):
    return put(tmp_path / "in", FILES | {"metadata.csv": TABLE})


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("aesthetic_score > 5", "a"),
        ("\"Aesthetic Score\" < 5 or lang == 'fr'", "b"),
        ("lang = 'en' AND height >= 100", "c"),
        ("width > height", "ab"),
        ("not nsfw", "ac"),
        ("code = '007'", "a"),
        ("caption LIKE 'y%'", "b"),
    ],
)
def test_where_keeps_the_rows_that_meet_it(source, tmp_path, condition, kept):
    out = shard(source, tmp_path / "out", "--where", condition)
    assert reasons(out) == {f"{name}.png": "filtered" for name in SIZES if name not in kept}
    assert "another source" in refusal("shard", source, out, "--size", 64)


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("score > 5", "names `score`.* aestheticscore, lang"),
        ('lang = "en"', "single quotes"),
        ("code > 5", "as a number, and a row has 'n/a'"),
        ("64 < width < 100", "cannot chain"),
        ("__import__('os').mkdir('ran')", "not an SQL condition"),
        ("(WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n FROM t) SELECT max(n) FROM t)", "not an SQL condition"),
        ("width > 9000", "No row meets --where"),
    ],
)
def test_a_condition_that_would_mislead_is_refused(source, tmp_path, condition, cause):
    with pytest.raises(SystemExit, match=cause):
        shard(source, tmp_path / "out", "--where", condition)


def test_a_filtered_link_is_not_fetched(web, tmp_path):
    table = f"url,text,WIDTH\n{web.url}/1.jpg,a,600\n{web.url}/2.jpg,b,100\n"
    shard(put(tmp_path, {"a.csv": table}) / "a.csv", tmp_path / "out", "--where", "width > 500", "--allow_private")
    assert web.asked == ["/1.jpg"]


def test_a_template_captions_what_has_no_caption_or_rewrites_what_has(tmp_path):
    files = {"10_red_rose/a.png": FILES["a.png"], "b.png": FILES["b.png"], "c.png": FILES["c.png"], "c.txt": "{own}"}
    source = put(tmp_path / "tulip", files)
    found = dict(stored(shard(source, tmp_path / "1", "--caption_template", "a photo of {folder}")))
    assert found == {"10_red_rose/a.png": ["a photo of red rose"], "b.png": ["a photo of tulip"], "c.png": ["{own}"]}
    assert stored(shard(source, tmp_path / "2", "--caption_template", "art: {caption}")) == [("c.png", ["art: {own}"])]
    assert "names `folder.__class__`" in refusal(
        "shard", source, tmp_path / "3", "--caption_template", "{folder.__class__}"
    )


def test_the_held_out_share_is_what_sharding_leaves_out_with_all_copies_of_an_image(tmp_path):
    for copy in "ab":
        image_folder(tmp_path / "in" / copy, 20)
    table = "".join(json.dumps({"key": f"{c}/{n}", "text": f"new {n}"}) + "\n" for c in "ab" for n in range(20))
    options = Options(size=64, hold_out=0.3, captions=str(put(tmp_path, {"t.jsonl": table}) / "t.jsonl"))
    write(plan(str(tmp_path / "in"), str(tmp_path / "out"), options))
    held = {row.source: row.captions[0] for row in held_out_share(str(tmp_path / "in"), options).rows()}
    assert reasons(tmp_path / "out") == dict.fromkeys(held, "held out")
    assert 4 <= len(held) == 40 - manifest(tmp_path / "out")["samples"] <= 24
    trained = {captions[0] for _, captions in stored(tmp_path / "out")}
    assert trained ^ set(held.values()) == {f"new {n}" for n in range(20)}


def test_a_job_scores_on_its_held_out_share(images, tmp_path):
    inputs = Inputs(source=str(images), options=Options(hold_out=0.25))
    job = Preflight(load_config("tiny"), Run(str(tmp_path / "run")), inputs, on_ray=False)
    job.checks()["source"](), job.checks()["eval source"]()
    assert write(job.sharding)["rejected"] == {"held out": len(list(job.reference.rows()))}
    assert "not both" in refusal(
        "pretrain", *SHORT, "--source", images, "--eval_source", images, "--hold_out", 0.1, "--run", tmp_path
    )
