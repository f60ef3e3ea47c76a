"""Inputs that could take all the memory or time there is are refused in a line."""

import json

import pytest

from tests.making import put, refusal, tiger
from tiger_gan import TigerError
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.storage.secrets import redacted

EXPANDING = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(15))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("seed: " + "[" * 600 + "]" * 600, [], "nested too deeply"),
        ("train: &a {steps: *a}", [], "nested too deeply"),
        (EXPANDING, [], "too large"),
        ("train: {steps: 2024-01-02}", [], "train.steps.*integer"),
        ("train: {steps: 2024-13-45}", [], "not valid YAML"),
        ("2024-01-02: 1", [], "not valid YAML"),
        ("seed: 0", ["--model.width=100000"], "model.width"),
        ("seed: 0", ["--train.batch_size=1000000000"], "train.batch_size"),
        ("seed: 0", ["--train.decay=linear"], "set decay_steps"),
    ],
    ids=range(9),
)
def test_a_config_is_refused(tmp_path, text, flags, message):
    with pytest.raises(TigerError, match=message):
        load_config(put(tmp_path, {"c.yaml": text}) / "c.yaml", flags)


def test_a_billion_images_are_refused(tmp_path):
    for grid in ([], ["--grid"]):
        assert "Ask for fewer" in refusal("generate", tmp_path, "a bird", "--out", tmp_path, "--count", 10**9, *grid)


def test_an_export_with_an_unknown_setting_names_it(trained, tmp_path):
    tiger("export", trained, tmp_path)
    record = json.loads((tmp_path / "config.json").read_text())
    record["config"]["model"]["novel"] = 1
    put(tmp_path, {"config.json": json.dumps(record)})
    assert "cannot use the setting model.novel" in refusal("generate", tmp_path, "a bird", "--out", tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at postgresql+psycopg2://me:p@ss@host:5432/db.", "at postgresql+psycopg2://***@host:5432/db."),
        ("mysql://me:a/b@host/db", "mysql://***@host/db"),
        ("https://host/a.tar?X-Amz-Signature=abc&v=1&token=x", "https://host/a.tar?X-Amz-Signature=***&v=1&token=***"),
        ("mysql://me:12/b@host/db http://me:/a@host", "mysql://***@host/db http://***@host"),
        (
            "'http://host/a;jwt=x;y#z' http://host?hmac=a'b&keyid=c",
            "'http://host/a;jwt=***' http://host?hmac=***&keyid=***",
        ),
        ("mysql://host/db?user=me@corp&password=a@b", "mysql://host/db?user=me@corp&password=***"),
        ("http://me:a&key=b@host http://host?token=a@b", "http://*** http://***"),
        ("host=db password=a'b failed", "host=db password=*** failed"),
        ("s3://bucket/a@b https://host/a@2x.png?w=1", "s3://bucket/a@b https://host/a@2x.png?w=1"),
        ("http://host:80/a@b and models:/m@best", "http://host:80/a@b and models:/m@best"),
    ],
)
def test_credentials_are_hidden_and_nothing_else_is(text, expected):
    assert redacted(text) == expected


def test_an_address_by_itself_may_have_spaces_in_its_credentials():
    assert redacted("http://my name:a b@host/x y?auth=c d'&v=1", whole=True) == "http://***@host/x y?auth=***&v=1"
