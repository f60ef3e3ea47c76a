import hashlib
import re
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
from safetensors.torch import save

from tests.forking import exit_codes, fork, fork_launched
from tests.making import SHORT, contents, encoded, image, put, refusal, run_process, tar_of, tiger
from tests.servers import free_ports
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.jobs import doctor, probes
from tiger_gan.pipeline.jobs.findings import Finding
from tiger_gan.pipeline.storage import lease


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(probes, "LOADER_SECONDS", 0.05)


@pytest.fixture
def line(capsys):
    """The report's last line for a check."""
    printed = []

    def find(name):
        printed.extend(capsys.readouterr().out.splitlines())
        return [text for text in printed if text[6:23].strip() == name][-1]

    return find


def test_a_sound_job_passes_and_nothing_is_left(shards, tmp_path, line):
    tiger("doctor", *SHORT, "--data", shards, "--run", tmp_path / "runs/first")
    assert re.match(r"ok .* [1-9][\d,]* images/s", line("loader"))
    for name in ("source", "devices", "storage", "weights", "MLflow"):
        assert line(name).startswith("ok")
    assert not list(tmp_path.iterdir())


def test_a_run_is_left_as_it_is_and_held_to_its_config(trained, shards, tmp_path, line):
    run = shutil.copytree(trained, tmp_path / "run")
    command, before = ("doctor", *SHORT, "--data", shards, "--run", run), contents(run)
    tiger(*command)
    assert "resumes from step 6" in line("run")
    assert "failed: run" in refusal(*command, "--seed", 1)
    assert "seed is 0 there and 1 here" in line("run")
    assert contents(run) == before


def test_a_run_that_a_job_holds_fails(tmp_path, monkeypatch, line):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    with lease.leased(str(tmp_path)):
        refusal("doctor", *SHORT, "--run", tmp_path)
    assert "Another job is using" in line("run folder")


def test_every_failure_is_listed_with_no_password(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    files = put(tmp_path, {"file": "", "0.tar": tar_of({"0.jpg": encoded(image(0), "JPEG")})})
    flags = ["--source", files / "0.tar", "--train.steps", 10**7, "--towers.dino.size", 70]
    flags += ["--tracking.uri", f"http://me:secret@127.0.0.1:{free_ports(1)[0]}"]
    assert "failed: devices, images, GPUs, weights, MLflow." in refusal("doctor", *SHORT, *flags)
    assert "run folder" in refusal("doctor", *SHORT, "--run", files / "file/run")
    report = capsys.readouterr().out
    assert "(no caption)" in report
    assert "://***@127.0.0.1" in report
    assert "secret" not in report


def test_too_few_held_out_captions_for_r_precision_fail(shards, images, line):
    scoring = ("--eval.metrics", "r_precision", "--eval.retrieval.name", "deep-toy-clip.random")
    refusal("doctor", *SHORT, "--data", shards, "--eval_source", images, *scoring)
    assert line("scoring").startswith("FAIL")
    assert "Score more samples" in line("scoring")


def test_a_missing_compiler_is_a_warning(monkeypatch, line):
    monkeypatch.setenv("CC", "no-such-compiler")
    tiger("doctor", *SHORT)
    assert re.match("warn .* no-such-compiler is missing.* Install gcc", line("compiler"))


def test_a_node_that_does_not_share_the_folder_fails(tmp_path):
    checks = doctor.NodeChecks(None, doctor.Run(str(tmp_path)), f"{tmp_path}/elsewhere", None, 1, False, False, False)
    (finding,) = checks(trains=False)
    assert (finding.status, finding.name) == ("FAIL", "storage")


def test_nodes_with_different_weights_fail(monkeypatch, line):
    def gather(_, value):
        other = [Finding("ok", "weights", "another digest", "second")]
        return [value, other] if value and isinstance(value, list) and isinstance(value[0], Finding) else [value]

    monkeypatch.setattr(doctor.Ranks, "gather", gather)
    refusal("doctor", *SHORT)
    assert "weights differ" in line("weights")


def test_s3_is_written_to_and_left_empty(bucket, line):
    tiger("doctor", *SHORT, "--run", f"{bucket}/run")
    assert line("storage").endswith("is writable")
    assert not [path for path in storage.filesystem(bucket).find(bucket) if "doctor" in path]
    assert not storage.is_file(f"{bucket}/run")


def test_weights_are_fetched_with_download_and_only_then(tmp_path, monkeypatch, line):
    name, asked = "test_vit.r160_in1k", []
    body = save(timm.create_model(name).state_dict())

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(200 if self.path.endswith("model.safetensors") else 404)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path), "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for key, value in {**settings, "ENDPOINT": endpoint}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{key}", value)
        tower = ("doctor", *SHORT, "--towers.dino.name", name)
        assert "failed: weights." in refusal(*tower)
        assert "tiger doctor --download" in line("weights")
        assert asked == []
        tiger("doctor", *SHORT, "--eval.dino.name", name, "--download")
        hub.shutdown()
    tiger(*tower)
    assert name in line("weights")


def test_under_a_launcher_all_ranks_end_alike(tmp_path):
    def launched(*flags):
        words = ("--local_rank=0", "doctor", *SHORT, "--run", tmp_path / "run", *flags)
        return exit_codes(fork_launched(2, *words, port=free_ports(1)[0], log=tmp_path / "log"))

    assert launched() == [0, 0]
    assert launched("--data", tmp_path / "none") == [1, 1]
    assert (tmp_path / "log").read_text().count("These checks failed: source.") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.ray
def test_on_ray_each_node_is_checked_and_the_all_reduce_is_timed(images, tmp_path, line):
    sources = ("--source", images, "--eval_source", images)
    tiger("doctor", *SHORT, *sources, "--run", tmp_path / "run", "--parallel.workers", 2)
    assert line("devices").endswith("2 CPU worker(s), on Ray")
    assert re.match(r"ok .* GB/s among 2 ranks", line("all-reduce"))
    assert "toy-vit.random" in line("scoring dino")
    assert not list(tmp_path.iterdir())


def test_a_check_that_hangs_fails():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        words = ["doctor", *SHORT, "--tracking.uri", f"http://127.0.0.1:{silent.getsockname()[1]}"]
        assert exit_codes([fork(impatient, words)], seconds=15) == [1]


def impatient(words):
    doctor.LIMIT_SECONDS = 2
    tiger(*words)


def test_the_package_runs_as_a_module():
    assert "--download" in run_process(sys.executable, "-m", "tiger_gan", "--local_rank=3", "doctor", "--help").stdout
