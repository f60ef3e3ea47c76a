"""Measures what a run's metrics cost on S3: the bytes uploaded, and the time that resuming spends on them.

    python benchmarks/history.py s3://BUCKET/PREFIX

It writes the history of a `cc12m` run, and then one ten times as long, as training does but without the weights. Bytes
are counted for every upload. Only the uploads that a kill would leave behind are sent, so that it takes minutes.
"""

import json
import random
import sys
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from tiger_gan.pipeline import storage
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.runs.history import History, history_until
from tiger_gan.pipeline.runs.run import Run

METRICS = 22  # in each of that recipe's records


def measure(root: str, times: int) -> dict[str, float]:
    config, run, traffic, objects = load_config("cc12m"), Run(f"{root}/{times}"), Counter(), {}
    history = History(run, None)

    def count(path: str, data: bytes) -> None:
        traffic.update(uploads=1, uploaded_bytes=len(data))
        objects[path] = data

    def forget(folder: str) -> None:
        for path in [path for path in objects if path.startswith(f"{folder}/")]:
            del objects[path]

    with mock.patch.multiple(storage, write=count, remove=forget):
        for step in range(config.train.log_every, times * config.train.steps, config.train.log_every):
            history.append({"step": step, **{f"group/metric{n}": random.random() for n in range(METRICS)}})
            if step % config.checkpoint.every == 0:
                checkpoint = SimpleNamespace(step=step, record={"history": history.seal(step)})
    for path, data in objects.items():
        storage.write(path, data)
    seconds = {}
    for after in ("kill", "stop"):  # resuming joins the parts, as a job that stops does
        began, spent = time.perf_counter(), time.process_time()
        assert len(history_until(run, checkpoint)) == checkpoint.record["history"]["bytes"]
        History(run, checkpoint)
        seconds[f"seconds_to_resume_after_a_{after}"] = round(time.perf_counter() - began, 2)
        seconds[f"cpu_seconds_to_resume_after_a_{after}"] = round(time.process_time() - spent, 2)
    storage.remove(run.root)
    return {"times": times, "history_bytes": history.size, **traffic, **seconds}


if __name__ == "__main__":
    for times in (1, 10):
        print(json.dumps(measure(sys.argv[1], times)), flush=True)
