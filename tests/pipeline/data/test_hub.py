import json

import pytest

from tests.making import encoded, image, manifest, refusal, sample_tar, shard, stored
from tests.web import serving
from tiger_gan.pipeline.data.options import Options
from tiger_gan.pipeline.data.plan import plan
from tiger_gan.pipeline.storage import streams

pytestmark = pytest.mark.usefixtures("no_ray")
FILES = {f"data/x-train-{i}.tar": sample_tar([i]) for i in range(3)} | {"data/x-test-0.tar": sample_tar([9])}
FILES |= {"photos/a b.png": encoded(image(5)), "photos/a b.txt": b"a photo"}


@pytest.fixture
def hub(web, monkeypatch):
    """A gated repository, listed in pages of three, whose files are on another host."""
    monkeypatch.setenv("HF_ENDPOINT", web.url)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    web.tokens_elsewhere = []

    def gated(body=b"", status=200, **headers):
        allowed = lambda request: request.headers.get("Authorization") == "Bearer hf_secret"  # noqa: E731
        return lambda request: request.answer(body, status, headers) if allowed(request) else request.answer(b"", 401)

    def stored_file(data):
        return lambda request: (web.tokens_elsewhere.append(request.headers.get("Authorization")), request.answer(data))

    with serving("127.0.0.2") as store:
        web.pages["/api/datasets/me/set/revision/main"] = gated(b'{"sha": "c0ffee"}')
        for folder in ("", "/data", "/photos"):
            names = [name for name in FILES if f"/{name}".startswith(folder)]
            entries = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": name} for name in names]
            page = f"/api/datasets/me/set/tree/c0ffee{folder}?recursive=true"
            web.pages[page] = gated(json.dumps(entries[:3]).encode(), Link=f'<{web.url}{page}&cursor=3>; rel="next"')
            web.pages[f"{page}&cursor=3"] = gated(json.dumps(entries[3:]).encode())
        for number, (name, data) in enumerate(FILES.items()):
            web.pages[f"/datasets/me/set/resolve/c0ffee/{name.replace(' ', '%20')}"] = gated(
                b"", 307, Location=f"/c/{number}"
            )
            web.pages[f"/c/{number}"] = gated(b"", 302, Location=f"{store.url}/{number}")
            store.pages[f"/{number}"] = stored_file(data)
        yield web


def test_a_dataset_on_the_hub_is_read_with_the_token_sent_to_the_hub_alone(hub, tmp_path, monkeypatch):
    out = shard("hf://datasets/me/set/data", tmp_path / "tars")
    assert ([captions for _, captions in stored(out)], manifest(out)["split"]) == (
        [[f"image {i}"] for i in range(3)],
        "train",
    )
    assert stored(shard("hf://datasets/me/set@main/photos", tmp_path / "photos")) == [("a b.png", ["a photo"])]
    assert set(hub.tokens_elsewhere) == {None}
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    assert "set HF_TOKEN" in refusal("shard", "hf://datasets/me/set", tmp_path / "out")


@pytest.mark.parametrize(
    "source", ["hf://datasets/me/set/data/*train*", "{}/datasets/me/set/resolve/main/data/x-train-{{0..2}}.tar"]
)
def test_planning_asks_for_no_file(hub, tmp_path, source):
    assert len(plan(source.format(hub.url), str(tmp_path), Options()).digests) == 3
    assert [path.split("/")[1] for path in hub.asked] == ["api"] * 3


@pytest.mark.parametrize("header", [{"Retry-After": 40}, {"RateLimit": '"resolvers";r=0;t=40'}])
def test_a_rate_limit_is_waited_out(web, monkeypatch, header):
    waits = []
    monkeypatch.setattr(streams, "PAUSE_SECONDS", 1)
    monkeypatch.setattr(streams.time, "sleep", waits.append)
    web.pages["/a"] = lambda request: request.answer(b"data") if sum(waits) >= 280 else request.answer(b"", 429, header)
    assert (streams.read(f"{web.url}/a"), len(web.asked)) == (b"data", 8)
