"""That what `infra/` names fits the product."""

import re
import shlex
import tomllib

from mlflow.server.security_utils import is_allowed_host_header
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ruamel.yaml import YAML

from tests.making import ROOT, tiger
from tiger_gan.pipeline.jobs import training

PINS = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)


def test_the_ray_jobs_command_is_valid_and_fits_its_cluster(monkeypatch, tmp_path):
    spec, configs = YAML(typ="safe").load(ROOT / "infra/rayjob.yaml")["spec"], []
    _, script, *flags = shlex.split(spec["entrypoint"])
    monkeypatch.setattr(training, "pretrain", lambda config, *_: configs.append(config))
    tiger("pretrain", "--config", "cc12m", *flags, "--run", tmp_path)  # the command reads its run, to resume it
    (group,), (config,) = spec["rayClusterSpec"]["workerGroupSpecs"], configs
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] * group["replicas"]
    assert (ROOT / script).is_file()
    assert config.parallel.workers == gpus
    assert {gpus, config.parallel.min_workers} <= set(config.train.world_sizes)
    assert spec["rayClusterSpec"]["rayVersion"] == PINS["ray"]


def test_the_mlflow_server_is_the_clients_version():
    services = YAML(typ="safe").load(ROOT / "infra/compose.yaml")["services"]
    assert f"mlflow=={PINS['mlflow']} " in services["mlflow"]["build"]["dockerfile_inline"]


def test_the_mlflow_server_answers_to_its_host_name_and_to_no_other():
    variables = YAML(typ="safe").load(ROOT / "infra/compose.yaml")["services"]["mlflow"]["environment"]
    given = {"MLFLOW_ADDRESS": "198.51.100.7", "MLFLOW_HOST": "mlflow.example"}
    hosts = re.sub(r"\$\{(\w+):-.*?}", lambda match: given[match[1]], variables["MLFLOW_SERVER_ALLOWED_HOSTS"])
    allowed = [host.strip() for host in hosts.split(",")]
    for host in ("mlflow.example:5000", "198.51.100.7:5000", "127.0.0.1:5000", "10.1.2.3:5000"):
        assert is_allowed_host_header(allowed, host)
    assert not is_allowed_host_header(allowed, "other.example:5000")


def test_the_pinned_versions_lie_within_the_declared_bounds():
    pins = {canonicalize_name(name): version for name, version in PINS.items()}
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [str(r) for r in map(Requirement, declared) if pins[canonicalize_name(r.name)] not in r.specifier] == []
