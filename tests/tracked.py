"""Reads a run back out of MLflow."""

from urllib.parse import quote

from mlflow import MlflowClient


def only_run(where):
    """`where` is a server's address, or a run's folder."""
    uri = where if isinstance(where, str) else f"sqlite:///{quote(str(where))}/mlflow/mlflow.db"
    client = MlflowClient(uri, uri)
    (run,) = client.search_runs([client.get_experiment_by_name("tiger-gan").experiment_id])
    return client, run


def history(client, run, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))
