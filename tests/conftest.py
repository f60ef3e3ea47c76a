import gc
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")
for name in (
    "RAY_ADDRESS",
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
):  # a test must never reach the user's own servers
    os.environ.pop(name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the package anew
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent / "site"), os.getenv("PYTHONPATH")]))
os.environ["TIGER_CACHE"] = (CACHE := tempfile.TemporaryDirectory(prefix="tiger-test-")).name
torch.set_num_threads(1)  # tests run side by side, and threads that spin for a busy core are ten times slower
os.environ["OMP_NUM_THREADS"] = "1"
if not os.environ.get("TIGER_TEST_GPU"):  # the pipeline's tests hold runs to be equal bit for bit, as on a CPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("tests.checks", "tests.making")
pytest_plugins = ["tests.servers", "tests.shortcuts"]


def pytest_collection_modifyitems(config, items):
    """Each process gets a consecutive share of the tests. The long ones are dealt to the start of every share.

    Those that use the process's private Ray stay together, so that it starts once.
    """
    shares = getattr(config, "workerinput", {}).get("workercount", 1)
    long, on_ray = ([item for item in items if item.get_closest_marker(name)] for name in ("long", "ray"))
    moved = {*long, *on_ray}
    items[:], total = [item for item in items if item not in moved], len(items)
    for share in range(shares):
        start = -(-total * share // shares)
        items[start:start] = long[share::shares] + (on_ray if share == shares - 1 else [])
    gc.freeze()  # what has been imported need not be searched at each collection
    gc.set_threshold(50_000)  # this process lives long, and its garbage holds networks


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    """An idle Ray takes a twentieth of a core."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized() and nextitem and not nextitem.get_closest_marker("ray"):
        ray.shutdown()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """An image folder with 40 training and 10 test images."""
    from tests.making import image_folder

    root = tmp_path_factory.mktemp("pictures")
    image_folder(root / "train", 40)
    image_folder(root / "test", 10, first=40)
    return root


@pytest.fixture(scope="session")
def shards(images, tmp_path_factory):
    from tests.making import shard

    return shard(images, tmp_path_factory.mktemp("shards"))


@pytest.fixture(scope="session")
def trained(shards, tmp_path_factory):
    """A finished run of `tiny`, with checkpoints at steps 0, 3 and 6. Copy it before changing it."""
    from tests.making import SHORT, tiger

    run = tmp_path_factory.mktemp("trained") / "run"
    tiger("train", *SHORT, "--data", shards, "--run", run)
    return run


@pytest.fixture
def quick_compile(monkeypatch):
    """Traces as on a GPU, but builds no C++, which takes minutes."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.fixture
def web(monkeypatch):
    from tests.web import serving

    monkeypatch.setattr("tiger_gan.pipeline.data.download.PAUSES", (0.01, 0.01))
    monkeypatch.setattr("tiger_gan.pipeline.storage.streams.PAUSE_SECONDS", 0)
    with serving() as server:
        yield server
