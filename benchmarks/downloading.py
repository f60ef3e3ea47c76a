"""`tiger shard` beside img2dataset: the same URLs from one loopback server, to 256 px at JPEG quality 95.

    python benchmarks/downloading.py FOLDER_OF_JPEGS ROWS --img2dataset PATH

Each whole command is charged the CPU time of all its processes, Ray's too, which are sampled ten times a second.
They take turns, since a machine's speed drifts, and the turn with the median ratio is reported.
"""

import argparse
import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from aiohttp import web


def serve(files: list[bytes]) -> int:
    async def image(request: web.Request) -> web.Response:
        return web.Response(body=files[int(request.match_info["number"]) % len(files)], content_type="image/jpeg")

    app, listener = web.Application(), socket.create_server(("127.0.0.1", 0), backlog=1024)
    app.router.add_get("/{number}.jpg", image)
    options = {"sock": listener, "handle_signals": False, "print": None, "loop": asyncio.new_event_loop()}
    threading.Thread(target=web.run_app, args=[app], kwargs=options, daemon=True).start()
    return listener.getsockname()[1]


def timed(command: list[object], rows: int) -> dict[str, float]:
    environment = {**os.environ, "NO_ALBUMENTATIONS_UPDATE": "1"}
    job = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
    spent = {}
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for process in [job, *job.children(recursive=True)]:
                spent[process.pid] = sum(process.cpu_times()[:2])
        time.sleep(0.1)
    assert job.returncode == 0, command
    return {"pictures_per_cpu_second": round(rows / sum(spent.values()), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("rows", type=int)
    parser.add_argument("--img2dataset", required=True)
    parser.add_argument("--turns", type=int, default=3)
    args, cores = parser.parse_args(), os.cpu_count() or 1
    port = serve([path.read_bytes() for path in sorted(args.images.glob("*.jpg"))])
    with tempfile.TemporaryDirectory() as folder:
        listing, ours, theirs = (Path(folder, name) for name in ("list.tsv", "ours", "theirs"))
        lines = (f"http://127.0.0.1:{port}/{n}.jpg\tthe image with the number {n}\n" for n in range(args.rows))
        listing.write_text("url\tcaption\n" + "".join(lines))
        flags = (
            "--input_format tsv --caption_col caption --output_format webdataset --image_size 256 --encode_quality 95"
        )
        flags += f" --resize_mode keep_ratio --processes_count {cores} --thread_count 8"
        flags += f" --number_sample_per_shard {min(5000, -(-args.rows // cores))}"
        peer_command = [args.img2dataset, "--url_list", listing, "--output_folder", theirs, *flags.split()]
        command = [Path(sys.executable).with_name("tiger"), "shard", listing, ours, "--allow_private"]
        turns = []
        for _ in range(args.turns):
            peer, tiger = timed(peer_command, args.rows), timed(command, args.rows)
            assert json.loads((ours / "manifest.json").read_text())["samples"] == args.rows
            assert sum(json.loads(path.read_text())["successes"] for path in theirs.glob("*_stats.json")) == args.rows
            turns.append((round(tiger["pictures_per_cpu_second"] / peer["pictures_per_cpu_second"], 2), tiger, peer))
            shutil.rmtree(ours)
            shutil.rmtree(theirs)
    ratio, tiger, peer = sorted(turns, key=lambda turn: turn[0])[args.turns // 2]
    print(json.dumps({"tiger": tiger, "img2dataset": peer, "ratio": ratio, "ratios": [turn[0] for turn in turns]}))


if __name__ == "__main__":
    main()
