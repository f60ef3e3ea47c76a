"""Time and memory at CC12M's size and beyond, each in a process of its own.

python benchmarks/scale.py plan ROWS [tsv|csv|jsonl|parquet]    # a generated list, with rows as long as CC12M's
python benchmarks/scale.py tar SAMPLES                          # a shuffled tar, of 4 kB images and their captions
python benchmarks/scale.py load SHARDS SAMPLES [RANKS]          # the first of SHARDS, linked until it is SAMPLES
"""

import io
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from itertools import islice
from pathlib import Path

URL = "https://pictures{host}.invalid/uploads/2020/02/4299171_1084315168394315_5679468444939188806_n-{n}.jpg?w=1024"
TEXT = "A {n} cm long red and blue train leaves a small station on a sunny day, while <PERSON> waits on the platform."
LINES = {"tsv": f"{URL}\t{TEXT}\n", "csv": f'{URL},"{TEXT}"\n', "jsonl": f'{{{{"url": "{URL}", "text": "{TEXT}"}}}}\n'}


def make_plan(folder: Path, rows: str, kind: str = "tsv") -> list[str]:
    path = folder / "list"
    with path.open("w") as file:
        line = LINES.get(kind, LINES["tsv"])
        file.writelines(line.format(host=n % 9973, n=n) for n in range(int(rows)))
    if kind == "parquet":
        from pyarrow import csv, parquet

        batches = csv.open_csv(path, csv.ReadOptions(column_names=["url", "text"]), csv.ParseOptions(delimiter="\t"))
        parquet.write_table(batches.read_all(), path := folder / "list.parquet")
    return [str(path), str(folder / "out")]


def make_tar(folder: Path, samples: str) -> list[str]:
    names = [f"photos/{n}.{kind}" for n in range(int(samples)) for kind in ("jpg", "txt")]
    random.Random(0).shuffle(names)
    with tarfile.open(folder / "photos.tar", "w") as tar:
        for name in names:
            data = bytes(4000) if name.endswith("jpg") else TEXT.encode()
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return [str(folder / "photos.tar")]


def make_load(folder: Path, shards: str, samples: str, ranks: str = "1") -> list[str]:
    manifest = json.loads(Path(shards, "manifest.json").read_text())
    first = manifest["shards"][0]
    manifest["shards"] = [{**first, "name": f"{i:06d}"} for i in range(int(samples) // first["samples"])]
    manifest["samples"] = first["samples"] * len(manifest["shards"])
    (folder / "index").mkdir()
    for entry in manifest["shards"]:
        for form in ("{}.tar", "index/{}.idx"):
            (folder / form.format(entry["name"])).symlink_to(Path(shards, form.format(first["name"])).resolve())
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return [str(folder), ranks]


def peak_gigabytes() -> float:
    return round(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9, 2)


def time_plan(source: str, out: str) -> dict[str, float]:
    began = time.perf_counter()
    from tiger_gan.pipeline.data.options import Options
    from tiger_gan.pipeline.data.plan import plan

    shards = len(plan(source, out, Options()).digests)
    return {"shards": shards, "seconds": round(time.perf_counter() - began, 1), "gigabytes": peak_gigabytes()}


def time_tar(path: str) -> dict[str, float]:
    from tiger_gan.pipeline.data.sources import open_source

    imports, began = peak_gigabytes(), time.process_time()
    paired = sum(bool(row.image and row.captions) for row in open_source(path).rows())
    seconds = round(time.process_time() - began, 1)
    return {"paired": paired, "cpu_seconds": seconds, "gigabytes": peak_gigabytes(), "gigabytes_of_imports": imports}


def time_load(root: str, ranks: str) -> dict[str, float]:
    from tiger_gan.pipeline.config.recipes import load_config
    from tiger_gan.pipeline.data.loader import batches
    from tiger_gan.pipeline.data.shards import Shards

    imports, began, shards = peak_gigabytes(), time.perf_counter(), Shards(root)
    shards.check_files()
    loader = batches(shards, load_config("cc12m"), 600_000, int(ranks) - 1, int(ranks))
    next(loader)
    first = {"seconds_to_first_batch": round(time.perf_counter() - began, 2), "gigabytes_then": peak_gigabytes()}
    sum(1 for _ in islice(loader, 40))
    return {**first, "gigabytes_after_40_more": peak_gigabytes(), "gigabytes_of_imports": imports}


if __name__ == "__main__":
    make, measure = {"plan": (make_plan, time_plan), "tar": (make_tar, time_tar), "load": (make_load, time_load)}[
        sys.argv[1]
    ]
    if "MEASURING" in os.environ:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, *sys.argv[:2], *make(Path(scratch), *sys.argv[2:])]
            subprocess.run(command, check=True, env={**os.environ, "MEASURING": "1"})
