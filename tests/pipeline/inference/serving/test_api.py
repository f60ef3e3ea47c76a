import base64
import http.client
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest
from PIL import Image

from tests.making import put, refusal, wait_until
from tiger_gan import Tiger
from tiger_gan.pipeline.inference.sampler import NotFinite
from tiger_gan.pipeline.inference.serving import batching


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def opened(entry):
    return Image.open(io.BytesIO(base64.b64decode(entry.b64_json or entry.url.partition(",")[2])))


def distance(a, b):
    return np.abs(np.asarray(a).astype(int) - np.asarray(b)).max()


def test_openais_client_gets_the_librarys_images_from_the_newest_or_any_step(client, served, trained):
    def expected(step, *arguments):
        return Tiger.load(trained / f"checkpoints/{step:08d}").generate("a red bird", *arguments)

    def ask(extra, **options):
        return client.images.generate(prompt="a red bird", extra_body=extra, **options).data

    found = ask({"seed": 7, "truncation": 0.5}, n=2, model="dall-e-2", size="64x64", quality=None)
    assert distance(list(map(opened, found)), expected(3, 7, 2, 0.5)) <= 1
    assert opened(found[1]).text == {"prompt": "a red bird", "seed": "8", "step": "3", "truncation": "0.5"}
    assert distance(opened(ask({"seed": 7, "step": 0}, response_format="url")[0]), expected(0, 7)[0]) == 0
    served.go_on()
    (first,), (second,) = ask({}), ask({}, output_format="webp")
    assert distance(opened(first), expected(6, first.seed)[0]) == 0 < distance(opened(first), expected(3, first.seed))
    assert (opened(second).format, second.seed == first.seed) == ("WEBP", False)
    with pytest.raises(openai.NotFoundError, match="no checkpoint at step 0"):
        ask({"step": 0})
    put(served.run, {"checkpoints/00000003/checkpoint.json": "{"})
    with pytest.raises(openai.InternalServerError, match="That checkpoint is damaged"):
        ask({"step": 3})
    assert [model.id for model in client.models.list()] == ["<b>run"]
    assert "is cut" in client.images.generate(prompt="word " * 76).warning


def test_concurrent_requests_share_batches_and_each_gets_its_own_answer(client, served, monkeypatch):
    sizes, arrived, gate = [], [], threading.Event()

    def generate_batch(self, prompts, *rest, real=Tiger.generate_batch):
        sizes.append(len(prompts))
        gate.wait(60)
        if "bird 5" in prompts:
            raise NotFinite
        return real(self, prompts, *rest)

    def ask(n):
        extra = {"seed": n, "truncation": 0.5 if n % 4 == 0 else None}
        return opened(client.images.generate(prompt=f"bird {n}", extra_body=extra).data[0])

    model = Tiger.load(served.run)
    expected = [model.generate(f"bird {n}", n, 1, 0.5 if n % 4 == 0 else None)[0] for n in range(32)]
    monkeypatch.setattr(Tiger, "generate_batch", generate_batch)
    monkeypatch.setattr(batching.Batcher, "_check_room", lambda *_: arrived.append(1))
    with ThreadPoolExecutor(32) as pool:
        answers = [pool.submit(ask, n) for n in range(32)]
        wait_until(lambda: len(arrived) == 32)
        gate.set()
    assert "not finite" in str(answers.pop(5).exception())
    del expected[5]
    assert max(distance(answer.result(), image) for answer, image in zip(answers, expected, strict=True)) <= 1
    assert max(sizes) == batching.CPU_BATCH


def test_wrong_and_oversized_requests_are_refused(client, served, monkeypatch):
    def post(body, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=20)) as connection:
            connection.request("POST", "/v1/images/generations", body, {"Content-Type": "application/json", **headers})
            return (response := connection.getresponse()).status, response.read().decode()

    wrong = {"n": 11, "size": "1024x1024", "seed": -1, "truncation": float("nan"), "stream": True, "sed": 1}
    for key, value in [*wrong.items(), ("prompt", "a" * 2501), ("prompt", ""), ("prompt", "\ud800"), ("n", True)]:
        status, text = post(json.dumps({"prompt": "a", key: value}))
        assert (status, json.loads(text)["error"]["param"]) == (400, key)
    assert [post(body)[0] for body in ("{", "[]", "[" * 50_000, b"\xff", '{"prompt": "a", "\\ud800": 1}')] == [400] * 5
    assert post(None, **{"Content-Length": str(10**10)})[0] == 413  # before any of it has come
    assert post(iter([b" " * 70_000]))[0] == 413
    # What a page of another site could send.
    assert post('{"prompt": "a"}', **{"Content-Type": "text/plain"})[0] == 400
    assert post('{"prompt": "a"}', Host="other.example")[0] == 400
    monkeypatch.setattr(batching, "MAX_WAITING", 9)
    with pytest.raises(openai.RateLimitError):
        client.images.generate(prompt="a", n=10)
    assert len(client.images.generate(prompt="a", n=9).data) == 9
    assert "Change --port" in refusal("serve", served.run, "--port", served.port)
