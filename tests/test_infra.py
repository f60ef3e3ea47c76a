"""That what `infra/` names fits the product."""

import shlex

from ruamel.yaml import YAML

from tests.making import ROOT, tiger
from tiger_gan.pipeline import job

PINS = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)


def test_the_ray_jobs_command_is_valid_and_fits_its_cluster(monkeypatch):
    spec, configs = YAML(typ="safe").load(ROOT / "infra/rayjob.yaml")["spec"], []
    _, script, *flags = shlex.split(spec["entrypoint"])
    monkeypatch.setattr(job, "pretrain", lambda config, *_: configs.append(config))
    tiger("pretrain", "--config", "cc12m", *flags)
    (group,), (config,) = spec["rayClusterSpec"]["workerGroupSpecs"], configs
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] * group["replicas"]
    assert (ROOT / script).is_file()
    assert config.parallel.workers == gpus
    assert {gpus, config.parallel.min_workers} <= set(config.train.world_sizes)
    assert spec["rayClusterSpec"]["rayVersion"] == PINS["ray"]


def test_the_mlflow_server_is_the_clients_version():
    services = YAML(typ="safe").load(ROOT / "infra/compose.yaml")["services"]
    assert f"mlflow=={PINS['mlflow']} " in services["mlflow"]["build"]["dockerfile_inline"]
