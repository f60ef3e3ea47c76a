"""How soon `tiger serve` answers a keystroke, and its rate under concurrent clients against the library's own.

python benchmarks/serving.py MODEL
"""

import argparse
import base64
import http.client
import io
import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from tiger_gan.pipeline.jobs.api import set_environment_defaults

TYPED = "this flower has long purple petals and a yellow centre"
COLOURS, PARTS = ("red", "white", "pale pink", "yellow", "deep blue"), ("petals", "leaves", "thin stamens")
ROUNDS = 3  # the library and the server take turns, so that both meet the same machine


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def ask(port: int, jobs: list[tuple[str, int]]) -> list[tuple[float, str]]:
    """One client. Returns each request's seconds and its PNG in base64."""

    def one(prompt: str, seed: int) -> str:
        body = json.dumps({"prompt": prompt, "seed": seed})
        connection.request("POST", "/v1/images/generations", body, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())["data"][0]["b64_json"]

    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        return [timed(partial(one, *job)) for job in jobs]


def measure(model: str, port: int, clients: int, requests: int) -> dict[str, Any]:
    from tiger_gan import Tiger

    tiger, count = Tiger.load(model), clients * requests
    prompts = [f"flower {n} has {COLOURS[n % 5]} {PARTS[n % 3]} and a {COLOURS[n % 4]} centre" for n in range(count)]
    tiger.generate(prompts[:2])
    ask(port, [("warm", 0)] * 2)
    keystrokes = [1000 * seconds for seconds, _ in ask(port, [(TYPED[: n + 1], 0) for n in range(len(TYPED))])]
    library, served, differences = [], [], []
    for seed in range(ROUNDS):
        seconds, expected = timed(partial(tiger.generate, prompts, seed))
        library.append(count / seconds)
        shares = [[(prompt, seed) for prompt in prompts[at : at + requests]] for at in range(0, count, requests)]
        with ThreadPoolExecutor(clients) as pool:
            began = time.perf_counter()
            answers = [png for share in pool.map(partial(ask, port), shares) for _, png in share]
            served.append(count / (time.perf_counter() - began))
        found = [np.asarray(Image.open(io.BytesIO(base64.b64decode(png))), int) for png in answers]
        differences += [int(abs(a - np.asarray(b)).max()) for a, b in zip(found, expected, strict=True)]
    return {
        "keystroke_ms": {f"p{share}": round(np.percentile(keystrokes, share), 1) for share in (50, 95, 100)},
        "library_images_per_second": round(np.median(library), 1),
        "served_images_per_second": round(np.median(served), 1),
        "served_over_library": round(np.median(served) / np.median(library), 2),
        "clients": clients,
        "answers": len(differences),
        "answers_within_one_level": sum(difference <= 1 for difference in differences),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=4, help="of each client, in each round")
    args = parser.parse_args()
    set_environment_defaults()  # as the server does
    command = [sys.executable, "-m", "tiger_gan", "serve", args.model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not (line := server.stdout.readline()):
                sys.exit("The server did not start.")
            print(json.dumps(measure(args.model, int(line.rpartition(":")[2]), args.clients, args.requests), indent=1))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
